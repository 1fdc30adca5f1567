"""Reads the certificate that a pod gets where Ray must use mutual TLS."""

import base64
import ipaddress
import re

# The tags of a subject alternative name in DER. Ray accepts an address as either kind.
_DNS_NAME = 0x82
_IP_ADDRESS = 0x87


def names_address(pem: str, address: str) -> bool:
    """Returns whether the first certificate in `pem` lists an address among its names.

    It searches the bytes, because the standard library parses only a peer's certificate.
    """
    first = re.search("-----BEGIN CERTIFICATE-----(.*?)-----END", pem, re.S)
    certificate = base64.b64decode(first[1]) if first else b""
    names = {_DNS_NAME: address.encode(), _IP_ADDRESS: ipaddress.ip_address(address).packed}
    return any(bytes([tag, len(name)]) + name in certificate for tag, name in names.items())
