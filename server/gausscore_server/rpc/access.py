"""Who may call what: bearer tokens in two roles, TLS, and the rule that a public address needs credentials."""

import hmac
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from gausscore.errors import InvalidArgument, PermissionDenied, Unauthenticated
from gausscore.v1.methods import Method
from gausscore.v1.targets import is_loopback
from gausscore_server.rpc.tls import TlsFiles

_SHORTEST_TOKEN = 8


@dataclass(frozen=True)
class Access:
    """With no field set, anyone who can connect may do anything; `check_host` allows that on loopback alone."""

    query_tokens: tuple[str, ...] = field(default=(), repr=False)
    admin_tokens: tuple[str, ...] = field(default=(), repr=False)
    anonymous: bool = False
    """Callers without a token may query, but not change anything."""
    certificate: Path | None = None
    key: Path | None = None
    client_ca: Path | None = None
    """Callers need a certificate from this authority. Where no token is set, that lets them query."""

    def __post_init__(self) -> None:
        if bool(self.certificate) != bool(self.key) or (self.client_ca and not self.certificate):
            raise InvalidArgument("TLS needs both --tls-certificate and --tls-key, and so does --tls-client-ca")
        for token in self.query_tokens + self.admin_tokens:
            if len(token) < _SHORTEST_TOKEN or not (token.isascii() and token.isprintable()):
                raise InvalidArgument(f"a token must be {_SHORTEST_TOKEN} or more printable ASCII characters")

    @cached_property
    def is_open(self) -> bool:
        return not (self.query_tokens or self.admin_tokens or self.anonymous or self.client_ca)

    def check_host(self, host: str) -> None:
        if self.is_open and not is_loopback(host):
            raise InvalidArgument(
                f"serving on {host!r} needs credentials: set GAUSSCORE_QUERY_TOKEN, GAUSSCORE_ADMIN_TOKEN or"
                " --tls-client-ca, or pass --allow-anonymous for read-only use by anyone"
            )

    def sends_tokens_in_the_clear(self, host: str) -> bool:
        return bool(self.query_tokens or self.admin_tokens) and not self.certificate and not is_loopback(host)

    def authorise(self, method: Method, header: str | None) -> None:
        """Raise unless the value of a call's `authorization` header lets it use a method."""
        if self.is_open:
            return
        if header and (self.query_tokens or self.admin_tokens):
            scheme, _, token = header.partition(" ")
            admin, query = (_among(token.strip(), tokens) for tokens in (self.admin_tokens, self.query_tokens))
            if scheme.lower() != "bearer" or not (admin or query):
                raise Unauthenticated("the bearer token is wrong")
            if admin:
                return
        elif not self.anonymous and (self.query_tokens or not self.client_ca):
            raise Unauthenticated("the server needs a bearer token; pass token=, or set GAUSSCORE_TOKEN for commands")
        if method.needs_admin:
            raise PermissionDenied(f"{method.name} takes an admin token; this caller may only query")

    def tls_files(self) -> TlsFiles | None:
        return TlsFiles(self.certificate, self.key, self.client_ca) if self.certificate and self.key else None


def _among(token: str, tokens: tuple[str, ...]) -> bool:
    return sum(hmac.compare_digest(token.encode(errors="replace"), each.encode()) for each in tokens) > 0
