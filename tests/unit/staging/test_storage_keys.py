"""Which of the caller's variables reach the nodes, and as what."""

import ssl
from http.server import BaseHTTPRequestHandler

import pytest
from helpers import serving

from launcher.lifecycle.request import resolve_request
from launcher.node.protocol import s3
from launcher.staging.s3 import S3Storage

MINIO = {"MINIO_ACCESS_KEY": "m", "MINIO_SECRET_ACCESS_KEY": "ms ", "MINIO_URL": "minio:9000/"}
AWS = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "as", "AWS_SESSION_TOKEN": "t"}


@pytest.fixture
def passed(monkeypatch):
    def variables(environment, held=frozenset()):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        return S3Storage.of(
            resolve_request("local", storage="s3://bucket", secrets=sorted(held)), {}, held
        ).variables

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


def test_a_secret_with_keys_keeps_the_shells_endpoint_unless_it_has_its_own(passed):
    keys = {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"}
    found = passed(AWS | {"AWS_S3_ENDPOINT": "rgw.test"}, held=keys)
    assert found["AWS_ENDPOINT_URL"] == "https://rgw.test"
    assert not found.keys() & AWS.keys()
    assert passed({}, held=keys | {"AWS_S3_ENDPOINT"}) == {}


def test_a_connection_of_openshift_ai_reaches_a_ceph_that_wants_content_type_signed():
    signed = []

    class Ceph(BaseHTTPRequestHandler):
        """A stand-in. Ceph 19.2.6 answers 403 to a Content-Type that is not signed."""

        def do_PUT(self):
            signed.append("SignedHeaders=content-type;host;" in self.headers["Authorization"])
            self.send_response(200 if signed[-1] else 403)
            self.send_header("ETag", "1")
            self.end_headers()

        do_DELETE = do_PUT

    with serving(Ceph) as address:
        env = AWS | {"AWS_S3_ENDPOINT": f"http://{address}", "AWS_DEFAULT_REGION": ""}
        s3.complete_keys(env)
        assert (env["AWS_ENDPOINT_URL"], env["AWS_REGION"]) == (f"http://{address}", "us-east-1")
        s3.prove_writable("s3://bucket", env, ssl.create_default_context(), 10)
    assert signed == [True, True]
