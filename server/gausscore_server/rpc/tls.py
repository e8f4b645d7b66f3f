"""The server's TLS credentials: checked at the start, and read again for each new connection."""

import logging
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeVar

import grpc

from gausscore.errors import InvalidArgument

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class TlsFiles:
    certificate: Path
    key: Path
    client_ca: Path | None

    def credentials(self) -> Any:
        """gRPC's credentials. They follow the files, so that a renewal needs no restart."""
        first, renewed = self._follow(_configuration)
        fetch: Any = renewed  # None means "no change" to gRPC, though its type stubs do not say so
        return grpc.dynamic_ssl_server_credentials(first, fetch, bool(self.client_ca))

    def context(self) -> ssl.SSLContext:
        """The same for the HTTP front."""
        first, renewed = self._follow(lambda _: self._context())
        current = first

        def choose(connection: Any, *_: object) -> None:
            nonlocal current
            connection.context = current = renewed() or current

        first.sni_callback = choose  # OpenSSL calls it for every connection, with or without a server name
        return first

    def _follow(self, make: Callable[[list[Any]], T]) -> tuple[T, Callable[[], T | None]]:
        """What `make` gives for the files' contents, and a function that makes it again if they have changed."""
        seen = self._contents()
        if problem := self._problem():
            raise InvalidArgument(problem)

        def renewed() -> T | None:
            nonlocal seen
            if (contents := self._contents()) == seen:
                return None
            seen, problem = contents, self._problem()
            if problem or not contents:  # during a renewal, the new certificate may lie beside the old key for a moment
                log.warning("keeping the old TLS certificate", extra={"reason": problem})
                return None
            log.info("using a new TLS certificate")
            return make(contents)

        return make(seen), renewed

    def _context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, self.key, password="")
        if self.client_ca:
            context.load_verify_locations(self.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def _paths(self) -> list[Path | None]:
        return [self.key, self.certificate, self.client_ca]

    def _contents(self) -> list[bytes | None]:
        """The files' contents, or an empty list if one cannot be read."""
        try:
            return [path.read_bytes() if path else None for path in self._paths()]
        except OSError:
            return []

    def _problem(self) -> str | None:
        """Why no client could connect with these files, if none could. gRPC would not say."""
        try:
            for path in filter(None, self._paths()):
                path.open("rb").close()
            self._context()
            return _certificate_problem(self.certificate)
        except (ssl.SSLError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            return f"the TLS files must be PEM certificates and a matching key without a password ({reason})"
        except OSError as error:
            return f"cannot read the TLS file {error.filename}: {error.strerror}"


def _certificate_problem(path: Path) -> str | None:
    """OpenSSL accepts kinds of key, such as Ed25519 and P-521, that gRPC's Python and C++ clients refuse."""
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric import ec, rsa

    certificate = x509.load_pem_x509_certificate(path.read_bytes())
    key = certificate.public_key()
    kind = key.curve.name if isinstance(key, ec.EllipticCurvePublicKey) else type(key).__name__
    if not isinstance(key, rsa.RSAPublicKey) and kind not in (ec.SECP256R1.name, ec.SECP384R1.name):
        return (
            f"the TLS certificate {path} has a key of type {kind.removesuffix('PublicKey')}, which gRPC's clients"
            " refuse; use an RSA, P-256 or P-384 key"
        )
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if not start <= datetime.now(timezone.utc) <= end:  # the server runs on, since a renewal mends this
        log.warning("clients will refuse the TLS certificate, which is valid only from %s to %s", start, end)
    return None


def _configuration(contents: list[Any]) -> Any:
    return grpc.ssl_server_certificate_configuration([(contents[0], contents[1])], contents[2])
