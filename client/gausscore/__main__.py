"""The `gausscore` command, which the server's package implements."""

import sys


def main() -> None:
    try:
        from gausscore_server.cli.app import run
    except ModuleNotFoundError as error:
        sys.exit(f'error: this command needs the server extra ({error.name} is missing): pip install ".[server]"')
    except KeyboardInterrupt:
        sys.exit("error: interrupted")
    run()


if __name__ == "__main__":
    main()
