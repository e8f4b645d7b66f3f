"""The options of `gausscore evaluate` that rank a target among fewer than all entities."""

from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Annotated, Any

from gausscore.errors import InvalidArgument
from gausscore_server.cli.options import panel
from gausscore_server.formats.tabular.lists import read_candidates, read_negatives, read_relation_candidates
from gausscore_server.formats.tabular.reader import Keys, Reader

_ARGUMENTS = {"both": "candidates", "head": "head_candidates", "tail": "tail_candidates"}

_option = panel("Candidates")


@dataclass(frozen=True)
class CandidateFiles:
    candidates: Annotated[Path | None, _option("Rank among these entities, or relations, one a line.")] = None
    head_candidates: Annotated[Path | None, _option("The same, for heads only.")] = None
    tail_candidates: Annotated[Path | None, _option("The same, for tails only.")] = None
    relation_candidates: Annotated[
        Path | None, _option("Each relation's own: rows of relation, side (head, tail or both) and entity.")
    ] = None
    head_negatives: Annotated[Path | None, _option("A row of wrong heads for each test triple.")] = None
    tail_negatives: Annotated[Path | None, _option("The same, of wrong tails.")] = None

    def paths(self) -> tuple[Path | None, ...]:
        return astuple(self)

    def read(self, reader: Reader, test: Keys, of_relations: bool) -> dict[str, Any]:
        """The arguments for `Model.evaluate`. Candidates are entities, unless the ranks are `of_relations`."""

        if of_relations:
            if any(self.paths()[1:]):
                raise InvalidArgument("--side relation takes only --candidates, which then lists relations")
            return {"candidates": read_candidates(reader, self.candidates, table=1)} if self.candidates else {}
        arguments: dict[str, Any] = {}
        by_relation = read_relation_candidates(reader, self.relation_candidates) if self.relation_candidates else {}
        for side, name in _ARGUMENTS.items():
            for_all = {None: read_candidates(reader, path)} if (path := getattr(self, name)) else {}
            arguments[name] = {**for_all, **by_relation.get(side, {})} or None
        for name in ("head_negatives", "tail_negatives"):
            if path := getattr(self, name):
                arguments[name] = read_negatives(reader, path, test)
        return arguments
