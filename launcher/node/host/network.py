"""This node's addresses, found without contacting another host."""

from __future__ import annotations

import fcntl
import ipaddress
import socket
import struct
from contextlib import suppress

from ..protocol.constants import LOOPBACK
from ..protocol.errors import NodeError

_GET_FLAGS = 0x8913  # SIOCGIFFLAGS
_GET_ADDRESS = 0x8915  # SIOCGIFADDR
_GET_NETMASK = 0x891B  # SIOCGIFNETMASK
_UP = 1  # IFF_UP
_MOST_LISTED = 256


def candidates(interface: str) -> list[str]:
    """Returns the addresses that other nodes might reach, likeliest first, or `interface`'s own."""
    by_interface = {name: str(each.ip) for name, each in _interfaces().items()}
    if interface:
        if interface not in by_interface:
            raise NodeError(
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


def local_names() -> list[str]:
    """Returns this node's names and its networks, in the forms that `no_proxy` takes.

    Nodes may yet be added from those networks. Python's urllib reads no ranges, so the addresses
    of a small network are also listed one by one.
    """
    names = ["localhost", LOOPBACK, socket.gethostname()]
    for interface in _interfaces().values():
        names += [str(interface.ip), str(interface.network)]
        if interface.network.num_addresses <= _MOST_LISTED:
            names += map(str, interface.network.hosts())
    return names


def interface_of(address: str) -> str:
    """Returns the name of the interface that has this address, or else its network, or ""."""
    wanted = ipaddress.IPv4Address(address)
    found = {name: each for name, each in _interfaces().items() if wanted in each.network}
    return min(found, key=lambda name: found[name].ip != wanted, default="")


def address_towards(address: str) -> str:
    """Returns our address on the route to `address`. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return str(probe.getsockname()[0])


def free_port() -> int:
    """Returns a port that is free now, for a server that cannot report the one it was given."""
    with socket.create_server(("", 0)) as probe:
        return int(probe.getsockname()[1])


def _interfaces() -> dict[str, ipaddress.IPv4Interface]:
    """Returns the IPv4 address and network of each interface that is up."""
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            request = struct.pack("40s", name.encode())
            with suppress(OSError):  # it has no IPv4 address
                if struct.unpack_from("H", fcntl.ioctl(probe, _GET_FLAGS, request), 16)[0] & _UP:
                    address = socket.inet_ntoa(fcntl.ioctl(probe, _GET_ADDRESS, request)[20:24])
                    mask = socket.inet_ntoa(fcntl.ioctl(probe, _GET_NETMASK, request)[20:24])
                    found[name] = ipaddress.IPv4Interface(f"{address}/{mask}")
    return found
