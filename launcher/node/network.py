"""This node's addresses, found without asking anything outside it."""

from __future__ import annotations

import fcntl
import socket
import struct
from contextlib import suppress

from .context import Failure

LOOPBACK = "127.0.0.1"
_GET_FLAGS, _GET_ADDRESS, _UP = 0x8913, 0x8915, 1


def candidates(interface: str) -> list[str]:
    """Addresses that other nodes might reach, likeliest first. The workers find out which."""
    by_interface = _interfaces()
    if interface:
        if interface not in by_interface:
            raise Failure(
                f"the interface {interface} has no IPv4 address here\n"
                f"try: one of {', '.join(by_interface)} for `interface` in the site profile"
            )
        return [by_interface[interface]]
    own = [address for address in by_interface.values() if not address.startswith("127.")]
    if len(own) > 1:
        with suppress(OSError):
            named = socket.gethostbyname_ex(socket.gethostname())[2]
            own.sort(key=lambda address: address not in named)
    return own or [LOOPBACK]


def facing(address: str) -> str:
    """Our address on the route to `address`. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return str(probe.getsockname()[0])


def free_port() -> int:
    """For a server that cannot say which port the kernel gave it."""
    with socket.create_server(("", 0)) as probe:
        return int(probe.getsockname()[1])


def _interfaces() -> dict[str, str]:
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            request = struct.pack("40s", name.encode())
            with suppress(OSError):  # it has no IPv4 address
                if struct.unpack_from("H", fcntl.ioctl(probe, _GET_FLAGS, request), 16)[0] & _UP:
                    found[name] = socket.inet_ntoa(fcntl.ioctl(probe, _GET_ADDRESS, request)[20:24])
    return found
