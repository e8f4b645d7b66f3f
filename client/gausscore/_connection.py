"""How a client reaches its servers: its target, credentials and channel options."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from gausscore._options import as_timeout
from gausscore.errors import InvalidArgument
from gausscore.v1.methods import Method
from gausscore.v1.targets import SERVER_HEADER, is_local

_OPTIONS = {
    "grpc.max_receive_message_length": 1 << 28,
    "grpc.enable_retries": 0,  # see _retries.py
    # A call notices a frozen server, or a network that drops everything, by a ping that gets no answer.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 15_000,
    "grpc.http2.ping_timeout_ms": 15_000,  # which some releases of gRPC use in place of the one above
    "grpc.http2.max_pings_without_data": 0,
    "grpc.min_reconnect_backoff_ms": 5_000,  # despite its name, the time that a new connection may take
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.use_local_subchannel_pool": 1,  # or a new channel would reuse the connection of an old one
}


@dataclass(frozen=True)
class Tls:
    """PEM files for TLS: the authority to trust, else the system's, and for mutual TLS this client's identity."""

    ca: str | Path | None = None
    certificate: str | Path | None = None
    key: str | Path | None = None

    def credentials(self) -> grpc.ChannelCredentials:
        if bool(self.certificate) != bool(self.key):
            raise InvalidArgument("mutual TLS needs both a certificate and its key")
        try:
            files = [Path(path).read_bytes() if path else None for path in (self.ca, self.key, self.certificate)]
        except OSError as error:
            raise InvalidArgument(f"cannot read the TLS file {error.filename}: {error.strerror}") from None
        return grpc.ssl_channel_credentials(*files)


@dataclass(frozen=True)
class Connection:
    """A client's settings. It holds no socket, so it survives a fork and pickles."""

    target: str
    token: str | None = field(repr=False)
    tls: Tls | None
    timeout: float | None
    wait_for_ready: bool

    @staticmethod
    def checked(
        target: str, token: str | None, tls: Tls | bool, plain_token: bool, timeout: float | None, wait_for_ready: bool
    ) -> "Connection":
        if not isinstance(target, str):
            raise InvalidArgument(f"target is {target!r}; it must be text, such as 'localhost:50051'", "target")
        if tls and not isinstance(tls, Tls | bool):
            raise InvalidArgument(f"tls must be True, False or a gausscore.Tls, not {type(tls).__name__}", "tls")
        if token and not (isinstance(token, str) and token.isascii() and token.isprintable()):
            raise InvalidArgument("the token must be a str of printable ASCII, without a line break")
        if token and not (tls or plain_token or is_local(target)):
            raise InvalidArgument(
                f"the token would reach {target} unencrypted;"
                " pass tls=True or, on a trusted network, allow_plain_token=True"
            )
        files = Tls() if tls is True else tls or None
        return Connection(target, token or None, files, as_timeout(timeout), wait_for_ready)

    def open(self, api: Any, sticky: bool, shuffle: bool) -> Any:
        """A channel from `grpc` or `grpc.aio`, which balances calls over the target's ready addresses.

        A `sticky` one stays with the first address that connects: in their order or, with `shuffle`, in a random one.
        """
        policy = {"pick_first": {"shuffleAddressList": shuffle}} if sticky else {"round_robin": {}}
        config: dict[str, Any] = {"loadBalancingConfig": [policy]}
        if not sticky and not self.target.startswith("unix"):  # a Unix socket has no replicas to choose among
            config["healthCheckConfig"] = {"serviceName": ""}
        options = {**_OPTIONS, "grpc.service_config": json.dumps(config)}
        if is_local(self.target):
            options["grpc.enable_http_proxy"] = 0
        if self.tls:
            return api.secure_channel(self.target, self.tls.credentials(), list(options.items()))
        return api.insecure_channel(self.target, list(options.items()))

    def arguments(self, method: Method, timeout: float | None, server: str | None) -> dict[str, Any]:
        """The options of one attempt at a call, which only the `server` with that id may take, if one is given."""
        metadata: tuple[tuple[str, str], ...] = (("authorization", f"Bearer {self.token}"),) if self.token else ()
        if server:
            metadata += ((SERVER_HEADER, server),)
        # A call that cannot be retried has gRPC do its waiting.
        waits = self.wait_for_ready and not method.retry
        return {"timeout": timeout, "metadata": metadata or None, "wait_for_ready": waits or None}
