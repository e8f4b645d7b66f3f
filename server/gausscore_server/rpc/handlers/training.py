"""The calls that make, run, snapshot and end trainers."""

from typing import Any

from gausscore.v1 import training_service_pb2 as pb
from gausscore.v1.codec import Array
from gausscore.v1.evaluation_pb2 import Progress as ProgressMessage
from gausscore.v1.messages import write_metrics
from gausscore.v1.training import read_settings, write_settings
from gausscore_server.engine.engine import Engine
from gausscore_server.engine.training.graph import Graph, read_graph, reading_bytes
from gausscore_server.engine.training.session import Session
from gausscore_server.models.labels import Labels
from gausscore_server.models.model import Model
from gausscore_server.rpc.exchange import Exchange
from gausscore_server.rpc.handlers.fields import read_selection
from gausscore_server.rpc.handlers.labels import read_keys, read_labels
from gausscore_server.rpc.handlers.models import describe
from gausscore_server.rpc.handlers.progress import with_progress
from gausscore_server.training.trainer import Progress


async def create_trainer(exchange: Exchange, request: pb.CreateTrainerRequest) -> pb.CreateTrainerResponse:
    trainers, chosen = exchange.engine.trainers, read_settings(request.settings)
    trainers.check_place(request.name)
    start = exchange.model(request.start) if request.HasField("start") else None
    graph = await _read_graph(exchange, request, start)
    exchange.buffer = None  # unless the ids lie in it, the payload is freed before the tables are made
    session = await trainers.create(exchange.ticket, request.name, graph, start, chosen)
    return pb.CreateTrainerResponse(trainer=_describe(exchange.engine, session))


async def get_trainer(exchange: Exchange, request: pb.GetTrainerRequest) -> pb.GetTrainerResponse:
    return pb.GetTrainerResponse(trainer=_describe(exchange.engine, exchange.engine.trainers.get(request.trainer)))


async def train_epoch(exchange: Exchange, request: pb.TrainEpochRequest) -> pb.TrainEpochResponse:
    session = exchange.engine.trainers.get(request.trainer)
    trainer, epochs = session.trainer, session.trainer.epochs

    def describe_progress() -> pb.TrainEpochResponse:
        done = trainer.place or trainer.size.triples * (trainer.epochs > epochs)
        return pb.TrainEpochResponse(progress=ProgressMessage(done=done, total=trainer.size.triples))

    return pb.TrainEpochResponse(
        result=_write(await with_progress(exchange, session.epoch(exchange.ticket), describe_progress))
    )


async def train_batch(exchange: Exchange, request: pb.TrainBatchRequest) -> pb.TrainBatchResponse:
    session = exchange.engine.trainers.get(request.trainer)

    def negatives(field: Any) -> Array | None:
        if not request.HasField(field):
            return None
        return session.graph.negative_ids(read_selection(getattr(request, field), exchange.buffer, field), field)

    def read() -> tuple[Array, Array | None, Array | None]:
        batch = session.graph.batch_ids(read_keys(request.batch, exchange.buffer, "batch"))
        return batch, negatives("tail_negatives"), negatives("head_negatives")

    ids = await exchange.decode(request, read)
    return pb.TrainBatchResponse(result=_write(await session.step(exchange.ticket, *ids)))


async def snapshot_trainer(exchange: Exchange, request: pb.SnapshotTrainerRequest) -> pb.SnapshotTrainerResponse:
    trainers = exchange.engine.trainers
    trainers.discard(request.discard[: exchange.engine.limits.max_models])
    session = trainers.get(request.trainer)
    earlier = exchange.model(request.snapshot) if request.HasField("snapshot") else None
    replaces = request.replaces if request.HasField("replaces") else None
    resident = await trainers.snapshot(exchange.ticket, session, request.name, request.temporary, earlier, replaces)
    return pb.SnapshotTrainerResponse(model=describe(exchange.engine, resident))


async def delete_trainer(exchange: Exchange, request: pb.DeleteTrainerRequest) -> pb.DeleteTrainerResponse:
    exchange.engine.trainers.discard(request.discard[: exchange.engine.limits.max_models])
    exchange.engine.trainers.remove(request.trainer, "it was closed")
    return pb.DeleteTrainerResponse()


async def _read_graph(exchange: Exchange, request: pb.CreateTrainerRequest, start: Model | None) -> Graph:
    def labels(field: Any) -> Labels | None:
        return read_labels(getattr(request, field), exchange.buffer, field) if request.HasField(field) else None

    def read() -> tuple[Array, tuple[Labels | None, Labels | None]]:
        keys = read_keys(request.triples, exchange.buffer, "triples")
        return keys, (labels("entity_labels"), labels("relation_labels"))

    keys, given = await exchange.decode(request, read)
    with exchange.engine.budget.claims() as claim:
        claim.take_host(reading_bytes(keys, start), "the graph's ids and labels")
        return await exchange.ticket.offload_steps(read_graph(keys, given, start))


def _describe(engine: Engine, session: Session) -> pb.TrainerInfo:
    trainer = session.trainer
    return pb.TrainerInfo(
        name=session.name,
        settings=write_settings({**vars(trainer.settings), **vars(trainer.settings.scoring)}),
        **trainer.size._asdict(),
        steps=trainer.steps,
        epochs=trainer.epochs,
        bytes=session.nbytes,
        device=engine.backend.name,
        lease_seconds=engine.limits.lease_seconds,
    )


def _write(progress: Progress) -> pb.TrainingResult:
    return pb.TrainingResult(**{**progress._asdict(), "metrics": write_metrics(progress.metrics)})
