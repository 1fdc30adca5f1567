import pytest
from api_suite import *  # noqa: F403

# Three Rays share two emulated CPUs, so they report less often and wait longer for each other.
PATIENT_RAY = {
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_metrics_report_interval_ms": "600000",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "RAY_health_check_timeout_ms": "120000",
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_CLIENT_SERVER_CHECK_CHANNEL_TIMEOUT_S": "600",
    "RAY_worker_register_timeout_seconds": "600",
}


@pytest.fixture(scope="module")
def site(guest_host):
    with guest_host.without_cpu_binding():
        yield guest_host, {"setenv": PATIENT_RAY}
    guest_host.assert_clean()
