"""What every backend's nodes must let a user do. Each function takes a running cluster."""

import re

from helpers import eventually
from terminal import Terminal

# It answers only after the client has closed its half, with the node's name and what it got.
SERVER = """
import os, socketserver
class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(os.environ["LAUNCHER_NODE_NAME"].encode() + self.rfile.read())
servers = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo)
print(servers.server_address[1], flush=True)
servers.serve_forever()
"""
CLIENTS = """
import os, socket, sys
from concurrent.futures import ThreadPoolExecutor
def call(number):
    sent = os.urandom(1 + (3 << 20) * (number == 0))
    with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as server:
        server.sendall(sent)
        server.shutdown(socket.SHUT_WR)
        got = server.makefile("rb").read()
    return got.removesuffix(sent).decode()
print(*set(ThreadPoolExecutor(14).map(call, range(14))))
"""
SLEEPERS = "cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' ' | grep -oE 'sleep 71[0-9]' || true"


def check_terminal(place, name, node):
    def sleepers():
        return place.launcher("exec", name, "--node", node, "--", "sh", "-c", SLEEPERS).stdout

    prompt = rf"\({name}\) {re.escape(node)}:\S*[$#] "
    with Terminal(place, "shell", name, "--node", node) as terminal:
        terminal.expect(prompt)
        terminal.type('echo "$(stty size) at $RAY_ADDRESS"\n')
        terminal.expect(r"24 100 at [\d.]+:\d+")
        terminal.resize(31, 77)
        terminal.type("stty size; echo $((6 * 7)); sleep 710\n")
        terminal.expect("31 77\n42")
        eventually(sleepers)
        terminal.type("\x03")
        terminal.expect(prompt)
        terminal.type("exit $?\n")
        assert terminal.exit_code() == 130
        assert terminal.modes() == terminal.modes_at_first

    with Terminal(place, "shell", name, "--node", node) as terminal:
        terminal.expect(prompt)
        terminal.type("nohup sleep 711 >/dev/null 2>&1 & sleep 712\n")
        eventually(lambda: len(sleepers().splitlines()) == 2)
        terminal.kill()
    eventually(lambda: not sleepers())


def check_forward(place, name, node):
    server = place.start("exec", name, "--node", node, "--", "python", "-c", SERVER)
    port = server.process.stdout.readline().strip()
    forward = place.start("forward", name, f"{port}:0", "9:0", "--node", node)
    lines = [forward.process.stdout.readline() for _ in range(2)]
    served, closed = (re.match(r"http://127.0.0.1:(\d+) -> ", line)[1] for line in lines)
    assert lines[0].endswith(f"-> {node}:{port}\n")
    assert place.run("python", "-c", CLIENTS, served).stdout == f"{node}\n"
    assert node not in place.run("python", "-c", CLIENTS, closed, code=None).stdout
    assert place.run("python", "-c", CLIENTS, served).stdout == f"{node}\n"
    for process in (server, forward):
        process.signal("INT")
    server.finish()
    said = forward.finish().stderr
    assert said.count(f"{node}, port 9: Connection refused") == 1
