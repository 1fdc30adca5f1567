"""The node's endpoints that the API server passes logs, exec and port-forward to."""

import asyncio
import json
import time
from contextlib import suppress
from datetime import datetime

from aiohttp import web

from kube.runtime import connect_inside

V4, V5 = "v4.channel.k8s.io", "v5.channel.k8s.io"
STDIN, STDOUT, STDERR, RESULT, CLOSE = 0, 1, 2, 3, 255


def application(pods):
    def to(handler):
        async def handle(request):
            path = "/api/v1/namespaces/{namespace}/pods/{pod}".format(**request.match_info)
            for pod in reversed(pods.values()):
                if pod.path == path:
                    name = request.match_info.get("container")
                    return await handler(request, pod.containers[name] if name else pod)
            raise web.HTTPNotFound(text="pod does not exist")

        return handle

    app = web.Application()
    app.router.add_get("/containerLogs/{namespace}/{pod}/{container}", to(logs))
    app.router.add_route("*", "/exec/{namespace}/{pod}/{container}", to(execute))
    app.router.add_route("*", "/portForward/{namespace}/{pod}", to(forward))
    return app


def stamp(nanoseconds):
    seconds, rest = divmod(nanoseconds, 10**9)
    return time.strftime(f"%Y-%m-%dT%H:%M:%S.{rest:09}Z ", time.gmtime(seconds)).encode()


async def logs(request, container):
    query, runs = request.query, container.logs
    which = f'container "{container.name}" in pod "{container.pod.name}"'
    if query.get("previous") == "true":
        runs = runs if "waiting" in container.state else runs[:-1]
        if not runs:
            raise web.HTTPBadRequest(text=f"previous terminated {which} not found")
    if not runs:
        reason = container.state["waiting"]["reason"]
        raise web.HTTPBadRequest(text=f"{which} is waiting to start: {reason}")
    log, since = runs[-1], 0
    if "sinceTime" in query:
        since = datetime.strptime(query["sinceTime"], "%Y-%m-%dT%H:%M:%S%z").timestamp()
    elif "sinceSeconds" in query:
        since = time.time() - int(query["sinceSeconds"])
    sent = max(0, len(log.lines) - int(query.get("tailLines", len(log.lines))))
    response, stamped = web.StreamResponse(), query.get("timestamps") == "true"
    await response.prepare(request)
    while True:
        more = log.open and query.get("follow") == "true"
        new, sent = log.lines[sent:], len(log.lines)
        new = [stamp(at) * stamped + line for at, line in new if at >= since * 1e9]
        await response.write(b"".join(new))
        if not more:
            return response
        await asyncio.sleep(0.1)


async def execute(request, container):
    if not container.process:
        raise web.HTTPInternalServerError(text=f'container not found ("{container.name}")')
    socket = web.WebSocketResponse(protocols=[V5, V4], max_msg_size=0)
    await socket.prepare(request)
    await socket.send_bytes(bytes([STDOUT]))

    async def send(name, channel, option):
        async for chunk in process.output(name):
            if request.query.get(option) == "1":
                await socket.send_bytes(bytes([channel]) + chunk)

    async def receive():
        with suppress(OSError, ValueError), process.child.stdin as stdin:
            if request.query.get("input") != "1":
                stdin.close()
            async for message in socket:
                data = message.data.encode() if isinstance(message.data, str) else message.data
                if data[0] == STDIN:
                    await asyncio.to_thread(stdin.write, data[1:])
                    await asyncio.to_thread(stdin.flush)
                elif data == bytes([CLOSE, STDIN]):
                    stdin.close()

    try:
        process = container.process.beside(request.query.getall("command"))
    except OSError as error:
        result = {"status": "Failure", "reason": "InternalError", "message": str(error)}
    else:
        # As on a real node, a dropped connection does not end the process.
        receiving = asyncio.create_task(receive())
        await asyncio.gather(send("stdout", STDOUT, "output"), send("stderr", STDERR, "error"))
        result = {"status": "Success"}
        if code := await asyncio.shield(process.code):
            result = {"status": "Failure", "reason": "NonZeroExitCode"}
            result["message"] = f"command terminated with non-zero exit code {code}"
            result["details"] = {"causes": [{"reason": "ExitCode", "message": str(code)}]}
        receiving.cancel()
    await socket.send_bytes(bytes([RESULT]) + json.dumps(result).encode())
    await socket.close()
    return socket


async def forward(request, pod):
    """Each port has one connection, on a data channel and an error channel."""
    socket, writers = web.WebSocketResponse(protocols=[V4], max_msg_size=0), {}
    await socket.prepare(request)
    ports = [int(port) for port in ",".join(request.query.getall("port")).split(",")]
    for channel in range(2 * len(ports)):
        await socket.send_bytes(bytes([channel]) + ports[channel // 2].to_bytes(2, "little"))

    async def send(channel, reader):
        with suppress(OSError):
            while chunk := await reader.read(1 << 16):
                await socket.send_bytes(bytes([channel]) + chunk)

    async def receive():
        with suppress(OSError):
            async for message in socket:
                if writer := writers.get(message.data[0]):
                    writer.write(message.data[1:])
                    await writer.drain()

    sending = []
    for index, port in enumerate(ports):
        try:
            reader, writers[2 * index] = await connect_inside(pod.network, port)
            sending.append(asyncio.create_task(send(2 * index, reader)))
        except OSError as error:
            why = "connection refused" if isinstance(error, ConnectionRefusedError) else error
            message = f"error forwarding port {port} to pod {pod.name}: {why}"
            await socket.send_bytes(bytes([2 * index + 1]) + message.encode())
    sides = [asyncio.gather(*sending), asyncio.create_task(receive())]
    try:
        await asyncio.wait(sides, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for writer in writers.values():
            writer.close()
    await socket.close()
    return socket
