"""The little of a Kubernetes client that the stand-ins need."""

import asyncio
import math
import re
import ssl
import time
import traceback
from contextlib import suppress
from fractions import Fraction

import aiohttp

from kube.layout import API_PORT, SERVERS

UNITS = {"": 1, "m": Fraction(1, 1000), "k": 1000}
UNITS |= {unit: 1000**power for power, unit in enumerate("MGT", 2)}
UNITS |= {f"{unit}i": 1024**power for power, unit in enumerate("KMGT", 1)}


class Refused(Exception):
    def __init__(self, status):
        super().__init__(status["message"])
        self.code = status["code"]


class Api:
    def __init__(self, state):
        self.http = aiohttp.ClientSession(
            f"https://{SERVERS}:{API_PORT}",
            headers={"Authorization": f"Bearer {(state / 'admin.token').read_text()}"},
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=state / "ca.crt")),
            timeout=aiohttp.ClientTimeout(),
        )

    async def call(self, method, path, body=None, *, unless=(), kind="json"):
        """Gives None for the status codes in `unless`."""
        headers = {"Content-Type": f"application/{kind}"}
        async with self.http.request(method, path, json=body, headers=headers) as response:
            if response.status in unless:
                return None
            if not response.ok:
                raise Refused(await response.json())
            return await response.json()

    async def find(self, path):
        return await self.call("GET", path, unless=[404])

    async def items(self, path):
        return (await self.find(path) or {"items": []})["items"]

    async def warn(self, about, kind, reason, message):
        metadata = about["metadata"]
        target = {key: metadata[key] for key in ("name", "namespace", "uid")} | {"kind": kind}
        event = {"type": "Warning", "reason": reason, "message": message, "lastTimestamp": now()}
        event |= {"metadata": {"generateName": f"{metadata['name']}-"}, "involvedObject": target}
        await self.call("POST", beside(about, "events"), event, unless=[403, 404])

    async def follow(self, paths, react):
        """Calls `react` after any change under `paths`, and again soon if it fails or says so."""
        changed = asyncio.Event()

        async def watch(path):
            while True:
                with suppress(aiohttp.ClientError):
                    async with self.http.get(path, params={"watch": "1"}) as response:
                        while response.ok and await response.content.readany():
                            changed.set()
                await asyncio.sleep(1)

        self.watches = [asyncio.create_task(watch(path)) for path in paths]
        while await changed.wait():
            changed.clear()
            try:
                again = await react()
            except Exception:
                traceback.print_exc()
                again = True
            if again:
                asyncio.get_running_loop().call_later(2, changed.set)


def beside(neighbour, *parts):
    """The path of a core resource in the namespace of `neighbour`."""
    return "/".join(["/api/v1/namespaces", neighbour["metadata"]["namespace"], *parts])


def now():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def amount(quantity, divisor=1):
    def exact(text):
        number, unit = re.fullmatch(r"(.*?)([A-Za-z]*)", str(text)).groups()
        return Fraction(number) * UNITS[unit]

    return math.ceil(exact(quantity) / (exact(divisor) or 1))


def set_condition(conditions, kind, true, reason="", message=""):
    new = {"type": kind, "status": str(bool(true)), "reason": reason, "message": message}
    old = conditions.get(kind, {})
    since = old["lastTransitionTime"] if old.get("status") == new["status"] else now()
    conditions[kind] = new | {"lastTransitionTime": since}
