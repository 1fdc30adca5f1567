"""Runs code in the one kernel of the JupyterLab at a link, and prints what that has printed.

With a third argument, it returns as soon as the code has begun.
"""

import json
import sys
import urllib.request

import websocket

link, code, *detached = sys.argv[1:]
address, token = link.split("/lab?token=")
kernels = f"{address}/api/kernels?token={token}"
running = json.load(urllib.request.urlopen(kernels))
kernel = running[0] if running else json.load(urllib.request.urlopen(kernels, b"{}"))
url = f"ws{address[4:]}/api/kernels/{kernel['id']}/channels?token={token}"
channel = websocket.create_connection(url)
header = {"msg_id": "a", "msg_type": "execute_request", "session": "s", "version": "5.3"}
content = {"code": code, "silent": False}
request = {"header": header, "parent_header": {}, "metadata": {}, "content": content}
channel.send(json.dumps({**request, "channel": "shell"}))
while json.loads(channel.recv())["msg_type"] != "execute_input":
    pass
while not detached:
    content = json.loads(channel.recv())["content"]
    print(content.get("text") or content.get("evalue", ""), end="")
    if content.get("execution_state") == "idle":
        break
