"""The `gausscore` command, which the server's package implements."""

import sys


def main() -> None:
    try:
        from gausscore_server.process import gc_tuning

        gc_tuning.relax()
        from gausscore_server.cli.app import run

        run()  # each command imports what it needs
    except ModuleNotFoundError as error:
        sys.exit(f'error: this command needs the server extra ({error.name} is missing): pip install ".[server]"')
    except KeyboardInterrupt:
        sys.exit("error: interrupted")


if __name__ == "__main__":
    main()
