"""An editor in miniature: it stops debugpy at a line, prints an expression there, and goes on."""

import itertools
import json
import socket
import sys
import time

port, folder, path, line, expression = sys.argv[1:]
numbers = itertools.count(1)
unread = []


def send(command, **arguments):
    request = {"seq": next(numbers), "type": "request", "command": command, "arguments": arguments}
    body = json.dumps(request).encode()
    server.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))


def wait_for(name):
    while not (
        found := [each for each in unread if name in (each.get("event"), each.get("command"))]
    ):
        header = answers.readline()
        if not header:
            raise ConnectionError
        answers.readline()
        unread.append(json.loads(answers.read(int(header.split()[1]))))
    return found[0].get("body")


while True:  # the forwarded port is there before debugpy listens
    server = socket.create_connection(("127.0.0.1", int(port)))
    answers = server.makefile("rb")
    try:
        send("initialize", adapterID="test")
        wait_for("initialize")
        break
    except ConnectionError:
        time.sleep(0.3)
send("attach", pathMappings=[{"localRoot": folder, "remoteRoot": "."}])
wait_for("initialized")
send("setBreakpoints", source={"path": f"{folder}/{path}"}, breakpoints=[{"line": int(line)}])
send("configurationDone")
thread = wait_for("stopped")["threadId"]
send("stackTrace", threadId=thread)
send("evaluate", expression=expression, frameId=wait_for("stackTrace")["stackFrames"][0]["id"])
print(wait_for("evaluate")["result"])
send("continue", threadId=thread)
wait_for("continue")
