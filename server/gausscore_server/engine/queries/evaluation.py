"""A link-prediction evaluation: checking what the caller asks for, planning its rankings, and running them."""

import asyncio
from dataclasses import dataclass

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore_server.engine.queries.ranking import Ranking, rank
from gausscore_server.engine.queries.report import Bootstrap, Report, build_report
from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.kernels.interface import Ints
from gausscore_server.models.known import COLUMNS, Answers, split
from gausscore_server.models.model import Model
from gausscore_server.models.queries import QueryBatch
from gausscore_server.models.vocabulary import resolve_triples
from gausscore_server.ops import lists
from gausscore_server.ops.gaussians import Array

_ROW_BYTES = 64  # a query's ranks and counts, to which each k adds 8
_Scope = tuple[int | None, str]  # of a set of candidates: its relation, or None for all, and its side


@dataclass(frozen=True)
class CandidateSet:
    side: str  # "head", "tail" or "both"
    relation: Array | None
    entities: Array


@dataclass(frozen=True)
class Evaluation:
    """What the caller asks for; arrays hold keys."""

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

    @property
    def sides(self) -> list[str]:
        asked = ["head", "tail"] if self.side == "both" else [self.side]
        return [side for side in asked if side in self.negatives] if self.negatives else asked


@dataclass
class Progress:
    """Queries ranked, and in all."""

    done: int = 0
    total: int = 0


@dataclass(frozen=True)
class _Plan:
    triples: Ints
    known: Ints  # the caller's
    skipped: Ints
    skipped_known: int
    rankings: dict[str, Ranking]


async def evaluate(ticket: Ticket, evaluation: Evaluation, progress: Progress) -> Report:
    ticket.reserve_result(evaluation.triples.size // 3 * len(evaluation.sides) * (_ROW_BYTES + 8 * len(evaluation.ks)))
    ticket.reserve_long_job()
    plan = await asyncio.to_thread(_plan, evaluation)
    progress.total = len(plan.triples) * len(plan.rankings)

    def advance(queries: int, pairs: int) -> None:
        progress.done += queries
        ticket.meters.pairs.inc(pairs)

    standings = {side: await ticket.run(rank(ranking, advance)) for side, ranking in plan.rankings.items()}
    catalogue = evaluation.model.catalogue
    report = Report(catalogue.version, standings, evaluation.ties, evaluation.ks, plan.skipped, plan.skipped_known)
    if evaluation.filtered:
        report.known = {"model": len(catalogue.known), "caller": len(plan.known), "evaluated": len(plan.triples)}
    by_relation, bootstrap = evaluation.by_relation, evaluation.bootstrap
    await build_report(ticket, report, catalogue, plan.triples, plan.known, by_relation, bootstrap)
    return report


def _plan(evaluation: Evaluation) -> _Plan:
    catalogue = evaluation.model.catalogue

    def resolve(keys: Array, field: str) -> tuple[Ints, Ints]:
        return resolve_triples(keys, catalogue.entities, catalogue.relations, field, evaluation.skip_unknown)

    triples, skipped = resolve(evaluation.triples, "triples")
    if not len(triples):
        reason = f"all {len(skipped):,} have a label that the model lacks" if len(skipped) else "it needs one or more"
        raise InvalidArgument(f"there are no triples to evaluate: {reason}", "triples")
    if not evaluation.sides or (evaluation.negatives and evaluation.candidates):
        raise InvalidArgument("negatives must be for the side being ranked, and cannot be combined with candidate sets")
    several = len(evaluation.known) > 1
    parts = [resolve(keys, f"known[{i}]" if several else "known") for i, keys in enumerate(evaluation.known)]
    known = np.concatenate([triples[:0], *(ids for ids, _ in parts)])
    sets = _resolve_sets(evaluation)
    rankings = {}
    for side in evaluation.sides:
        keys, targets = split(triples, side)
        question = QueryBatch(evaluation.model, side, (len(triples),), (triples[:, COLUMNS[side][0]], triples[:, 1]))
        answers = _known_answers(evaluation.model, side, keys, known, triples) if evaluation.filtered else None
        groups = _groups(sets, side, triples[:, 1], keys)
        rankings[side] = Ranking(question, keys, targets, answers, groups, _negatives(evaluation, side, skipped))
    return _Plan(triples, known, skipped, sum(len(rows) for _, rows in parts), rankings)


def _known_answers(model: Model, side: str, asked: Ints, *triples: Ints) -> Answers:
    """The answers to the `asked` keys, from the model's triples and from these."""
    asked, (keys, answers) = lists.distinct(asked), split(np.concatenate(triples), side)
    own, relevant = model.catalogue.known.answers[side].of(asked), lists.contains(asked, keys)
    all_keys = np.concatenate([asked[own.owners()], keys[relevant]])
    return Answers.build(all_keys, np.concatenate([own.ids, answers[relevant]]))


def _resolve_sets(evaluation: Evaluation) -> dict[_Scope, Ints]:
    """The candidates of each scope."""
    catalogue, sets = evaluation.model.catalogue, {}
    for i, given in enumerate(evaluation.candidates):
        field = f"candidates[{i}]" if len(evaluation.candidates) > 1 else "candidates"
        if not given.entities.size or (given.relation is not None and given.relation.size != 1):
            raise InvalidArgument(f"{field} must have one entity or more, and at most one relation", field)
        relation = None
        if given.relation is not None:
            relation = catalogue.relations.resolve(given.relation, f"{field}.relation").item()
        if (relation, given.side) in sets:
            raise InvalidArgument(f"{field} is for the same relation and side as an earlier set", field)
        sets[relation, given.side] = lists.distinct(catalogue.entities.resolve(given.entities, field))
    return sets


def _groups(sets: dict[_Scope, Ints], side: str, relations: Ints, keys: Ints) -> list[tuple[Ints, Ints | None]]:
    """The queries that share each set of candidates, equal queries next to each other."""
    order = np.lexsort((keys, relations))
    starts = np.flatnonzero(np.diff(relations[order], prepend=-1))
    members: dict[_Scope | None, list[Ints]] = {}
    for relation, some in zip(relations[order[starts]].tolist(), np.split(order, starts[1:]), strict=True):
        closest = ((relation, side), (relation, "both"), (None, side), (None, "both"))
        members.setdefault(next((scope for scope in closest if scope in sets), None), []).append(some)
    return [(np.concatenate(some), None if scope is None else sets[scope]) for scope, some in members.items()]


def _negatives(evaluation: Evaluation, side: str, skipped: Ints) -> Ints | None:
    if not evaluation.negatives:
        return None
    keys, field, entities = evaluation.negatives[side], f"{side}_negatives", evaluation.model.catalogue.entities
    if keys.ndim != 2 or len(keys) != len(evaluation.triples) or not keys.size:
        due = f"({len(evaluation.triples)}, K), a row a triple"
        raise InvalidArgument(f"{field} has shape {keys.shape}; it must be {due}", field)
    ids = entities.resolve(keys, field)
    return np.delete(ids, skipped, axis=0) if len(skipped) else ids
