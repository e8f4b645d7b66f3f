"""A link-prediction evaluation, from the caller's request to its report, with the memory of each stage reserved."""

from dataclasses import dataclass

from gausscore_server.engine.queries.planning import Evaluation, Plan
from gausscore_server.engine.queries.ranking import rank
from gausscore_server.engine.queries.report import Report, complete_report
from gausscore_server.engine.scheduling.admission import Ticket

_RESULT_BYTES = 32  # for each query: its rank under three tie policies, and its number of candidates


@dataclass
class Progress:
    """How many queries have been ranked, and how many there are in all."""

    done: int = 0
    total: int = 0


async def evaluate(ticket: Ticket, evaluation: Evaluation, progress: Progress) -> Report:
    ticket.reserve_result(_RESULT_BYTES * evaluation.queries)
    ticket.reserve_long_job()
    ticket.reserve_working(evaluation.planning_bytes)
    plan = await ticket.offload_steps(Plan.of(evaluation))
    ticket.reserve_working(plan.filtering_bytes)
    rankings = await ticket.offload_steps(plan.rankings())

    catalogue = evaluation.model.catalogue
    report = Report(catalogue.version, evaluation.ties, evaluation.ks, plan.skipped, plan.skipped_known)
    if evaluation.filtered:
        report.known = {
            "model": len(catalogue.known),
            "caller": sum(map(len, plan.known)),
            "evaluated": len(plan.triples),
        }
    finishing = complete_report(ticket, report, plan)
    progress.total = len(plan.triples) * len(rankings)

    def advance(queries: int, pairs: int) -> None:
        progress.done += queries
        ticket.meters.pairs.inc(pairs)

    for side, ranking in rankings.items():
        report.counts[side] = await rank(ticket, ranking, advance)
    await ticket.offload_steps(finishing)
    return report
