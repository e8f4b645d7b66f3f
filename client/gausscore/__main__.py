"""The `gausscore` command. The server's package implements it, so with the client alone it says what to install."""

import os
import sys

from gausscore._extras import install_advice

_HELP = """\
Usage: gausscore [--help] [--version] COMMAND [ARGUMENTS]...

Score and evaluate Gaussian embeddings.

Only the Python client is installed here, and `import gausscore` works.
The commands, such as serve, demo and evaluate, need {advice}"""


def main() -> None:
    arguments = sys.argv[1:]
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or gRPC prints a line for each failed handshake
    if arguments == ["--version"]:
        print(version())
        return
    try:
        from gausscore_server.process import gc_tuning

        gc_tuning.relax()
        from gausscore_server.cli.app import run

        run()  # each command imports what it needs
    except ModuleNotFoundError as error:
        advice = install_advice("server", error.name)
        if arguments and "--help" not in arguments:
            sys.exit(f"error: this command needs {advice}")
        print(_HELP.format(advice=advice))
    except ImportError as error:
        sys.exit(f"error: an installed package cannot be imported: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit("error: interrupted")


def version() -> str:
    from importlib import metadata

    return f"gausscore {metadata.version('gausscore')}"


if __name__ == "__main__":
    main()
