"""How a command connects to its model, which is on a server or in a file that an embedded server loads."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from gausscore import Client, Gaussian, Model, ModelInfo, Tls
from gausscore.errors import InvalidArgument
from gausscore.v1.targets import is_local
from gausscore_server.cli.options import panel
from gausscore_server.cli.output import progress

DEFAULT_SERVER = "localhost:50051"
_LONGEST_TOKEN_FILE = 1 << 20
MODEL_HELP = "A model file or, with --server, the name of a model there."
ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Device = Annotated[
    str, typer.Option(envvar="GAUSSCORE_DEVICE", help="Where to run a model without --server: auto, cpu or cuda[:N].")
]
_option = panel("Server")


@dataclass(frozen=True)
class Remote:
    """The options for connecting to a server. No option takes the token itself, because `ps` would show it."""

    server: Annotated[
        str | None,
        _option(f"The server to call; for `models` and `rollback`, {DEFAULT_SERVER} by default.", metavar="HOST:PORT"),
    ] = None
    token_file: Annotated[Path | None, _option("A file with the token; else GAUSSCORE_TOKEN is used.")] = None
    tls: Annotated[bool, _option("Use TLS; any TLS file implies it.", "--tls")] = False
    tls_ca: Annotated[Path | None, _option("The authority to trust, in place of the system's.")] = None
    tls_certificate: Annotated[Path | None, _option("This client's PEM certificate, for mutual TLS.")] = None
    tls_key: Annotated[Path | None, _option("Its PEM key.")] = None
    allow_plain_token: Annotated[
        bool, _option("Send the token to another machine without TLS.", "--allow-plain-token")
    ] = False

    def client_arguments(self) -> dict[str, Any]:
        """The arguments of a `Client` or an `AsyncClient`."""
        target, files = self.server or DEFAULT_SERVER, (self.tls_ca, self.tls_certificate, self.tls_key)
        tls = Tls(*files) if self.tls or any(files) else False
        token = (_read_token(self.token_file) if self.token_file else os.environ.get("GAUSSCORE_TOKEN", "")).strip()
        if self.token_file and len(token.split()) != 1:
            raise InvalidArgument(f"{self.token_file} must hold one token, and holds {len(token.split())}")
        if token and not (tls or self.allow_plain_token or is_local(target)):
            raise InvalidArgument(
                f"the token would reach {target} unencrypted; pass --tls or, on a trusted network, --allow-plain-token"
            )
        return {"target": target, "token": token, "tls": tls, "allow_plain_token": self.allow_plain_token}


def _read_token(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(_LONGEST_TOKEN_FILE)
    except (OSError, UnicodeError) as error:
        raise InvalidArgument(f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8 text')}") from None


def model_file(model: str, remote: Remote) -> Path | None:
    """The file that MODEL names, if it names one."""
    return None if remote.server or not Path(model).is_file() else Path(model)


@contextlib.contextmanager
def private_server(activity: str, **options: Any) -> Iterator[Client]:
    """`embedded`, with a progress bar while it starts. Importing it may compile the kernels."""
    with contextlib.ExitStack() as stack:
        with progress(activity):
            # Numba comes first. Imported at the end of a long chain, it can straddle two chunks of Python's stack,
            # and then spends a tenth of a second on allocating and freeing the second.
            import gausscore_server.kernels.interface  # noqa: F401
            from gausscore_server.rpc.embedded import embedded

            client = stack.enter_context(embedded(**options))
        yield client


@contextlib.contextmanager
def model_address(model: str, remote: Remote, device: str) -> Iterator[tuple[dict[str, Any], str]]:
    """The arguments of a client that can call MODEL, and the name to call it by."""
    if remote.server:
        yield remote.client_arguments(), model
        return
    if Path(model).is_dir():
        raise InvalidArgument(f"{model} is a folder, not a model file; `gausscore import` makes one")
    if not Path(model).is_file():
        raise InvalidArgument(f"there is no model file {model}; for a model on a server, add --server HOST:PORT")
    with private_server(f"Loading {model}", files={"model": model}, device=device) as client:
        yield {"target": client.target}, "model"


@contextlib.contextmanager
def open_model(model: str, remote: Remote, device: str) -> Iterator[Model]:
    with model_address(model, remote, device) as (arguments, name), Client(**arguments) as client:
        yield client.model(name)


def any_query(info: ModelInfo, of_relations: bool = False) -> dict[str, Any]:
    """Arguments of `top_k` whose answers are all the entities that are not removed, or all the relations."""
    anything = Gaussian(np.zeros((1, info.dimension)), np.ones((1, info.dimension)))
    if not info.relations:
        return {"items": anything}
    return {"heads": anything, "tails": anything} if of_relations else {"heads": anything, "relations": [0]}
