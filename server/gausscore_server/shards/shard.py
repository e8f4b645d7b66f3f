"""What every process does, rank 0 included: it holds its part of each table, and carries out commands on them."""

import logging
from pathlib import Path
from typing import Any, cast

import numpy as np

from gausscore.errors import Error, Internal, InvalidArgument, for_status
from gausscore_server.index.table import Indexable, indexable
from gausscore_server.kernels.interface import Backend, Floats, Ints, Queries, Rows, Table
from gausscore_server.kernels.masks import Mask
from gausscore_server.kernels.scan import SLICE_SECONDS, Nearby, Pace, Scan
from gausscore_server.models.building import check_rows, check_shapes
from gausscore_server.models.file import TENSORS, columns_of, disk_errors
from gausscore_server.models.model import Settings
from gausscore_server.models.pages import PAGE_ROWS, PageStats
from gausscore_server.models.tensor_file import read_header
from gausscore_server.ops.steps import Steps, advance
from gausscore_server.shards.partition import Partition
from gausscore_server.shards.rank_info import RankInfo

log = logging.getLogger(__name__)

SCANS, LOADS, HEARTBEAT = "scans", "loads", "heartbeat"
"""The channels. A rank serves each on a thread of its own, so that none waits for another."""
_OK, _OUT_OF_MEMORY = "OK", "OUT_OF_MEMORY"
_BUILD_SECONDS = 0.05  # of an index, in one command: other loads wait meanwhile


class Shard:
    """A command is a method's name, the numbers to forget first, and the method's arguments.

    Tables and scans go by number, and `Rows` are this rank's own ids. A `scan` argument is what `_open` takes,
    and a `mask` what `_mask` takes.
    """

    def __init__(self, backend: Backend, info: RankInfo) -> None:
        self.backend, self.info, self.tables = backend, info, dict[int, Table]()
        self._partition = Partition(info.rank, info.size)
        self._scans, self._builds, self._pace = dict[int, Scan](), dict[int, tuple[str, Steps[None]]](), Pace()
        self._masks, self._searches = dict[int, Mask](), dict[int, Steps[Nearby]]()

    def heartbeat(self) -> tuple[int, int]:
        """The bytes in use, and this rank's part of those that are free."""
        self.backend.check()
        used, free = self.backend.memory()
        return used, free // (self.info.local_size if self.backend.is_host else 1)

    def allocate(self, number: int, count: int, dimension: int, source: int | None) -> list[tuple[str, int]]:
        """Make its part of a table, which starts with the rows of `source` if given. Returns its `index_needs`."""
        own = int(self._partition.before(count))
        table = self.backend.allocate(own, dimension) if source is None else self.tables[source].copy(own)
        self.tables[number] = table = indexable(table)
        return [*table.index_needs.items()]

    def write(self, number: int, part: int, rows: Rows, values: Floats) -> None:
        self.tables[number].write(part, rows, values)

    def read(
        self, number: int, rows: range, path: str, settings: list[Any], column: list[Any], shape: list[int]
    ) -> tuple[Any, Floats]:
        """Read, check and write whole pages of a `column` of a model file. Returns their digests and extents."""
        table, scoring, (name, part) = self.tables[number], Settings(*settings), column
        stats = PageStats.blank(len(rows), table.shape[1])
        with disk_errors(f"read it on rank {self.info.rank}"), Path(path).open("rb") as file:
            tensors = read_header(file)[1]
            columns = {(each.table, each.part): each for each in columns_of(tensors)}
            shapes = check_shapes(scoring, list(columns.values()))
            if shapes.get(name) != tuple(shape):
                raise InvalidArgument(f"rank {self.info.rank} finds another file under that name")
            for start in range(0, len(rows), PAGE_ROWS):
                page = rows[start : start + PAGE_ROWS]
                first = self._partition.table_ids(page.start)
                stored = tensors[TENSORS[name, part]][first : first + len(page)]
                values = check_rows(scoring, shapes, columns[name, part], stored, first)
                stats.record(part, start, values)
                table.write(part, page, values)
        return stats.digests[:, part], stats.extents[:, part]

    def build_index(self, number: int, kind: str, typical: Queries) -> int | None:
        """Go on building an index for a while. Returns its size once it is finished, or 0 if there is to be none."""
        table = cast(Indexable, self.tables[number])
        if kind in table.index_needs:
            kept = self._builds.pop(number, None)
            steps = kept[1] if kept and kept[0] == kind else table.build_index(kind, typical)
            if not advance(steps, _BUILD_SECONDS):
                self._builds[number] = kind, steps
                return None
        return table.index_bytes.get(kind, 0)

    def gather(self, number: int, ids: Ints) -> tuple[Floats, Floats]:
        return self.tables[number].gather(ids)

    def scan(self, number: int, scan: list[Any], method: str, *arguments: Any) -> Any:
        """Call a method of a scan that takes no mask and returns no ids: `score_pairs`, `score_all` or `count_each`."""
        return getattr(self._open(number, *scan), method)(*arguments)

    def count(self, number: int, scan: list[Any], mask: list[Any], rows: Rows, thresholds: Floats) -> Ints:
        allowed = self._mask(number, *mask)
        return self._open(number, *scan).count(rows, thresholds, allowed)

    def best(self, number: int, scan: list[Any], mask: list[Any], rows: Rows, k: int, floors: Ints) -> Ints:
        """The floors, and the packed keys returned, have the whole table's ids."""
        allowed = self._mask(number, *mask)
        found = self._open(number, *scan).best(rows, k, self._partition.local_floors(floors), allowed)
        return self._partition.table_keys(np.sort(found)[:, -k:])

    def nearby(self, number: int, scan: list[Any], mask: list[Any], k: int, depth: float) -> Nearby | None:
        """Go on with a scan's `nearby` for a slice. Returns its result, with the whole table's ids, once it has one."""
        allowed = self._mask(number, *mask)
        opened = self._open(number, *scan)
        steps = self._searches.pop(scan[0], None) or opened.nearby(k, depth, allowed)
        if result := advance(steps, SLICE_SECONDS):
            return result[0]._replace(found=self._partition.table_keys(result[0].found))
        self._searches[scan[0]] = steps
        return None

    def forget(self, numbers: list[int]) -> None:
        for number in numbers:
            for kept in (self.tables, self._scans, self._searches, self._builds, self._masks):
                kept.pop(number, None)

    def _mask(self, table: int, number: int | None = None, words: Any = None) -> Mask | None:
        """A mask's first command brings its words, and later ones only its number."""
        if number is not None and words is not None:
            self._masks[number] = Mask.of_words(words, self.tables[table].shape[0])
        return None if number is None else self._masks[number]

    def _open(self, table: int, number: int | None, is_shared: bool, *opening: Any) -> Scan:
        """A scan's first command brings its queries and excluded lists. It is kept unless its number is None."""
        self._pace.is_shared = is_shared
        if number is not None and not opening:
            return self._scans[number]
        scan = self.tables[table].open(opening[0], self._pace, *opening[1:])
        return scan if number is None else self._scans.setdefault(number, scan)


_COMMANDS = {name: method for name, method in vars(Shard).items() if not name.startswith("_")}


def execute(shard: Shard, command: list[Any]) -> list[Any]:
    """A command's outcome: a status, then the result or the error. A failure too is a reply, so ranks keep in step."""
    try:
        shard.forget(command[1])
        return [_OK, _COMMANDS[command[0]](shard, *command[2:])]
    except Error as error:
        return [error.status, str(error), error.field, error.index]
    except MemoryError:
        return [_OUT_OF_MEMORY, "", None, None]
    except Exception as error:
        log.exception("a command failed", extra={"rank": shard.info.rank})
        return [Internal.status, f"rank {shard.info.rank} failed with {type(error).__name__}; see its log", None, None]


def results(outcomes: dict[int, list[Any]]) -> dict[int, Any]:
    """Each rank's result if all have one. Of several errors, raises the one at the first row, as one process would."""
    if failures := [outcome for outcome in outcomes.values() if outcome[0] != _OK]:
        status, message, field, index = min(failures, key=lambda failure: tuple(failure[3] or ()))
        if status == _OUT_OF_MEMORY:
            raise MemoryError
        raise for_status(status)(message, field, None if index is None else tuple(index))
    return {rank: outcome[1] for rank, outcome in outcomes.items()}
