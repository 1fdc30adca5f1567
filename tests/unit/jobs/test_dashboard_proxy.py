"""Who gets through a tunnel, and with what."""

import socket
from http.server import BaseHTTPRequestHandler

import pytest
import requests
from helpers import serving

from launcher.jobs.dashboard_proxy import Tunnel


class Echo(BaseHTTPRequestHandler):
    """A stand-in for the dashboard, which tells what it was sent."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = f"{self.headers.get_all('Authorization')} ".encode() + sent
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def dial():
    with serving(Echo) as address:
        yield lambda: socket.create_connection(address.split(":"))


def test_the_link_lets_a_browser_in_and_every_request_gets_the_token(dial):
    with Tunnel(dial, "secret") as tunnel, requests.Session() as browser:
        assert browser.get(tunnel.url).status_code == 403
        assert browser.get(f"{tunnel.url}/launcher/guess").status_code == 403
        assert browser.get(tunnel.link).text == "['Bearer secret'] "
        for body in ("GET / HTTP/1.1\r\n\r\n", "x" * 200_000):
            answer = browser.post(tunnel.url, body, headers={"Authorization": "Bearer old"})
            assert answer.text == f"['Bearer secret'] {body}"
        assert "secret" not in f"{tunnel.link} {browser.cookies}"
    with pytest.raises(requests.ConnectionError):
        requests.get(tunnel.link)


def test_a_link_for_the_command_line_works_once(dial):
    with Tunnel(dial, "secret") as tunnel:
        link = tunnel.single_use_link()
        assert [requests.get(link).status_code for _ in "12"] == [200, 403]


@pytest.mark.parametrize(("token", "sent"), [("secret", "['Bearer secret'] "), ("", "None ")])
def test_a_program_needs_the_tunnels_token_even_if_ray_has_none(dial, token, sent):
    with Tunnel(dial, token) as tunnel:
        guessed, known = (
            requests.get(tunnel.url, headers={"Authorization": f"Bearer {each}"})
            for each in ("guess", tunnel.token)
        )
    assert (guessed.status_code, known.text) == (403, sent)
