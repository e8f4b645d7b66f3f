"""What both ends know about addresses: which ones stay on this machine, and how replicas are told apart."""

import hashlib
import ipaddress
import re
import socket
from urllib.parse import urlsplit

SERVER_HEADER = "gausscore-server"
"""A server's id. As a request header, it asks every other server to decline the call.

As a trailer, it names the server that made a change or, on a failure, the one that declined the call unbegun.
"""


def server_id(address: str) -> str:
    """The id of the server that listens at an address of this machine. It survives a restart."""
    return hashlib.sha256(f"{socket.gethostname()} {address}".encode(errors="replace")).hexdigest()[:16]


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def is_local(target: str) -> bool:
    """Whether all of a gRPC target's addresses are this machine's own, so that a token may go without TLS."""
    if target.startswith(("unix:", "unix-abstract:")):
        return True
    addresses = re.sub(r"^(dns|ipv4|ipv6):(///|/(?!/))?", "", target).split(",")
    try:
        return all(is_loopback(urlsplit(f"//{address}").hostname or "") for address in addresses)
    except ValueError:
        return False
