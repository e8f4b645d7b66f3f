"""Finding an address that the server can listen on, or the reason why it cannot."""

import os
import shutil
import socket
import tempfile
from pathlib import Path
from urllib.parse import quote

from gausscore.errors import Unavailable


def listening_socket(host: str, port: int, setting: str) -> socket.socket:
    """A socket that listens on a host and port. `setting` is the port's option, for an error."""
    try:
        # IPv4 first: of a name's addresses, such as localhost's, that is the one sure to exist.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda each: each[0])
        return socket.create_server(address, family=family, dualstack_ipv6=family == socket.AF_INET6)
    except (OSError, ValueError) as error:
        code = getattr(error, "errno", None) or 0  # a failed look-up of the host has a negative one
        reason = os.strerror(code) if code > 0 else getattr(error, "strerror", error)
        raise Unavailable(f"cannot listen on {tcp_target(host, port)} (--host, {setting}): {reason}") from None


def free_address(host: str, port: int, setting: str) -> str:
    """The target for a host and port, if they can be listened on. gRPC would fail too, but without saying why."""
    listening_socket(host, port, setting).close()
    return tcp_target(host, port)


def tcp_target(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def private_socket() -> Path:
    """A path for a Unix socket in a new folder, which only this user can open and which the caller removes.

    The temporary folder may not do: a socket's path holds about 100 bytes, and some file systems have no sockets.
    """
    parents = [None, "/tmp", "/dev/shm"]  # None is the temporary folder
    for parent in parents:
        path = None
        try:
            path = Path(tempfile.mkdtemp(prefix="gausscore-", dir=parent), "socket")
            with socket.socket(socket.AF_UNIX) as trial:
                trial.bind(str(path))
            path.unlink()
            return path
        except OSError:
            if path:
                shutil.rmtree(path.parent)
    raise Unavailable("cannot make a Unix socket in TMPDIR, /tmp or /dev/shm; set TMPDIR to a short, local folder")


def unix_target(path: Path) -> str:
    """The target of a Unix socket. gRPC reads it as a URI, in which characters such as # and % are special."""
    return f"unix:{quote(os.fsencode(path))}"
