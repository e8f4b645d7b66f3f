"""What every rank does, rank 0 too: it holds its share of each table, and carries out commands on them."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from gausscore.errors import Error, Internal, InvalidArgument, for_status
from gausscore_server.index.screen.table import screened
from gausscore_server.kernels.interface import Backend, Floats, Ints, Lists, Queries, Rows, Table
from gausscore_server.models.building import check_rows, check_shapes
from gausscore_server.models.file import TENSORS, columns_of, disk_errors
from gausscore_server.models.model import Settings
from gausscore_server.models.pages import PAGE_ROWS, PageStats
from gausscore_server.models.tensor_file import read_header
from gausscore_server.shards.partition import Partition
from gausscore_server.shards.rank_info import RankInfo

log = logging.getLogger(__name__)

SCANS, LOADS, HEARTBEAT = "scans", "loads", "heartbeat"
"""The channels. A rank attends to each on a thread of its own, so none waits for another."""
_OK, _OUT_OF_MEMORY = "OK", "OUT_OF_MEMORY"


class Shard:
    """A command is a method's name and its arguments. Tables go by number, and `Rows` are local."""

    def __init__(self, backend: Backend, place: RankInfo) -> None:
        self.backend, self.place, self.tables = backend, place, dict[int, Table]()
        self._share = Partition(place.rank, place.size)

    def heartbeat(self, dropped: list[int]) -> tuple[int, int, list[tuple[int, int]]]:
        """The bytes in use, this rank's part of those that are free, and each table's number and screen bytes."""
        self._drop(dropped)
        self.backend.check()
        used, free = self.backend.memory()
        sharers = self.place.local_size if self.backend.name == "cpu" else 1
        screens = [(number, table.screen_bytes) for number, table in self.tables.copy().items() if table.screen_bytes]
        return used, free // sharers, screens

    def allocate(self, number: int, count: int, dimension: int, source: int | None, dropped: list[int]) -> None:
        """Its share of a table of `count` rows, which starts with those of the table `source`, if there is one."""
        self._drop(dropped)
        own = int(self._share.before(count))
        self.tables[number] = self.backend.allocate(own, dimension) if source is None else self.tables[source].copy(own)

    def write(self, number: int, part: int, rows: Rows, values: Floats) -> None:
        self.tables[number].write(part, rows, values)

    def read(
        self, number: int, rows: range, path: str, settings: list[Any], key: list[Any], shape: list[int]
    ) -> tuple[Any, Floats]:
        """Read, check and write whole pages of the column `key` of a model file. Returns their digests and extents."""
        table, scoring, (name, part) = self.tables[number], Settings(*settings), key
        survey = PageStats.blank(len(rows), table.shape[1])
        with disk_errors(f"read it on rank {self.place.rank}"), Path(path).open("rb") as file:
            tensors = read_header(file)[1]
            columns = {(column.table, column.part): column for column in columns_of(tensors)}
            shapes = check_shapes(scoring, list(columns.values()))
            if shapes.get(name) != tuple(shape):
                raise InvalidArgument(f"rank {self.place.rank} finds another file under that name")
            for start in range(0, len(rows), PAGE_ROWS):
                page = rows[start : start + PAGE_ROWS]
                first = self._share.table_ids(page.start)
                stored = tensors[TENSORS[name, part]][first : first + len(page)]
                values = check_rows(scoring, shapes, columns[name, part], stored, first)
                survey.record(part, start, values)
                table.write(part, page, values)
        return survey.digests[:, part], survey.extents[:, part]

    def screen(self, number: int, typical: Queries) -> None:
        self.tables[number] = screened(self.tables[number], typical)

    def gather(self, number: int, ids: Ints) -> tuple[Floats, Floats]:
        return self.tables[number].gather(ids)

    def score_pairs(self, number: int, queries: Queries, owners: Ints, ids: Ints) -> Floats:
        return self.tables[number].score_pairs(queries, owners, ids)

    def score_all(self, number: int, queries: Queries, rows: Rows) -> Floats:
        return self.tables[number].score_all(queries, rows)

    def count(self, number: int, queries: Queries, rows: Rows, thresholds: Floats) -> Ints:
        return self.tables[number].count(queries, rows, thresholds)

    def best(self, number: int, queries: Queries, rows: Rows, k: int, floors: Ints, excluded: Lists) -> Ints:
        """The floors, and the keys returned, have the table's ids."""
        found = self.tables[number].best(queries, rows, k, self._share.local_floors(floors), excluded)
        return self._share.table_keys(np.sort(found)[:, -k:])

    def _drop(self, numbers: list[int]) -> None:
        for number in numbers:
            self.tables.pop(number, None)  # its allocation may have failed


_COMMANDS = {name: method for name, method in vars(Shard).items() if not name.startswith("_")}


def execute(shard: Shard, command: list[Any]) -> list[Any]:
    """A command's outcome: a status, then the result or the error. A failure too is a reply, so ranks keep in step."""
    try:
        return [_OK, _COMMANDS[command[0]](shard, *command[1:])]
    except Error as error:
        return [error.status, str(error), error.field, error.index]
    except MemoryError:
        return [_OUT_OF_MEMORY, "", None, None]
    except Exception as error:
        log.exception("a command failed", extra={"rank": shard.place.rank})
        return [Internal.status, f"rank {shard.place.rank} failed with {type(error).__name__}; see its log", None, None]


def results(outcomes: dict[int, list[Any]]) -> dict[int, Any]:
    """Each rank's result if all have one. Of several errors, raises the one at the first row, as one process would."""
    if failures := [outcome for outcome in outcomes.values() if outcome[0] != _OK]:
        status, message, field, index = min(failures, key=lambda failure: tuple(failure[3] or ()))
        if status == _OUT_OF_MEMORY:
            raise MemoryError
        raise for_status(status)(message, field, None if index is None else tuple(index))
    return {rank: outcome[1] for rank, outcome in outcomes.items()}
