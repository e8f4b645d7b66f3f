"""Where on the disk a served version of a model is."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gausscore_server.engine.store.disk.lock import FileLock
from gausscore_server.engine.store.disk.status import Signature
from gausscore_server.engine.store.journal.records import Journal
from gausscore_server.models.model import Model


class ModelFile(NamedTuple):
    identity: str
    version: str
    size: int
    start: int = 0
    """The offset of the first record that the file does not include."""


class LastAppend(NamedTuple):
    """What an update leaves for the next one, which then need not read the model's history."""

    path: Path
    """The model's file."""
    lock: FileLock
    journal: Journal
    signature: Signature | None
    """The journal's, just after the update."""


@dataclass(frozen=True)
class Stored:
    """A version of a model that consists of a file, and of that file's journal up to `offset`."""

    model: Model
    file: ModelFile
    offset: int
    records: int = 0
    """How many records have been applied since that file took the model's name."""
    damage: str | None = None
    """Why there may be acknowledged updates that `model` lacks."""
    last_append: LastAppend | None = None
    """Set if this server wrote the last record."""

    @property
    def journal_bytes(self) -> int:
        return self.offset - self.file.start
