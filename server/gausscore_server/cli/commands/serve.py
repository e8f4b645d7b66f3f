"""`gausscore serve`: run the server until SIGTERM or an interrupt."""

import os
import signal
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer
from typer.core import TyperCommand

from gausscore.errors import InvalidArgument
from gausscore_server import start_failures
from gausscore_server.engine.limits import Limits
from gausscore_server.process import logs
from gausscore_server.rpc.access import Access
from gausscore_server.rpc.addresses import free_address
from gausscore_server.shards.rank_info import RankInfo

Level = Literal["debug", "info", "warning", "error"]


class Command(TyperCommand):
    """A bad value is one line, like any other failure, since this command's errors are read in logs."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.BadParameter as error:
            raise InvalidArgument(error.format_message()) from None


def _option(panel: str, name: str, meaning: str, **more: Any) -> Any:
    variable = f"GAUSSCORE_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, help=meaning, rich_help_panel=panel, **more)


def limit_option(field: Parameter) -> Parameter:
    """A field of `Limits` as an option."""
    kind, meaning, least = get_args(field.annotation)
    option = _option("Limits", field.name.replace("_", "-"), meaning, min=least)
    return field.replace(annotation=Annotated[kind, option])


def serve(
    models_dir: Annotated[
        Path | None,
        typer.Argument(envvar="GAUSSCORE_MODELS_DIR", help="Model files to serve and follow; uploads are saved here."),
    ] = None,
    *,
    host: Annotated[str, _option("Server", "host", "The address; any but loopback needs credentials.")] = "127.0.0.1",
    port: Annotated[int, _option("Server", "port", "The gRPC port; 0 picks a free one.", min=0, max=65535)] = 50051,
    metrics_port: Annotated[
        int, _option("Server", "metrics-port", "Prometheus's port; 0 picks a free one, -1 none.", min=-1, max=65535)
    ] = 9464,
    health_port: Annotated[
        int, _option("Server", "health-port", "A port for probes, never with TLS; -1 is none.", min=-1, max=65535)
    ] = -1,
    http_port: Annotated[
        int, _option("Server", "http-port", "A port for queries in JSON over HTTP; -1 is none.", min=-1, max=65535)
    ] = -1,
    device: Annotated[str, _option("Server", "device", "auto, cpu, cuda or cuda:N.")] = "auto",
    grace_seconds: Annotated[
        float, _option("Server", "grace-seconds", "How long calls may finish after SIGTERM.", min=0, max=1e6)
    ] = 25,
    max_connection_seconds: Annotated[
        float,
        _option(
            "Server",
            "max-connection-seconds",
            "When clients reconnect, to find new replicas; 0 is never.",
            min=0,
            max=2e6,
        ),
    ] = 0,
    rank_timeout_seconds: Annotated[
        float, _option("Server", "rank-timeout-seconds", "Under torchrun: when a silent shard is lost.", min=1, max=1e6)
    ] = 5,
    log_level: Annotated[
        Level, _option("Server", "log-level", "debug logs every call.", case_sensitive=False)
    ] = "info",
    otlp_endpoint: Annotated[
        str, _option("Server", "otlp-endpoint", "Send traces to this collector, such as http://localhost:4317.")
    ] = "",
    query_token: Annotated[
        str, _option("Access", "query-token", "A token that may query. Prefer the variable, or a file.")
    ] = "",
    query_token_file: Annotated[Path | None, _option("Access", "query-token-file", "Query tokens, one a line.")] = None,
    admin_token: Annotated[str, _option("Access", "admin-token", "A token that may also change models.")] = "",
    admin_token_file: Annotated[Path | None, _option("Access", "admin-token-file", "Admin tokens, one a line.")] = None,
    allow_anonymous: Annotated[
        bool, _option("Access", "allow-anonymous", "Let callers without a token query.")
    ] = False,
    tls_certificate: Annotated[
        Path | None, _option("Access", "tls-certificate", "The server's PEM certificate chain.")
    ] = None,
    tls_key: Annotated[Path | None, _option("Access", "tls-key", "Its PEM key.")] = None,
    tls_client_ca: Annotated[
        Path | None, _option("Access", "tls-client-ca", "Require client certificates from this authority.")
    ] = None,
    limits: Limits,
) -> None:
    """Serve models over gRPC, and metrics to Prometheus."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # a container's first process has no default action
    logs.configure(log_level)
    if models_dir and not (models_dir.is_dir() and os.access(models_dir, os.R_OK | os.X_OK)):
        raise InvalidArgument(f"the models folder {str(models_dir)!r} is not a folder that user {os.getuid()} can read")
    tokens = _tokens(query_token, query_token_file), _tokens(admin_token, admin_token_file)
    access = Access(*tokens, allow_anonymous, tls_certificate, tls_key, tls_client_ca)
    access.check_host(host := host.strip("[]"))
    process = RankInfo.find()
    ports = {"--port": port, "--metrics-port": metrics_port, "--health-port": health_port, "--http-port": http_port}
    for setting, number in ports.items():
        if number >= 0 and not (process and process.rank):  # of torchrun's processes, only the first listens
            free_address(host, number, setting)

    with start_failures.explained():
        from gausscore_server.process import serving  # only now, because importing the server may compile kernels
        from gausscore_server.rpc.server import Config

    config = Config(
        host=host,
        port=port,
        health_port=health_port,
        http_port=http_port,
        device=device,
        folder=models_dir,
        limits=limits,
        access=access,
        grace_seconds=grace_seconds,
        max_connection_seconds=max_connection_seconds,
    )
    serving.run(config, metrics_port, otlp_endpoint, rank_timeout_seconds)


def _tokens(token: str, file: Path | None) -> tuple[str, ...]:
    try:
        lines = file.read_text("utf-8-sig").split() if file else []
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "it is not text")
        raise InvalidArgument(f"cannot read the token file {file}: {reason}") from None
    if file and not lines:
        raise InvalidArgument(f"the token file {file} is empty")
    return (*token.split(), *lines)
