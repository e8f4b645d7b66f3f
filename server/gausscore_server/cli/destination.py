"""The file that a command writes. It appears whole or not at all, and never replaces a file against the user's will."""

import contextlib
import filecmp
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import safetensors
import typer

from gausscore.errors import Error, FailedPrecondition, InvalidArgument
from gausscore_server.cli.output import note, print_json

Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the output file if it exists, whatever it holds.")
]


def check_paths(inputs: Iterable[Path | None]) -> None:
    """Fail now, and not after a long load or run, if an input is missing."""
    for path in filter(None, inputs):
        if not path.exists() or path.is_dir():
            raise InvalidArgument(f"{path} is a folder, not a file" if path.exists() else f"there is no file {path}")


class Output:
    """A path to write to. Create it before any long work, so that a missing input or an unusable path fails at once."""

    def __init__(self, path: Path, inputs: Iterable[Path | None] = (), overwrite: bool = False) -> None:
        self.path, self._overwrite = path, overwrite
        check_paths(inputs := list(inputs))
        if path.exists():
            if not path.is_file():
                raise InvalidArgument(f"the output {path} is a folder or a device; name a file")
            if same := next((each for each in inputs if each and path.samefile(each)), None):
                raise InvalidArgument(f"the output {path} would overwrite the input {same}; choose another name")
        if not path.parent.is_dir():
            raise InvalidArgument(f"cannot write {path}: there is no folder {path.parent}")
        if not os.access(path.parent, os.W_OK):
            raise FailedPrecondition(f"cannot write {path}: the folder {path.parent} is read-only")
        self._check_at_start()

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """A hidden path beside the output. What the block writes there becomes the output, unless the block fails."""
        from gausscore_server.models.tensor_file import sync_folder  # most commands start without the models' code

        temporary = self.path.with_name(f".{self.path.name[:50]}.{uuid.uuid4().hex[:12]}")
        try:
            try:
                yield temporary
            except Error:  # DeadlineExceeded is a TimeoutError, and so an OSError
                raise
            except OSError as error:
                raise FailedPrecondition(f"cannot write {self.path}: {error.strerror or error}") from None
            with temporary.open("rb") as file:
                os.fsync(file.fileno())
            self._publish(temporary)
            sync_folder(self.path.parent)
        finally:
            temporary.unlink(missing_ok=True)

    def _check_at_start(self) -> None:
        self._check_replaceable()

    def _check_replaceable(self) -> str | None:
        """Refuse a file that may not be replaced. Returns what to tell the user once it has been, if anything."""
        if not self.path.exists() or (self.path.is_file() and not self.path.stat().st_size):
            return None  # an empty file, as mktemp makes, has nothing to lose
        if self._overwrite:
            return f"replaced {self.path}"
        return self._replace_unasked()

    def _replace_unasked(self) -> str | None:
        raise InvalidArgument(f"{self.path} already exists; choose another name, or pass --overwrite to replace it")

    def _publish(self, temporary: Path) -> None:
        with contextlib.suppress(OSError):  # the name is taken, or the file system has no hard links
            os.link(temporary, self.path)  # unlike a rename, this cannot replace a file that has just appeared
            return
        try:
            replaced = self._check_replaceable()
        except InvalidArgument as refusal:
            self._keep_beside(temporary, refusal)
            return
        temporary.replace(self.path)
        if replaced:
            note(replaced)

    def _keep_beside(self, temporary: Path, refusal: InvalidArgument) -> None:
        """Another file took the name while the command ran. Both are kept, as the result may have taken hours."""
        kept = temporary.rename(temporary.with_name(temporary.name.removeprefix(".")))
        raise InvalidArgument(f"{refusal}. It appeared while this command ran, so the result is in {kept}")


class ModelOutput(Output):
    """The output of `import` and `train`, which replaces an earlier model file unasked, and says so."""

    def _publish(self, temporary: Path) -> None:
        super()._publish(temporary)
        if self.path.suffix != ".safetensors":
            note("`gausscore serve` only loads files whose names end in .safetensors")

    def _replace_unasked(self) -> str | None:
        version = _model_version(self.path)
        if version is None:
            raise InvalidArgument(
                f"{self.path} already exists, and is not a gausscore model;"
                " choose another name, or pass --overwrite to replace it"
            )
        return f"replaced the model in {self.path}, version {version[:64]}"


class RepeatableOutput(Output):
    """The output of a quick command that writes the same bytes each time, so that running it again is no error."""

    def _check_at_start(self) -> None:
        """An existing file can only be judged once there is a result to compare it with."""

    def _keep_beside(self, temporary: Path, refusal: InvalidArgument) -> None:
        if not filecmp.cmp(temporary, self.path, shallow=False):
            raise refusal


def save_and_print(output: Output | None, save: Callable[[Path], None], json: Any, show: Callable[[], None]) -> None:
    """Save a run's details if there is an `output`. Even if that fails, print its `json` or, without one, `show` it."""
    try:
        if output:
            with output.writing() as path:
                save(path)
    finally:
        if json:
            print_json(json)
        else:
            show()


def _model_version(path: Path) -> str | None:
    """The version of a model file; None for any other file, such as a .safetensors file of the user's own tensors."""
    if not path.is_file():
        return None
    try:
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            metadata = file.metadata() or {}
    except (safetensors.SafetensorError, OSError):
        return None
    return metadata.get("version", "unknown") if "gausscore_format" in metadata else None
