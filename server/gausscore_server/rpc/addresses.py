"""Finding out at once, and with the reason, that an address cannot be listened on."""

import socket

from gausscore.errors import Unavailable


def free_address(host: str, port: int, setting: str) -> str:
    """The target for a host and port, if they can be listened on. gRPC would fail too, but without saying why."""
    target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        # IPv4 first: of a name's addresses, such as localhost's, that is the one sure to exist.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda each: each[0])
        socket.create_server(address, family=family, dualstack_ipv6=family == socket.AF_INET6).close()
    except (OSError, ValueError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise Unavailable(f"cannot listen on {target} (--host, {setting}): {reason}") from None
    return target
