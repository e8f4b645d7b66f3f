"""Checking what an evaluation asks for, and turning its keys into one ranking for each side."""

from dataclasses import dataclass, replace

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore_server.engine.queries.bootstrap import Bootstrap
from gausscore_server.engine.queries.ranking import Ranking
from gausscore_server.kernels.interface import Ints, Lists
from gausscore_server.models.answers import COLUMNS, Answers, split
from gausscore_server.models.model import Model
from gausscore_server.models.queries import QueryBatch
from gausscore_server.models.vocabulary import resolve_triples
from gausscore_server.ops import lists
from gausscore_server.ops.gaussians import Array
from gausscore_server.ops.steps import Steps, parts

# The bytes of temporary arrays for each query, each known triple, each candidate, and each answer that is filtered out.
_QUERY_BYTES, _KNOWN_BYTES, _CANDIDATE_BYTES, _ANSWER_BYTES = 128, 48, 24, 56
_TRIPLES_AT_ONCE = 1 << 17
_SLOTS_A_QUERY = 16  # at least, in a table of the queries' hashes
_Scope = tuple[int | None, str]  # what a set of candidates is for: its relation, or None for all, and its side


@dataclass(frozen=True)
class CandidateSet:
    side: str  # "head", "tail" or "both"
    relation: Array | None
    entities: Array  # or relations, if those are ranked


@dataclass(frozen=True)
class Evaluation:
    """What the caller asks for. Its arrays hold keys."""

    model: Model
    triples: Array
    known: list[Array]
    filtered: bool
    side: str
    ties: str
    ks: list[int]
    candidates: list[CandidateSet]
    negatives: dict[str, Array]
    skip_unknown: bool
    by_relation: bool
    bootstrap: Bootstrap | None

    def __post_init__(self) -> None:
        if any(each.side == "relation" for each in self.candidates):
            raise InvalidArgument("candidates.side is relation; it must be head, tail or both", "candidates.side")
        is_narrowed = any(each.side != "both" or each.relation is not None for each in self.candidates)
        if self.side == "relation" and (self.negatives or is_narrowed):
            raise InvalidArgument(
                "relations are ranked among all relations, or among one list of candidates; negatives, and the"
                " candidates of one side or one relation, are for ranking entities",
                "side",
            )

    @property
    def sides(self) -> list[str]:
        asked = ["head", "tail"] if self.side == "both" else [self.side]
        return [side for side in asked if side in self.negatives] if self.negatives else asked

    @property
    def queries(self) -> int:
        return self.triples.size // 3 * len(self.sides)

    @property
    def planning_bytes(self) -> int:
        known, candidates = sum(each.size for each in self.known), sum(each.entities.size for each in self.candidates)
        copied = sum(each.size for each in self.negatives.values()) if self.skip_unknown else 0
        return _QUERY_BYTES * self.queries + _KNOWN_BYTES * known // 3 + _CANDIDATE_BYTES * candidates + 8 * copied


@dataclass(frozen=True)
class Plan:
    """An evaluation whose keys have become checked ids."""

    evaluation: Evaluation
    triples: Ints
    known: list[Ints]
    """The caller's known triples."""
    skipped: Ints
    skipped_known: int
    relations: Ints
    """The distinct relations of the triples."""
    filtering_bytes: int
    """The memory that `rankings` takes to index the known answers, which depends on how many these queries have."""

    @staticmethod
    def of(evaluation: Evaluation) -> Steps["Plan"]:
        catalogue = evaluation.model.catalogue

        def resolve(keys: Array, field: str) -> tuple[Ints, Ints]:
            return resolve_triples(keys, catalogue.entities, catalogue.relations, field, evaluation.skip_unknown)

        triples, skipped = resolve(evaluation.triples, "triples")
        if not len(triples):
            reason = f"all {len(skipped):,} have a label that the model lacks"
            reason = reason if len(skipped) else "it needs one or more"
            raise InvalidArgument(f"there are no triples to evaluate: {reason}", "triples")
        if not evaluation.sides or (evaluation.negatives and evaluation.candidates):
            raise InvalidArgument(
                "negatives must be for the side being ranked, and cannot be combined with candidate sets"
            )
        known, skipped_known, answers = [], 0, 0
        for i, keys in enumerate(evaluation.known):
            yield
            ids, rows = resolve(keys, f"known[{i}]" if len(evaluation.known) > 1 else "known")
            known.append(ids)
            skipped_known += len(rows)
        for side in evaluation.sides if evaluation.filtered else ():
            yield
            asked = lists.distinct(split(triples, side)[0])
            answers += int(catalogue.known.answers[side].lengths(asked).sum()) + len(triples) + sum(map(len, known))
        relations = lists.distinct(triples[:, 1])
        return Plan(evaluation, triples, known, skipped, skipped_known, relations, _ANSWER_BYTES * answers)

    def rankings(self) -> Steps[dict[str, Ranking]]:
        evaluation, triples, rankings = self.evaluation, self.triples, {}
        sets = yield from self._candidate_sets()
        for side in evaluation.sides:
            codes, targets = split(triples, side)
            given = tuple(triples[:, column] for column in COLUMNS[side][:2])
            queries = QueryBatch(evaluation.model, side, (len(triples),), given)
            answers = (yield from self._known_answers(side, codes)) if evaluation.filtered else None
            groups = _groups(sets, side, triples[:, 1], codes)
            rankings[side] = _in_rows(Ranking(queries, codes, targets, answers, groups, self._negatives(side)))
        return rankings

    def _known_answers(self, side: str, asked: Ints) -> Steps[Answers]:
        """The answers to the queries with these codes, among the model's triples, the caller's and those evaluated.

        Triples are picked by a hash of their query, which is far quicker than a search. A few others slip in.
        """
        asked = lists.distinct(asked)
        own = self.evaluation.model.catalogue.known.answers[side].of(asked)
        found, bits = [(asked[own.owners()], own.ids)], (_SLOTS_A_QUERY * len(asked)).bit_length()
        is_asked = np.zeros(1 << bits, bool)
        is_asked[_hash(asked, bits)] = True
        for triples in (*self.known, self.triples):
            for part in parts(len(triples), _TRIPLES_AT_ONCE):
                yield
                codes, answers = split(triples[part], side)
                relevant = np.flatnonzero(is_asked.take(_hash(codes, bits)))
                found.append((codes[relevant], answers[relevant]))
        codes, answers = map(np.concatenate, zip(*found, strict=True))
        del found, own, is_asked
        return Answers.build(codes, answers)

    def _candidate_sets(self) -> Steps[dict[_Scope, Ints]]:
        catalogue, sets = self.evaluation.model.catalogue, {}
        answers = catalogue.relations if self.evaluation.side == "relation" else catalogue.entities
        for i, given in enumerate(self.evaluation.candidates):
            yield
            field = f"candidates[{i}]" if len(self.evaluation.candidates) > 1 else "candidates"
            if not given.entities.size or (given.relation is not None and given.relation.size != 1):
                raise InvalidArgument(f"{field} must have one key or more, and at most one relation", field)
            relation = None
            if given.relation is not None:
                relation = catalogue.relations.resolve(given.relation, f"{field}.relation").item()
            if (relation, given.side) in sets:
                raise InvalidArgument(f"{field} is for the same relation and side as an earlier set", field)
            sets[relation, given.side] = lists.distinct(answers.resolve(given.entities, field))
        return sets

    def _negatives(self, side: str) -> Ints | None:
        """The negatives of the triples that are evaluated. Those of a skipped triple need not be known to the model."""
        evaluation, entities = self.evaluation, self.evaluation.model.catalogue.entities
        if not evaluation.negatives:
            return None
        keys, field = evaluation.negatives[side], f"{side}_negatives"
        if keys.ndim != 2 or len(keys) != len(evaluation.triples) or not keys.size:
            due = f"({len(evaluation.triples)}, K), with a row for each triple"
            raise InvalidArgument(f"{field} has shape {keys.shape}; it must be {due}", field)
        if not len(self.skipped):
            return entities.resolve(keys, field)
        ids = entities.find(keys, field)
        unknown = entities.lacks(ids)
        unknown[self.skipped] = False
        if unknown.any():
            index = divmod(int(unknown.argmax()), keys.shape[1])
            raise entities.unknown(keys[index], field, index)
        return np.delete(ids, self.skipped, axis=0)


def _hash(codes: Ints, bits: int) -> Ints:
    """Fibonacci hashing: the high bits of the product with 2⁶⁴ over the golden ratio."""
    return (codes.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits)).view(np.int64)


def _in_rows(ranking: Ranking) -> Ranking:
    """A ranking with its answers as rows of the table. Those differ from ids for relations that have inverses."""
    if (stride := ranking.batch.stride) == 1:
        return ranking
    if (known := ranking.known) is not None:
        known = Answers(known.codes, Lists(known.lists.offsets, known.lists.ids * stride))
    groups = [(members, None if ids is None else ids * stride) for members, ids in ranking.groups]
    return replace(ranking, targets=ranking.targets * stride, known=known, groups=groups)


def _groups(sets: dict[_Scope, Ints], side: str, relations: Ints, codes: Ints) -> list[tuple[Ints, Ints | None]]:
    """The queries that share each set of candidates, with equal queries next to each other."""
    order = np.lexsort((codes, relations))
    if not sets:
        return [(order, None)]
    starts = np.flatnonzero(np.diff(relations[order], prepend=-1))
    members: dict[_Scope | None, list[Ints]] = {}
    for relation, some in zip(relations[order[starts]].tolist(), np.split(order, starts[1:]), strict=True):
        closest = ((relation, side), (relation, "both"), (None, side), (None, "both"))
        members.setdefault(next((scope for scope in closest if scope in sets), None), []).append(some)
    return [(np.concatenate(some), None if scope is None else sets[scope]) for scope, some in members.items()]
