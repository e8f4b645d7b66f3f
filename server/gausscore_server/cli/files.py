"""Reading a user's text file, and making sure that an output harms no input."""

import gzip
import zlib
from collections.abc import Iterable
from pathlib import Path

from gausscore.errors import InvalidArgument

MAX_TEXT_BYTES = 1 << 31
UTF8 = "utf-8-sig"
_PIECE_BYTES = 1 << 20  # a read allocates all that it asks for, however short the file


def read_text(path: Path, encoding: str = UTF8) -> str:
    """The text of a file, unpacked if its name ends in .gz, with "\\n" for every kind of line end."""
    try:
        data = bytearray()
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            while len(data) <= MAX_TEXT_BYTES and (piece := file.read(_PIECE_BYTES)):
                data += piece
        if len(data) > MAX_TEXT_BYTES:
            raise InvalidArgument(f"{path} is over the limit of {MAX_TEXT_BYTES:,} bytes for a text file")
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidArgument(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidArgument(
            f"{path}, line {line}: this is not {error.encoding} text;"
            " save the file as UTF-8, or name its encoding with --encoding, such as cp1252 or utf-16"
        ) from None
    except LookupError:
        raise InvalidArgument(f"--encoding is {encoding}, which is no text encoding") from None


def check_paths(inputs: Iterable[Path | None], output: Path | None = None) -> None:
    """Fail now, not after a long load or run, if an input is missing or the output cannot take its place."""
    for path in filter(None, inputs):
        if not path.exists() or path.is_dir():
            raise InvalidArgument(f"{path} is a folder, not a file" if path.exists() else f"there is no file {path}")
        if output and output.exists() and output.samefile(path):
            raise InvalidArgument(f"the output {output} would overwrite the input {path}; choose another name")
    if output and output.exists() and not output.is_file():
        raise InvalidArgument(f"the output {output} is a folder or a device; name a file")
    if output and not output.parent.is_dir():
        raise InvalidArgument(f"cannot write {output}: there is no folder {output.parent}")
