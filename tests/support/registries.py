"""Debian's docker-registry, and a stand-in for the proxies and token services of hosted ones."""

import base64
import http.client
import json
import socket
import subprocess
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

from helpers import eventually, needs, serving

USER, PASSWORD = "ada", "pass:wörd"
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def registry_command(folder, address, **more):
    needs("docker-registry")
    settings = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(folder)}}}
    settings |= {"http": {"addr": address, "relativeurls": True}, **more}
    (folder / "config.yml").write_text(json.dumps(settings))
    return ["docker-registry", "serve", folder / "config.yml"]


@contextmanager
def running_registry(command, folder, stop=subprocess.Popen.terminate):
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            eventually(lambda: "listening on" in (folder / "log").read_text())
            yield
        finally:
            stop(server)


def front(registry, fault, tls=None):
    """Serves the registry behind a token service.

    `fault` sees each request, and gives None, "expire", "hang up" before the request is passed on,
    "cut" in the middle of the response, or the arguments of an answer of its own.
    """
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

        def log_message(self, *_):
            pass

        def serve(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.path.startswith("/token") and self.headers["Authorization"] == f"Basic {BASIC}":
                return self.answer(200, body=json.dumps({"token": Front.token}).encode())
            is_known = self.headers["Authorization"] == f"Bearer {Front.token}"
            planned = fault(self) if is_known else None
            if planned == "expire":
                Front.token = "second"
            if planned == "expire" or not is_known:
                challenge = f'Bearer realm="{scheme}://{self.headers["Host"]}/token",service="s"'
                offers = f'Basic realm="first", {challenge}, Basic realm="last"'
                return self.answer(401, {"WWW-Authenticate": offers})
            if planned == "hang up":
                return None
            if isinstance(planned, tuple):
                return self.answer(*planned)
            upstream = http.client.HTTPConnection(registry)
            headers = {**self.headers, "Authorization": f"Basic {BASIC}"}
            upstream.request(self.command, self.path, self.body, headers)
            reply = upstream.getresponse()
            body = reply.read()
            body = body[: len(body) // 2] if planned == "cut" else body
            self.answer(reply.status, reply.getheaders(), body)
            return upstream.close()

        do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = serve

    return serving(Front, tls)


def in_turn(method, *faults):
    """A fault for `front`: each request of this method meets the next of these."""
    waiting = list(faults)
    return lambda request: waiting.pop(0) if request.command == method and waiting else None
