"""How a client reaches its servers: targets, credentials, retries, balancing and deadlines."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from gausscore._calls import Call
from gausscore._options import as_timeout
from gausscore.errors import InvalidArgument
from gausscore.v1.codec import CHUNK_BYTES
from gausscore.v1.methods import METHODS
from gausscore.v1.targets import is_local

_RETRIES = {
    "maxAttempts": 5,
    "initialBackoff": "0.1s",
    "maxBackoff": "2s",
    "backoffMultiplier": 3,
    "retryableStatusCodes": ["UNAVAILABLE", "CANCELLED"],  # a stopping server cancels the calls that it has not begun
}
_METHOD_CONFIG = [
    {"name": [{}], "retryPolicy": _RETRIES},
    # Repeating one of these, after its reply was lost, could undo or misreport another caller's change.
    {"name": [{"service": each.service, "method": each.name} for each in METHODS.values() if not each.retry]},
]
# Retries stop once some hundreds of calls have failed lately, so that they never add much to an overload.
_THROTTLE = {"maxTokens": 1000, "tokenRatio": 0.5}
_OPTIONS = {
    "grpc.max_receive_message_length": 1 << 28,
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.per_rpc_retry_buffer_size": 2 * CHUNK_BYTES,  # room for any request without a payload
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.use_local_subchannel_pool": 1,  # or a new client inherits an old one's wait to reconnect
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

    def open(self, api: Any, sticky: bool) -> Any:
        """A channel from `grpc` or `grpc.aio`: to one server if `sticky`, else over all of the target's addresses."""
        config = {
            "methodConfig": _METHOD_CONFIG,
            "retryThrottling": _THROTTLE,
            "loadBalancingConfig": [{"pick_first" if sticky else "round_robin": {}}],
        }
        options = {**_OPTIONS, "grpc.service_config": json.dumps(config)}
        if is_local(self.target):
            options["grpc.enable_http_proxy"] = 0
        if self.tls:
            return api.secure_channel(self.target, self.tls.credentials(), list(options.items()))
        return api.insecure_channel(self.target, list(options.items()))

    def deadline(self, call: Call[Any]) -> float | None:
        """The seconds that a call may take."""
        if call.timeout is not None:
            return as_timeout(call.timeout)
        return None if call.is_large() else self.timeout

    def arguments(self, timeout: float | None) -> dict[str, Any]:
        metadata = (("authorization", f"Bearer {self.token}"),) if self.token else None
        return {"timeout": timeout, "metadata": metadata, "wait_for_ready": self.wait_for_ready or None}


def is_retried(call: Call[Any]) -> bool:
    """Whether gRPC sends a call again if no server takes it."""
    return call.method.retry and not (call.packer and call.packer.size)
