"""Whether an address stays on this machine, which decides at both ends if a token may go without TLS."""

import ipaddress
from urllib.parse import urlsplit


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def is_local(target: str) -> bool:
    """Whether all of a gRPC target's addresses are this machine's own."""
    if target.startswith(("unix:", "unix-abstract:")):
        return True
    for scheme in ("dns:///", "dns:", "ipv4:", "ipv6:"):
        target = target.removeprefix(scheme)
    try:
        return all(is_loopback(urlsplit(f"//{address}").hostname or "") for address in target.split(","))
    except ValueError:
        return False
