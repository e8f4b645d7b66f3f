"""The options of `gausscore evaluate` that rank a target among fewer than all entities."""

from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from gausscore.errors import InvalidArgument, quote
from gausscore_server.cli.key_files import KeyFile, KeyReader
from gausscore_server.cli.options import panel

_ARGUMENTS = {"both": "candidates", "head": "head_candidates", "tail": "tail_candidates"}
_Arguments = tuple[dict[str, Any], dict[str, KeyFile]]

_option = panel("Candidates")


@dataclass(frozen=True)
class CandidateFiles:
    candidates: Annotated[Path | None, _option("Rank among these entities, one a line.")] = None
    head_candidates: Annotated[Path | None, _option("The same, for heads only.")] = None
    tail_candidates: Annotated[Path | None, _option("The same, for tails only.")] = None
    relation_candidates: Annotated[
        Path | None, _option("Each relation's own: rows of relation, side (head, tail or both) and entity.")
    ] = None
    head_negatives: Annotated[Path | None, _option("A row of wrong heads for each test triple; text or .npy.")] = None
    tail_negatives: Annotated[Path | None, _option("The same, of wrong tails.")] = None

    def paths(self) -> tuple[Path | None, ...]:
        return astuple(self)

    def read(self, reader: KeyReader, test: KeyFile) -> _Arguments:
        """Arguments for `Model.evaluate`, and the file behind each field that its errors may name."""
        arguments, files = self._read_sets(reader)
        for name in ("head_negatives", "tail_negatives"):
            if path := getattr(self, name):
                files[name] = _read_negatives(reader, path, test)
                arguments[name] = files[name].keys
        return arguments, files

    def _read_sets(self, reader: KeyReader) -> _Arguments:
        sets: list[tuple[str, KeyFile | None, KeyFile]] = []  # an argument, the relation if any, and the entities
        by_relation = _read_by_relation(reader, self.relation_candidates) if self.relation_candidates else {}
        for side, name in _ARGUMENTS.items():
            if path := getattr(self, name):
                sets.append((name, None, reader.entities(path)))
            sets += [(name, rows.take(0, 0), rows.take(slice(None), 1)) for rows in by_relation.get(side, ())]
        arguments: dict[str, Any] = {}
        files: dict[str, KeyFile] = {}
        for i, (name, relation, entities) in enumerate(sets):
            field = f"candidates[{i}]" if len(sets) > 1 else "candidates"
            arguments.setdefault(name, {})[relation.keys.item() if relation else None] = entities.keys
            files |= {field: entities, **({f"{field}.relation": relation} if relation else {})}
        return arguments, files


def _read_by_relation(reader: KeyReader, path: Path) -> dict[str, list[KeyFile]]:
    """For each side, the (relation, entity) rows of each relation."""
    file = reader.rows(path, 3, "a row is a relation, a side and an entity")
    if [cell.strip().lower() for cell in file.keys[0]] == ["relation", "side", "entity"]:
        file = file.take(slice(1, None))
    pairs = reader.typed(file.take(slice(None), [0, 2]))
    groups: dict[str, dict[Any, list[int]]] = {side: {} for side in _ARGUMENTS}
    for row, (relation, side) in enumerate(zip(pairs.keys[:, 0].tolist(), file.keys[:, 1], strict=True)):
        if side not in groups:
            raise InvalidArgument(f"{path}, line {file.lines[row]}: the side is {quote(side)}, not head, tail or both")
        groups[side].setdefault(relation, []).append(row)
    return {side: [pairs.take(rows) for rows in each.values()] for side, each in groups.items()}


def _read_negatives(reader: KeyReader, path: Path, test: KeyFile) -> KeyFile:
    if path.suffix.lower() == ".npy":
        try:
            ids = np.lib.format.open_memmap(path, "r")
        except (ValueError, EOFError) as error:
            raise InvalidArgument(f"{path} is not a whole .npy file of numbers ({error})") from None
        if ids.dtype.kind not in "iu" or ids.ndim != 2:
            raise InvalidArgument(f"{path} holds {ids.dtype} of shape {ids.shape}; it must hold (n, K) integer ids")
        file = KeyFile(path, ids, np.arange(1, len(ids) + 1))
    else:
        file = reader.typed(reader.rows(path, None, "every triple needs the same number of negatives"))
    if len(file.keys) != len(test.keys):
        raise InvalidArgument(
            f"{path} has {len(file.keys):,} rows; it needs one for each of the {len(test.keys):,} in {test.path}"
        )
    return file
