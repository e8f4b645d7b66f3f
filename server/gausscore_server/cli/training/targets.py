"""Where `gausscore train` trains and puts its model: a private server and a file, or a server and a name there."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gausscore import Client, Model, Trainer
from gausscore_server.cli.connection import Remote, private_server
from gausscore_server.cli.destination import ModelOutput
from gausscore_server.cli.output import note

_UNFINISHED = ".interrupted"  # an unfinished model goes beside an existing one, unless the user said to overwrite that


class FileTarget:
    kind = "path"

    def __init__(self, path: Path, inputs: list[Path | None], overwrite: bool, device: str) -> None:
        self._output, self._inputs = ModelOutput(path, inputs, overwrite), inputs
        self._overwrite, self._device = overwrite, device

    @contextlib.contextmanager
    def connect(self) -> Iterator[Client]:
        """The server's models folder lies beside the output, so that the file it writes can simply be moved."""
        # This process is the only caller, so a call may take whatever memory there is.
        limits = {"max_request_bytes": 1 << 50, "max_queue_bytes": 1 << 50, "lease_seconds": 1e6}
        with tempfile.TemporaryDirectory(prefix=".gausscore-train-", dir=self._output.path.parent) as folder:
            self._folder, activity = Path(folder), "Starting; the first run compiles its kernels"
            with private_server(activity, folder=folder, device=self._device, **limits) as client:
                yield client

    def save(self, trainer: Trainer, snapshot: Model, is_finished: bool) -> str:
        output, path = self._output, self._output.path
        if not (is_finished or self._overwrite) and path.exists() and path.stat().st_size:
            note(f"kept {path}, as training did not finish")
            output = ModelOutput(path.with_stem(path.stem + _UNFINISHED), self._inputs)
        with output.writing() as hidden:
            trainer.publish("model", snapshot)
            (self._folder / "model.safetensors").rename(hidden)
        return str(output.path)


class ServerTarget:
    kind = "model"

    def __init__(self, name: str, remote: Remote, overwrite: bool) -> None:
        from gausscore_server.engine.store.registry import check_name

        check_name(name)
        self._name, self._arguments, self._overwrite = name, remote.client_arguments(), overwrite

    @contextlib.contextmanager
    def connect(self) -> Iterator[Client]:
        with Client(**self._arguments) as self._client:
            self._client.models()  # a wrong address or token fails before the files are read
            yield self._client

    def save(self, trainer: Trainer, snapshot: Model, is_finished: bool) -> str:
        name, versions = self._name, {each.name: each.version for each in self._client.models()}
        if not (is_finished or self._overwrite) and name in versions:
            note(f"kept the model {name}, as training did not finish")
            name += _UNFINISHED
        trainer.publish(name, snapshot)
        if name in versions:
            note(f"replaced the model {name}, version {versions[name]}")
        return name
