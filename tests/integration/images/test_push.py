"""Pushing to Debian's docker-registry, on loopback."""

import base64
import http.client
import json
import socket
import ssl
import subprocess
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from helpers import eventually, needs, output_of, serving
from hypothesis import given
from hypothesis import strategies as st

from launcher import ConfigError
from launcher.build.formats.oci_archive import OciArchive
from launcher.build.spec.finding import Search
from launcher.publish.reference import Reference

USER, PASSWORD = "ada", "pass:wörd"
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    needs("docker-registry", "htpasswd", "skopeo")
    folder = tmp_path_factory.mktemp("registry")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    (folder / "users").write_text(output_of("htpasswd", "-Bbn", USER, PASSWORD))
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder)}},
        "http": {"addr": address, "relativeurls": True},
        "auth": {"htpasswd": {"realm": "tests", "path": f"{folder}/users"}},
    }
    (folder / "config.yml").write_text(json.dumps(settings))
    command = ["docker-registry", "serve", folder / "config.yml"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        eventually(lambda: "listening on" in (folder / "log").read_text())
        yield address
        server.terminate()


@pytest.fixture
def log_in(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "podman.json"))

    def write(key, auth=BASIC, file="config.json"):
        (tmp_path / file).write_text(json.dumps({"auths": {key: {"auth": auth}}}))

    return write


def skopeo(*words):
    return subprocess.run(["skopeo", *words], capture_output=True, text=True)


def has_tag(image):
    login = ["--tls-verify=false", f"--creds={USER}:{PASSWORD}"]
    return skopeo("inspect", "--raw", *login, f"docker://{image}").returncode == 0


@pytest.mark.extended
def test_a_push_round_trips_and_a_small_package_leaves_the_large_layers_alone(
    cli, built, registry, log_in, tmp_path
):
    log_in(registry)
    first = built["oci"]
    pinned = cli("push", first.path, "--image", f"{registry}/team/ray:1").stdout.strip()
    assert pinned == f"{registry}/team/ray@{first.manifest.image_digest}"
    login = ["--src-tls-verify=false", f"--src-creds={USER}:{PASSWORD}", "--preserve-digests"]
    output_of("skopeo", "copy", *login, f"docker://{pinned}", f"oci-archive:{tmp_path}/back.tar")
    assert OciArchive(tmp_path / "back.tar").manifest_bytes == OciArchive(first.path).manifest_bytes
    assert cli("push", "back.tar", "--image", f"{registry}/team/ray:1b").stdout.strip() == pinned

    shipped = Search().find("ray-cpu").spec
    Path("environment.yaml").write_text(shipped.read_text() + "      - tqdm\n")
    Path("environment.lock").write_bytes(shipped.with_suffix(".lock").read_bytes())
    cli("build", "--format=oci")
    before, after = (OciArchive(p).blobs[1:] for p in (first.path, Path("dist/ray-cpu.oci.tar")))
    assert after[:-1] == before[:-1]
    assert after[-1] != before[-1]
    said = cli("push", "--image", f"{registry}/team/ray:2").stderr
    assert f"has {len(after) - 1} of {len(after) + 1} parts" in said


def test_a_missing_or_wrong_login_is_named(cli, built, registry, log_in):
    push = ["push", built["oci"].path, "--image", f"{registry}/team/refused"]
    assert "refused a push with no login" in cli(*push, code=125).stderr
    log_in(registry, base64.b64encode(b"eve:wrong-word").decode())
    said = cli(*push, code=125).stderr
    assert "refused eve for team/refused" in said
    assert "wrong-word" not in said


def test_what_cannot_be_pushed(cli, built, log_in):
    assert (
        "not an OCI image"
        in cli("push", built["sif"].path, "--image", "127.0.0.1:1/a", code=125).stderr
    )
    assert (
        "Connection refused"
        in cli("push", built["oci"].path, "--image", "127.0.0.1:1/a", code=125).stderr
    )
    assert "dist/ holds 0 images" in cli("push", "--image", "127.0.0.1:1/a", code=125).stderr


def token_front(registry, uploads, tls=None):
    """A stand-in for a token service, before the real registry. `uploads` scripts its faults."""

    scheme = "https" if tls else "http"

    class Front(BaseHTTPRequestHandler):
        token = "first"

        def answer(self, status, headers=(), body=b""):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **dict(headers)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def parse_request(self):
            if self.raw_requestline.startswith(b"\x16"):  # TLS, which is tried first
                self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
                return False
            return super().parse_request()

        def serve(self):
            if self.command == "PUT" and uploads[:1] == ["hang up"]:
                return uploads.pop(0)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.path.startswith("/token") and self.headers["Authorization"] == f"Basic {BASIC}":
                return self.answer(200, body=json.dumps({"token": Front.token}).encode())
            fault = uploads.pop(0) if self.command == "PUT" and uploads else None
            Front.token = "second" if fault == "expire" else Front.token
            if self.headers["Authorization"] != f"Bearer {Front.token}":
                challenge = f'Bearer realm="{scheme}://{self.headers["Host"]}/token",service="s"'
                return self.answer(401, {"WWW-Authenticate": challenge})
            if fault:
                return self.answer(fault, body=b"over quota")
            upstream = http.client.HTTPConnection(registry)
            headers = {**self.headers, "Authorization": f"Basic {BASIC}"}
            upstream.request(self.command, self.path, body, headers)
            reply = upstream.getresponse()
            self.answer(reply.status, reply.getheaders(), reply.read())
            return upstream.close()

        do_GET = do_HEAD = do_POST = do_PUT = serve

    return serving(Front, tls)


def test_a_failed_push_moves_no_tag_and_the_next_goes_on_from_there(cli, built, registry, log_in):
    with token_front(registry, [None, None, 413, 503, "expire"]) as front:
        log_in(f"{front}/team", file="podman.json")
        push = ["push", built["oci"].path, "--image", f"{front}/team/bumpy:1"]
        assert "over quota" in cli(*push, code=125).stderr
        assert not has_tag(f"{registry}/team/bumpy:1")
        assert "has 2 of" in cli(*push).stderr
    assert has_tag(f"{registry}/team/bumpy:1")


@pytest.mark.extended
def test_a_private_ca_is_trusted_from_podmans_folder(
    cli, built, registry, log_in, tmp_path, monkeypatch
):
    needs("openssl")
    subject = ["-subj", "/CN=tests", "-addext", "subjectAltName=IP:127.0.0.1"]
    output_of("openssl", "req", "-x509", "-nodes", *subject, "-keyout", "key", "-out", "ca.crt")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("ca.crt", "key")
    monkeypatch.setenv("HOME", str(tmp_path))
    with token_front(registry, [None, "hang up"], context) as front:
        log_in(front)
        push = ["push", built["oci"].path, "--image", f"{front}/team/secure"]
        assert "for a private CA" in cli(*push, code=125).stderr
        (trusted := tmp_path / ".config/containers/certs.d" / front).mkdir(parents=True)
        (tmp_path / "ca.crt").rename(trusted / "ca.crt")
        assert cli(*push).stdout.strip().endswith(built["oci"].manifest.image_digest)


def test_references():
    assert Reference.parse("a.test:5000/b/c") == Reference("a.test:5000", "b/c", "latest")
    assert Reference.parse("docker://localhost/c:v1.2") == Reference("localhost", "c", "v1.2")


@given(st.text("ab/:.@-_ A?#", max_size=14))
def test_any_reference_is_safe_in_a_url_or_is_refused(text):
    try:
        image = Reference.parse(text)
    except ConfigError as error:
        assert error.hint
    else:
        assert not set(image.name + image.tag) & set("@ ?#")
        assert ".." not in image.repository.split("/")
