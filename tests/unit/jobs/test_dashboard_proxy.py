"""Who gets through a tunnel, and with what."""

import socket
from contextlib import contextmanager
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


GET = b"GET / HTTP/1.1\r\nHost: h\r\n"
POST = b"POST / HTTP/1.1\r\nHost: h\r\n"
TOKEN = b"Authorization: Bearer secret\r\n"
UPGRADE = GET + TOKEN + b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
SECOND = b"GET /second HTTP/1.1\r\nHost: h\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"


@contextmanager
def connected(**options):
    """Yields a raw connection to a tunnel, and the dashboard's end of the one behind it."""
    near, dashboard = socket.socketpair()
    with (
        near,
        dashboard,
        Tunnel(lambda: near, "secret", **options) as tunnel,
        socket.create_connection(("127.0.0.1", tunnel.port), 30) as client,
    ):
        dashboard.settimeout(30)
        yield client, dashboard


def read(connection, until=None):
    """Reads up to and including `until`, or else to the end of the stream."""
    data = b""
    while not (until and data.endswith(until)) and (byte := connection.recv(1)):
        data += byte
    return data


@pytest.mark.parametrize(
    "first",
    [
        GET + TOKEN + b"\r\n",
        POST + TOKEN + b"Content-Length: 2\r\n\r\nab",
        POST + TOKEN + b"Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n",
    ],
)
def test_a_second_request_needs_credentials_of_its_own(first):
    with connected() as (client, dashboard):
        client.sendall(first + SECOND)
        assert read(client).startswith(b"HTTP/1.1 403 ")
        assert sorted(read(dashboard).split(b"\r\n")) == sorted(first.split(b"\r\n"))


def test_a_request_inside_a_body_stays_a_body_and_gets_no_token():
    inner = GET + b"\r\n"
    with connected() as (client, dashboard):
        client.sendall(POST + TOKEN + b"Content-Length: %d\r\n\r\n" % len(inner) + inner)
        client.shutdown(socket.SHUT_WR)
        assert read(dashboard).partition(b"\r\n\r\n")[2] == inner


@pytest.mark.parametrize(
    "head",
    [
        POST + b"Content-Length: 4\r\nTransfer-Encoding: chunked\r\n",
        POST + b"Content-Length: 0\r\nContent-Length: 40\r\n",
        POST + b"Content-Length: +40\r\n",
        POST + b"Content-Length : 40\r\n",
        POST + b"Transfer-Encoding: identity\r\n",
        b"GET http://other.invalid/ HTTP/1.1\r\nHost: h\r\n",
    ],
)
def test_an_ambiguous_request_is_refused(head):
    with connected() as (client, _):
        client.sendall(head + TOKEN + b"\r\n" + SECOND)
        response = read(client)
    assert response.startswith(b"HTTP/1.1 400 ")
    assert b"secret" not in response


def test_a_refused_upgrade_lets_no_second_request_through():
    with connected() as (client, dashboard):
        client.sendall(UPGRADE + SECOND)
        read(dashboard, b"\r\n\r\n")
        dashboard.sendall(OK)
        assert read(client, b"\r\n\r\n") == OK
        client.sendall(SECOND)
        assert read(dashboard) == b""


def test_a_websocket_carries_bytes_both_ways_and_no_token_is_added_to_them():
    switching = b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n"
    with connected(headers={"Authorization": "Bearer proxy"}) as (client, dashboard):
        client.sendall(GET + TOKEN + b"\r\n")
        read(dashboard, b"\r\n\r\n")
        dashboard.sendall(OK)
        read(client, OK)
        early = GET + TOKEN + b"\r\n"
        client.sendall(UPGRADE + early)
        assert b"Bearer proxy" in read(dashboard, b"\r\n\r\n")
        dashboard.sendall(switching + b"\x81down")
        assert read(client, b"down") == switching + b"\x81down"
        client.sendall(b"\x81up")
        assert read(dashboard, b"up") == early + b"\x81up"


def test_bodies_are_streamed_in_both_directions():
    with connected() as (client, dashboard):
        client.sendall(POST + TOKEN + b"Content-Length: 100\r\n\r\nstart")
        assert read(dashboard, b"start").endswith(b"\r\n\r\nstart")
        dashboard.sendall(b"HTTP/1.1 200 OK\r\n\r\nearly")
        assert read(client, b"early").endswith(b"\r\n\r\nearly")


@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
def test_behind_a_proxy_the_path_the_host_and_the_tokens_are_replaced(version):
    headers = {"Authorization": "Bearer proxy", "Host": "route"}
    with connected(headers=headers, prefix="/ray") as (client, dashboard):
        foreign = b"X-Ray-Authorization: Bearer old\r\nHost: h\r\n"
        client.sendall(b"GET /api HTTP/%s\r\n" % version + TOKEN + foreign + b"\r\n")
        assert read(dashboard, b"\r\n\r\n").splitlines() == [
            b"GET /ray/api HTTP/" + version,
            b"Host: route",
            b"Authorization: Bearer proxy",
            b"",
        ]
