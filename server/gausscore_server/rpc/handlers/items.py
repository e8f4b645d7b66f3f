"""EvaluateItems: the request in, progress while it runs, and the metrics out."""

from dataclasses import replace

from gausscore.errors import InvalidArgument
from gausscore.v1 import evaluation_pb2, scoring_pb2
from gausscore.v1 import query_service_pb2 as pb
from gausscore.v1.codec import Buffer, unpack
from gausscore.v1.messages import enum_name, put_metrics
from gausscore_server.engine.queries.evaluation import Progress
from gausscore_server.engine.queries.item_lists import ItemEvaluation
from gausscore_server.engine.queries.items import evaluate_items
from gausscore_server.kernels.interface import Lists
from gausscore_server.models.model import Model
from gausscore_server.ops import lists
from gausscore_server.ops.gaussians import check_numbers
from gausscore_server.ops.ranks import check_ks
from gausscore_server.rpc.exchange import Exchange
from gausscore_server.rpc.handlers.progress import with_progress
from gausscore_server.rpc.handlers.queries import read_allowed, read_lists, read_vector


async def run_item_evaluation(exchange: Exchange, request: pb.EvaluateItemsRequest) -> pb.EvaluateItemsResponse:
    model, progress = exchange.model(request.model), Progress()
    evaluation = await exchange.decode(request, lambda: _read(model, request, exchange.buffer))
    evaluation = replace(evaluation, allowed=await read_allowed(exchange, request, evaluation.batch))

    def describe_progress() -> pb.EvaluateItemsResponse | None:
        return pb.EvaluateItemsResponse(progress=evaluation_pb2.Progress(**vars(progress))) if progress.total else None

    metrics = await with_progress(exchange, evaluate_items(exchange.ticket, evaluation, progress), describe_progress)
    return put_metrics(exchange.packer, pb.EvaluateItemsResponse(version=model.version), metrics)


def _read(model: Model, request: pb.EvaluateItemsRequest, buffer: Buffer) -> ItemEvaluation:
    if model.catalogue.relations.count:
        raise InvalidArgument("evaluate_items needs a table of items, but this model has relations; use evaluate")
    check_ids, grades = not request.skip_unknown, None
    batch = read_vector(model, request.queries, buffer, check_ids)
    relevant = read_lists(batch, request.relevant, buffer, "relevant", check_ids)
    if not isinstance(relevant, Lists):
        if len(batch) != 1:
            problem = f"relevant is one flat list; it needs a list for each of the {len(batch):,} queries, as in"
            raise InvalidArgument(f"{problem} [[3], [7, 9]]", "relevant")
        relevant = lists.repeated(relevant, 1)
    if request.HasField("grades"):
        check_numbers(grades := unpack(request.grades, buffer, "grades").reshape(-1), "grades")
        if len(grades) != len(relevant.ids):
            problem = f"grades has {len(grades):,} values; it needs one for each of the {len(relevant.ids):,} relevant"
            raise InvalidArgument(f"{problem} items", "grades")
    exclude = read_lists(batch, request.exclude, buffer, "exclude", check_ids) if request.HasField("exclude") else None
    ties = enum_name(scoring_pb2.Ties, request.ties, "ties", "realistic")
    return ItemEvaluation(batch, relevant, grades, exclude, check_ks(request.ks), ties, request.per_row)
