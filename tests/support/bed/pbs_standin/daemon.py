"""The daemons' side of the wire, apart so that commands need not import asyncio."""

import asyncio
import json
import os
import socket
from contextlib import contextmanager, suppress

from .wire import USER_ID, Refusal, address, encode


@contextmanager
def as_user():
    os.setegid(USER_ID)
    os.seteuid(USER_ID)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)


def open_output(path, umask):
    with as_user():
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666 & ~umask)


async def call(host, action, *arguments):
    reader, writer = await asyncio.open_unix_connection(address(host))
    writer.write(encode([action, arguments]))
    answer = json.loads(await reader.readline())
    writer.close()
    return answer["result"]


async def serve(daemon):
    async def answer(reader, writer):
        with suppress(ConnectionError):
            try:
                action, arguments = json.loads(await reader.readline())
                result = getattr(daemon, action)(*arguments)
                writer.write(
                    encode({"result": await result if asyncio.iscoroutine(result) else result})
                )
            except Refusal as refusal:
                writer.write(encode({"refusal": refusal.args}))
            finally:
                writer.close()

    os.umask(0)
    server = await asyncio.start_unix_server(answer, address(socket.gethostname()), limit=2**26)
    await server.serve_forever()
