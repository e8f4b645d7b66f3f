"""Queries that wait on disk, so that a file is checked to its end before the first is answered, in flat memory."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument
from gausscore_server.formats.tabular.reader import Keys


class QuerySpool:
    """The keys of a file's queries as they were written, with their line numbers, in Arrow's format in `file`."""

    latest: pa.RecordBatch
    """The batch that `batches` gave last, with a column for each role."""

    def __init__(self, file: IO[bytes], parts: Iterable[tuple[list[str], Keys]]) -> None:
        self._file, self.count, self.skipped = file, 0, 0
        with contextlib.ExitStack() as stack:
            writer = None
            for self.roles, keys in parts:
                self._place = f"{keys.cells.path}, {keys.cells.unit}"
                kept = keys.cells.take(np.delete(np.arange(len(keys.cells)), keys.skipped))
                columns = [kept.column(i) if keys.is_labelled else ids for i, ids in enumerate(keys.ids.T)]
                batch = pa.record_batch([*columns, kept.lines.astype(np.int64)], [*self.roles, "line"])
                writer = writer or stack.enter_context(pa.ipc.new_stream(file, batch.schema))
                writer.write_batch(batch)
                self.count, self.skipped = self.count + len(kept), self.skipped + len(keys.skipped)

    def batches(self, size: int) -> Iterator[dict[str, NDArray[Any]]]:
        """The keys of up to `size` queries at a time, by role."""
        self._file.seek(0)
        for part in pa.ipc.open_stream(self._file):
            for start in range(0, len(part), size):
                batch = part.slice(start, size)
                self.latest, self._lines = batch.select(self.roles), batch["line"]
                yield {role: batch[role].to_numpy(zero_copy_only=False) for role in self.roles}

    @contextlib.contextmanager
    def naming_rows(self) -> Iterator[None]:
        """Add the line's number to the server's refusal of a query in the latest batch, such as a removed entity's."""
        try:
            yield
        except InvalidArgument as error:
            if not error.index or error.field not in [f"{role}s" for role in self.roles]:
                raise
            raise InvalidArgument(f"{self._place} {self._lines[error.index[0]]}: {error}") from None
