"""Evaluate: the request in, progress while it runs, and the report out."""

from gausscore.v1 import evaluation_pb2 as pb
from gausscore.v1 import scoring_pb2
from gausscore.v1.codec import Buffer
from gausscore.v1.messages import enum_name, write_metrics
from gausscore_server.engine.queries.bootstrap import Bootstrap
from gausscore_server.engine.queries.evaluation import Progress, evaluate
from gausscore_server.engine.queries.planning import CandidateSet, Evaluation
from gausscore_server.engine.queries.report import Group, Report
from gausscore_server.models.model import Model
from gausscore_server.ops.ranks import check_ks, ranks
from gausscore_server.rpc.exchange import Exchange
from gausscore_server.rpc.handlers.fields import read_selection
from gausscore_server.rpc.handlers.labels import read_keys
from gausscore_server.rpc.handlers.progress import with_progress

_GROUP_BYTES = 1 << 14  # writing a group's metrics takes as long as copying this many bytes


async def run_evaluation(exchange: Exchange, request: pb.EvaluateRequest) -> pb.EvaluateResponse:
    model, progress = exchange.model(request.model), Progress()
    evaluation = await exchange.decode(request, lambda: _read(model, request, exchange.buffer))

    def describe_progress() -> pb.EvaluateResponse | None:
        return pb.EvaluateResponse(progress=pb.Progress(**vars(progress))) if progress.total else None

    report = await with_progress(exchange, evaluate(exchange.ticket, evaluation, progress), describe_progress)
    size = 64 * evaluation.queries + _GROUP_BYTES * len(report.by_relation)
    return await exchange.offload(lambda: _write(report, exchange), size)


def _read(model: Model, request: pb.EvaluateRequest, buffer: Buffer) -> Evaluation:
    sides = [side for side in ("head", "tail") if request.HasField(f"{side}_negatives")]  # type: ignore[arg-type]
    bootstrap = request.bootstrap
    confidence = bootstrap.confidence if bootstrap.HasField("confidence") else 0.95
    return Evaluation(
        model=model,
        triples=read_keys(request.triples, buffer, "triples"),
        known=[read_keys(tensor, buffer, "known") for tensor in request.known],
        filtered=not request.raw,
        side=enum_name(pb.Side, request.side, "side", "both"),
        ties=enum_name(scoring_pb2.Ties, request.ties, "ties", "realistic"),
        ks=check_ks(request.ks),
        candidates=[
            CandidateSet(
                enum_name(pb.Side, each.side, "candidates.side", "both"),
                read_keys(each.relation, buffer, "relation") if each.HasField("relation") else None,
                read_selection(each.entities, buffer, "candidates"),
            )
            for each in request.candidates
        ],
        negatives={
            side: read_selection(getattr(request, f"{side}_negatives"), buffer, f"{side}_negatives") for side in sides
        },
        skip_unknown=request.skip_unknown,
        by_relation=request.by_relation,
        bootstrap=Bootstrap(bootstrap.samples, confidence, bootstrap.seed) if request.HasField("bootstrap") else None,
    )


def _write(report: Report, exchange: Exchange) -> pb.EvaluateResponse:
    summary = pb.Report(
        version=report.version,
        metrics={side: write_metrics(metrics) for side, metrics in report.metrics.items()},
        known=report.known,
        skipped_known=report.skipped_known,
    )
    response = pb.EvaluateResponse(report=summary)
    message, packer = response.report, exchange.packer
    report.by_relation.reverse()
    while report.by_relation:  # freeing thousands of groups at once would hold up every other call
        message.by_relation.append(_write_group(report.by_relation.pop()))
    message.by_relation_type.extend(map(_write_group, report.by_relation_type))
    packer.put(message.skipped, report.skipped)
    for side, counts in report.counts.items():
        packer.put(message.ranks[side].ranks, ranks(counts, report.ties))
        packer.put(message.ranks[side].candidates, counts.candidates)
        packer.put(message.ranks[side].optimistic, counts.above + 1)
        packer.put(message.ranks[side].pessimistic, counts.above + counts.level + 1)
    for side, given in report.intervals.items():
        written = message.intervals[side]
        pairs = [(written.mrr, given.mrr), (written.mean_rank, given.mean_rank)]
        for interval, ends in [*pairs, *((written.hits[k], ends) for k, ends in given.hits.items())]:
            interval.low, interval.high = ends
    return response


def _write_group(group: Group) -> pb.Group:
    metrics = {side: write_metrics(each) for side, each in group.metrics.items()}
    return pb.Group(name=group.name, relation_type=group.relation_type, metrics=metrics)
