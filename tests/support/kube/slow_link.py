"""A relay to the API server that delays what it passes on, as a long way to a site does."""

import asyncio
import random
from contextlib import closing, suppress

from kube.layout import API_PORT, SERVERS, SLOW_API_PORT

MEAN_SECONDS = 0.075  # each way; the delays vary, so that answers overtake each other


async def pass_on(reader, writer):
    with closing(writer), suppress(OSError):
        while chunk := await reader.read(1 << 20):
            await asyncio.sleep(random.expovariate(1 / MEAN_SECONDS))
            writer.write(chunk)
            await writer.drain()


async def relay(from_client, to_client):
    from_server, to_server = await asyncio.open_connection(SERVERS, API_PORT, limit=1 << 20)
    await asyncio.gather(pass_on(from_client, to_server), pass_on(from_server, to_client))


async def main():
    server = await asyncio.start_server(relay, SERVERS, SLOW_API_PORT, limit=1 << 20)
    print("listening")
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
