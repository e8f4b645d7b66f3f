"""From an evaluation's standings to its report: metrics by side, by relation and by type, and their intervals."""

import asyncio
from dataclasses import dataclass, field

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.metrics import Metrics
from gausscore.results import Intervals
from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.kernels.interface import Ints
from gausscore_server.models.known import Answers, split
from gausscore_server.models.model import Catalogue
from gausscore_server.ops import lists
from gausscore_server.ops.ranks import Doubles, RankCounts, row_values, summarise
from gausscore_server.ops.steps import Steps, parts

MAX_SAMPLES = 100_000
_MANY = 1.5  # answers a query, from which a side counts as N (Bordes et al., 2013)
_DRAWS_A_SLICE = 1 << 17


@dataclass(frozen=True)
class Bootstrap:
    samples: int
    confidence: float
    seed: int

    def __post_init__(self) -> None:
        if not (1 <= self.samples <= MAX_SAMPLES and 0 < self.confidence < 1):
            raise InvalidArgument(
                f"the bootstrap has {self.samples} samples and confidence {self.confidence};"
                f" it needs 1 to {MAX_SAMPLES:,} samples, and a confidence between 0 and 1",
                "bootstrap",
            )


@dataclass(frozen=True)
class Group:
    name: str
    relation_type: str
    metrics: dict[str, Metrics]


@dataclass
class Report:
    """Its dicts are keyed by side; all but `standings` also have "both"."""

    version: str
    standings: dict[str, RankCounts]
    ties: str
    ks: list[int]
    skipped: Ints
    skipped_known: int
    known: dict[str, int] = field(default_factory=dict)
    metrics: dict[str, Metrics] = field(default_factory=dict)
    intervals: dict[str, Intervals] = field(default_factory=dict)
    by_relation: list[Group] = field(default_factory=list)
    by_relation_type: list[Group] = field(default_factory=list)


async def build_report(
    ticket: Ticket,
    report: Report,
    catalogue: Catalogue,
    triples: Ints,
    known: Ints,
    by_relation: bool,
    bootstrap: Bootstrap | None,
) -> None:
    """Fill in a report that has its standings."""

    def summarise_all() -> dict[str, Doubles]:
        values = {side: row_values(standings, report.ties, report.ks) for side, standings in report.standings.items()}
        report.metrics = _metrics(report, values, np.arange(len(triples)))
        if by_relation:
            everything = np.concatenate([catalogue.known.triples(), known, triples])
            types, present = _relation_types(everything, catalogue.relations.count), lists.distinct(triples[:, 1])
            named = zip(catalogue.relations.names(present), present.tolist(), _members(triples[:, 1]), strict=True)
            report.by_relation = [Group(name, types[r], _metrics(report, values, rows)) for name, r, rows in named]
            report.by_relation_type = _by_type(report.by_relation)
        return values

    values = await asyncio.to_thread(summarise_all)
    if bootstrap:
        report.intervals = await ticket.run(_intervals(values, report.ks, bootstrap))


def _by_type(relations: list[Group]) -> list[Group]:
    groups = []
    for name in sorted({group.relation_type for group in relations}):
        alike = [group.metrics for group in relations if group.relation_type == name]
        groups.append(Group(name, name, {side: _total([each[side] for each in alike]) for side in alike[0]}))
    return groups


def _total(metrics: list[Metrics]) -> Metrics:
    return sum(metrics[1:], metrics[0])


def _metrics(report: Report, values: dict[str, Doubles], rows: Ints) -> dict[str, Metrics]:
    sides = {
        side: summarise(each.take(rows), values[side][:, rows], report.ties, report.ks)
        for side, each in report.standings.items()
    }
    return {**sides, "both": _total(list(sides.values()))}


def _members(relations: Ints) -> list[Ints]:
    """The positions of each distinct relation, in order."""
    order = relations.argsort(kind="stable")
    return np.split(order, np.flatnonzero(np.diff(relations[order])) + 1)


def _relation_types(triples: Ints, count: int) -> list[str]:
    """Each relation's "1-1", "1-N", "N-1" or "N-N", by its heads a tail and its tails a head."""
    ends = []
    for side in ("head", "tail"):
        index = Answers.build(*split(triples, side))
        relations = index.keys & 0xFFFFFFFF
        answers = np.bincount(relations, index.lists.lengths()[:-1], count)
        ends.append(np.where(answers >= _MANY * np.bincount(relations, minlength=count), "N", "1").tolist())
    return [f"{head}-{tail}" for head, tail in zip(*ends, strict=True)]


def _intervals(values: dict[str, Doubles], ks: list[int], bootstrap: Bootstrap) -> Steps[dict[str, Intervals]]:
    """Percentile intervals. Triples are resampled whole, since a triple's two ranks are not independent."""
    stacked, random = np.stack(list(values.values())), np.random.default_rng(bootstrap.seed)
    count = stacked.shape[2]
    means = np.empty((*stacked.shape[:2], bootstrap.samples))
    for part in parts(bootstrap.samples, _DRAWS_A_SLICE // count):
        yield
        size = part.stop - part.start
        drawn = random.integers(count, size=(size, count)) + count * np.arange(size)[:, None]
        weights = np.bincount(drawn.ravel(), minlength=size * count).reshape(size, count) / count
        means[..., part] = np.einsum("smn,bn->smb", stacked, weights)
    tail, intervals = (1 - bootstrap.confidence) / 2, {}
    for side, samples in {**dict(zip(values, means, strict=True)), "both": means.mean(0)}.items():
        lows, highs = np.quantile(samples, [tail, 1 - tail], axis=1).tolist()
        rank, reciprocal, *hits = zip(lows, highs, strict=True)
        intervals[side] = Intervals(reciprocal, rank, dict(zip(ks, hits, strict=True)))
    return intervals
