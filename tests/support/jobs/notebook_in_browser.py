"""notebook_in_browser.py URL [SCREENSHOT] runs a notebook's first cell in headless Chromium."""

import base64
import itertools
import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import websocket

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --window-size=1200,800"
)
FLAGS += " --disable-background-networking --disable-component-update --remote-debugging-port=0"
numbers = itertools.count()


def eventually(condition):
    deadline = time.monotonic() + 180
    while not (value := condition()):
        assert time.monotonic() < deadline, evaluate("document.body.innerText")
        time.sleep(0.5)
    return value


def call(method, **parameters):
    number = next(numbers)
    page.send(json.dumps({"id": number, "method": method, "params": parameters}))
    while (answer := json.loads(page.recv())).get("id") != number:
        pass
    return answer.get("result", {})


def evaluate(code):
    return call("Runtime.evaluate", expression=code).get("result", {}).get("value")


def pages():
    port = (profile / "DevToolsActivePort").read_text().split()[0]
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/json") as answer:
        return [each for each in json.load(answer) if each["type"] == "page"]


def is_cell_ready():
    """Asks the status bar, which shows the kernel of the notebook that has the focus.

    The toolbar's indicator cannot tell, since it says idle even before there is a kernel.
    """
    evaluate("document.querySelector('.jp-Cell .cm-content')?.focus()")
    status = evaluate("document.querySelector('#jp-main-statusbar')?.innerText") or ""
    return "| Idle" in status and "Mode: Edit" in status


with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    profile = Path(folder)
    argv = ["chromium", *FLAGS.split(), f"--user-data-dir={profile}", "about:blank"]
    browser = subprocess.Popen(argv, stderr=subprocess.DEVNULL)
    try:
        eventually((profile / "DevToolsActivePort").exists)
        address = eventually(pages)[0]["webSocketDebuggerUrl"]
        page = websocket.create_connection(address, suppress_origin=True)
        # A headless page may never get the focus, and JupyterLab then has no current notebook.
        call("Emulation.setFocusEmulationEnabled", enabled=True)
        call("Page.navigate", url=sys.argv[1])
        eventually(is_cell_ready)
        enter = {"key": "Enter", "code": "Enter", "windowsVirtualKeyCode": 13, "modifiers": 8}
        call("Input.dispatchKeyEvent", type="rawKeyDown", **enter)
        result = "document.querySelector('.jp-OutputArea-executeResult pre')?.innerText"
        print(eventually(lambda: evaluate(result)))
        for file in sys.argv[2:]:
            Path(file).write_bytes(base64.b64decode(call("Page.captureScreenshot")["data"]))
    finally:
        browser.terminate()
        browser.wait()
