"""What launcher makes of the status of Kueue's Workloads. The messages are Kueue's own."""

import pytest
from kube.kueue_stand_in import workload

from launcher.backends.kuberay.pod_status import _why_not_admitted

OWNER = {"metadata": {"name": "train", "uid": "1234"}}
NO_QUOTA = "couldn't assign flavors to pod set head: insufficient unused quota for cpu"
NO_PODS = ("PodsReady", "False", "Not all pods are ready or succeeded")
NO_RESERVATION = ("Admitted", "False", "The workload has no reservation")
RESERVED = ("QuotaReserved", "True", "Quota reserved in ClusterQueue all")
TOPOLOGY = "There are pending delayed topology requests"
CHECKS = [{"name": "budget", "state": "Ready"}, {"name": "nodes", "state": "Pending"}]


@pytest.mark.parametrize(
    ("conditions", "checks", "reason"),
    [
        ([NO_PODS, NO_RESERVATION, ("QuotaReserved", "False", NO_QUOTA)], CHECKS, NO_QUOTA),
        ([NO_PODS, RESERVED], CHECKS, "the admission check nodes has not passed"),
        ([RESERVED, ("Evicted", "True", "Preempted")], [], "Preempted"),
        ([RESERVED, ("Admitted", "False", TOPOLOGY)], [], TOPOLOGY),
        ([NO_PODS], [], ""),
    ],
)
def test_the_reason_is_what_holds_the_workload_back(conditions, checks, reason):
    assert _why_not_admitted(workload(OWNER, conditions, checks)) == reason
