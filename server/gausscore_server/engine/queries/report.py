"""From an evaluation's ranks to its report: metrics by side, by relation and by type of relation."""

from dataclasses import dataclass, field

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.metrics import Metrics
from gausscore.results import Intervals
from gausscore_server.engine.queries.planning import Plan
from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.kernels.interface import Ints
from gausscore_server.models.known import INDEXING_BYTES
from gausscore_server.ops.ranks import RankCounts, RowValues
from gausscore_server.ops.steps import Steps

_MOST_GROUP_METRICS = 400_000  # the report's groups travel in one message
_METRIC_BYTES = 400  # one metric of one group, for all sides, as Python objects and in the message


@dataclass(frozen=True)
class Group:
    name: str
    relation_type: str
    metrics: dict[str, Metrics]


@dataclass
class Report:
    """`counts`, `metrics` and `intervals` have an entry for each side, and the last two also have "both"."""

    version: str
    ties: str
    ks: list[int]
    skipped: Ints
    skipped_known: int
    known: dict[str, int] = field(default_factory=dict)
    counts: dict[str, RankCounts] = field(default_factory=dict)
    metrics: dict[str, Metrics] = field(default_factory=dict)
    intervals: dict[str, Intervals] = field(default_factory=dict)
    by_relation: list[Group] = field(default_factory=list)
    by_relation_type: list[Group] = field(default_factory=list)


def complete_report(ticket: Ticket, report: Report, plan: Plan) -> Steps[None]:
    """The work that fills in a report once it has its counts. Its memory is reserved now, before any ranking."""
    evaluation, triples, ks = plan.evaluation, len(plan.triples), len(report.ks)
    sides = len(evaluation.sides)
    size = 8 * (4 + ks) * triples * (sides + evaluation.by_relation)
    if evaluation.by_relation:
        relations = len(plan.relations)
        if relations * (10 + ks) > _MOST_GROUP_METRICS:
            most = _MOST_GROUP_METRICS // (10 + ks)
            problem = f"the triples have {relations:,} relations; with {ks} ks, by_relation takes up to {most:,}"
            raise InvalidArgument(f"{problem}; split the triples by relation", "by_relation")
        size += _METRIC_BYTES * relations * (10 + ks) + INDEXING_BYTES * (triples + sum(map(len, plan.known)))
    if evaluation.bootstrap:
        size += evaluation.bootstrap.nbytes(triples, sides, ks)
    ticket.reserve_working(size)
    return _complete(report, plan)


def _complete(report: Report, plan: Plan) -> Steps[None]:
    values = {side: RowValues.of(counts, report.ties, report.ks) for side, counts in report.counts.items()}
    report.metrics = _metrics(values, slice(None))
    if plan.evaluation.by_relation:
        catalogue, relations = plan.evaluation.model.catalogue, plan.triples[:, 1]
        types = yield from catalogue.known.relation_types(np.concatenate([*plan.known, plan.triples]), plan.relations)
        order = relations.argsort(kind="stable")
        members = np.split(order, np.flatnonzero(np.diff(relations[order])) + 1)
        for name, kind, rows in zip(catalogue.relations.names(plan.relations), types, members, strict=True):
            yield
            report.by_relation.append(Group(name, kind, _metrics(values, rows)))
        report.by_relation_type = _by_type(report.by_relation)
    if plan.evaluation.bootstrap:
        report.intervals = yield from plan.evaluation.bootstrap.intervals(values)


def _by_type(relations: list[Group]) -> list[Group]:
    groups = []
    for name in sorted({group.relation_type for group in relations}):
        alike = [group.metrics for group in relations if group.relation_type == name]
        groups.append(Group(name, name, {side: _total([each[side] for each in alike]) for side in alike[0]}))
    return groups


def _total(metrics: list[Metrics]) -> Metrics:
    return sum(metrics[1:], metrics[0])


def _metrics(values: dict[str, RowValues], rows: Ints | slice) -> dict[str, Metrics]:
    sides = {side: each.take(rows).summarise() for side, each in values.items()}
    return {**sides, "both": _total(list(sides.values()))}
