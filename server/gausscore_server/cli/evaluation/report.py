"""An evaluation's report as tables for people."""

from gausscore import Metrics, Report
from gausscore.results import Group
from gausscore_server.cli.output import counted, print_table, say

_SIDES = ("head", "tail", "relation", "both")


def print_report(report: Report, confidence: float = 0.95) -> None:
    ranked = {name: side for name in _SIDES if (side := getattr(report, name))}
    if len(ranked) == 2:
        del ranked["both"]  # it would repeat the one side
    columns = [">MRR", *(f">Hits@{k}" for k in report.both.hits), ">Mean rank"]
    rows = []
    for name, side in ranked.items():
        index = side.adjusted_mean_rank_index
        rows.append([name, *_figures(side), "" if index is None else f"{index:.4f}"])
        if intervals := side.intervals:
            for end, word in enumerate(("from", "to")):
                shares = (f"{each[end]:.4f}" for each in (intervals.mrr, *intervals.hits.values()))
                rows.append([f"  {confidence * 100:g}% {word}", *shares, f"{intervals.mean_rank[end]:,.1f}", ""])
    print_table(["Side", *columns, ">AMRI"], rows)
    for title, groups in (("Relation", report.by_relation), ("Relation type", report.by_relation_type)):
        if groups:
            say()
            typed = title == "Relation"
            print_table(
                [title, *["Type"] * typed, ">Triples", *columns, *(f">{side.title()} MRR" for side in _halves(report))],
                ([name, *[group.relation_type] * typed, *_group_figures(group)] for name, group in groups.items()),
            )
    say()
    say(f"{counted(len(report.triples), 'test triple')}, {report.both.ties} ranks, model version {report.version}")
    known = report.known
    say(
        f"Filtered by {known['model']:,} triples of the model, {known['caller']:,} given as known, and the test triples"
        if known["evaluated"]
        else "Raw: other true answers stay among the candidates"
    )
    if len(report.skipped) or report.skipped_known:
        say(f"Skipped for an unknown label: {len(report.skipped):,} test and {report.skipped_known:,} known triples")


def _figures(metrics: Metrics) -> list[str]:
    return [*(f"{share:.4f}" for share in (metrics.mrr, *metrics.hits.values())), f"{metrics.mean_rank:,.1f}"]


def _halves(result: Report | Group) -> dict[str, Metrics]:
    """The two sides, if both were ranked."""
    return {"head": result.head, "tail": result.tail} if result.head and result.tail else {}


def _group_figures(group: Group) -> list[str]:
    triples = (group.head or group.both).rows
    return [f"{triples:,}", *_figures(group.both), *(f"{side.mrr:.4f}" for side in _halves(group).values())]
