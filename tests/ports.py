"""Ports for servers that start later, or that stop and start again."""

import socket

_held = []


def reserved_port():
    """A loopback port that a server can listen on, and that the system gives to no other socket while the tests run.

    A socket that is bound but not listening holds it, and connections are refused until a server listens.
    """
    _held.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]
