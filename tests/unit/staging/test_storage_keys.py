"""Which of the caller's variables reach the nodes, and as what."""

import pytest

from launcher.lifecycle.request import resolve_request
from launcher.staging.s3 import S3Storage

MINIO = {"MINIO_ACCESS_KEY": "m", "MINIO_SECRET_ACCESS_KEY": "ms ", "MINIO_URL": "minio:9000/"}
AWS = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "as", "AWS_SESSION_TOKEN": "t"}


@pytest.fixture
def passed(monkeypatch):
    def variables(environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        return S3Storage.of(resolve_request("local", storage="s3://bucket"), {}).variables

    return variables


def test_minios_fill_in_aws_s_and_are_never_mixed_with_them(passed):
    found = passed(MINIO | AWS)
    assert [found[name] for name in AWS] == ["m", "ms", ""]
    assert found["AWS_ENDPOINT_URL"] == found["MINIO_URL"] == "https://minio:9000"
    assert found["AWS_REGION"] == "us-east-1"


def test_aws_gets_no_endpoint_and_this_machines_files_stay_here(passed):
    found = passed(AWS | {"AWS_PROFILE": "p", "AWS_CONFIG_FILE": "/f", "AWS_REGION": "eu-west-1"})
    assert found.items() >= AWS.items()
    assert found["AWS_DEFAULT_REGION"] == "eu-west-1"
    assert not found.keys() & {"AWS_PROFILE", "AWS_CONFIG_FILE", "AWS_ENDPOINT_URL", "MINIO_URL"}
