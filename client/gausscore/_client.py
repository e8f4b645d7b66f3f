"""The two clients, and the calls that put, list, delete and train models."""

from typing import Any, Generic, Literal, TypeVar

from gausscore._async_transport import AsyncTransport
from gausscore._blocking_transport import BlockingTransport
from gausscore._calls import Call, operation
from gausscore._connection import Connection, Tls
from gausscore._holds import Holds
from gausscore._inputs import as_labels
from gausscore._leases import Leases
from gausscore._model import AsyncModel, Handle, Model, ModelHandle, handle_ref, put_known
from gausscore._options import as_real, as_replaces, model_ref
from gausscore._replies import read_info
from gausscore._requests import put_gaussian, put_keys
from gausscore._tags import as_key_list, put_tags
from gausscore._tensors import TensorCalls
from gausscore._trainer import AsyncTrainer, Trainer, TrainerHandle
from gausscore.errors import InvalidArgument
from gausscore.gaussian import Gaussian
from gausscore.results import KeptVersion, ModelList
from gausscore.training import TrainerSettings
from gausscore.v1 import model_service_pb2 as pb
from gausscore.v1 import scoring_pb2
from gausscore.v1.codec import Buffer, Packer
from gausscore.v1.messages import enum_code
from gausscore.v1.methods import METHODS

T = TypeVar("T")


class _Client(TensorCalls, Generic[Handle, TrainerHandle]):
    _handle: type[Handle]
    _trainer_class: type[Any]
    _transport_class: type[Any]

    def __init__(
        self,
        target: str = "localhost:50051",
        *,
        token: str | None = None,
        tls: Tls | bool = False,
        allow_plain_token: bool = False,
        timeout: float | None = 30.0,
        wait_for_ready: bool = False,
    ) -> None:
        """Connect, on first use, to "host:port" or any gRPC target. Queries go in turn to its ready addresses.

        `timeout` is the deadline of short calls, in seconds; long ones have none unless they are given one.
        A call fails after about three seconds without a server, unless it is to `wait_for_ready`.
        A `token` leaves this machine only over `tls`, unless `allow_plain_token` is set.
        """
        connection = Connection.checked(target, token, tls, allow_plain_token, timeout, wait_for_ready)
        self.target = target
        self._transport = self._transport_class(connection)
        self._leases = Leases(self._transport)
        self._holds = Holds(self._leases, self._transport.affinity)

    @property
    def closed(self) -> bool:
        return bool(self._transport.closed)

    def model(self, name: str, version: str | None = None) -> Handle:
        """A handle on a model, which follows its newest version unless one is named. It makes no call."""
        return self._handle(self._transport, name, version)

    @operation
    def models(self, *, timeout: float | None = None) -> Call[ModelList]:
        """The models that the server holds."""

        def read(response: pb.ListModelsResponse, _: Buffer) -> ModelList:
            models = ModelList(map(read_info, response.models))
            models.problems = dict(sorted(response.problems.items()))
            kept = sorted(response.kept.items())
            models.kept = {name: KeptVersion(each.version, each.bytes, each.since) for name, each in kept}
            return models

        return Call(METHODS["ListModels"], pb.ListModelsRequest(), read, None, timeout, sticky=True)

    @operation
    def put_model(
        self,
        name: str,
        *,
        entities: Gaussian,
        relations: Gaussian | None = None,
        similarity: str,
        exact: bool = True,
        scale: float = 1.0,
        inverse_relations: bool = False,
        entity_labels: Any = None,
        relation_labels: Any = None,
        known: Any = None,
        tags: Any = None,
        removed: Any = None,
        like: ModelHandle[Any] | None = None,
        temporary: bool = False,
        replaces: str | None = None,
        timeout: float | None = None,
    ) -> Call[Handle]:
        """Add a model, or replace the one of that name. Returns a handle pinned to the new version.

        Without `relations` it is a table of items. Labels come in the order of the rows, or as a mapping to ids.
        `known` is (k, 3) true triples, or a list of such. `tags` maps names to keys of entities, and `removed`
        has the ids of entities to leave out. Whichever of these and of the labels are not given come from the model
        `like`, if there is one. A `temporary` model is never written to disk, and the server drops it soon after
        this client closes or its process dies. With `replaces`, the upload fails unless the model is still at
        that version or, for "", does not exist.
        """
        request, packer = (
            pb.PutModelRequest(name=model_ref(name).name, temporary=bool(temporary), replaces=as_replaces(replaces)),
            Packer(),
        )
        if like is not None:
            request.like.CopyFrom(handle_ref(like, "like"))
        contents, settings = request.contents, request.contents.settings
        settings.similarity = enum_code(scoring_pb2.Similarity, similarity, "similarity")
        settings.exact, settings.inverse_relations = bool(exact), bool(inverse_relations)
        settings.scale = as_real(scale, "scale")
        for field, labels, table in (
            ("entity_labels", entity_labels, entities),
            ("relation_labels", relation_labels, relations),
        ):
            if labels is not None:
                put_keys(packer, getattr(contents, field), as_labels(labels, field, table), field)
        if known is not None:
            put_known(packer, contents.known, request.more_known, known)
        if tags is not None:
            put_tags(packer, contents.tags, tags, "tags")
        if removed is not None:
            put_keys(packer, contents.removed, as_key_list(removed, "removed"), "removed")
        put_gaussian(packer, contents.entities, entities, "entities")
        if relations is not None:
            put_gaussian(packer, contents.relations, relations, "relations")

        def read(response: pb.PutModelResponse, _: Buffer) -> Handle:
            return self._written(response.model)

        return Call(METHODS["PutModel"], request, read, packer, timeout, long=True, sticky=True)

    @operation
    def delete_model(
        self, name: str, version: str | None = None, *, replaces: str | None = None, timeout: float | None = None
    ) -> Call[None]:
        """Remove a model, and its file if the server has a models folder; with `replaces`, only that version.

        `version` means the same as `replaces`.
        """
        if as_replaces(replaces, may_be_absent=False) and version and version != replaces:
            raise InvalidArgument("version and replaces differ; they mean the same, so give one", "replaces")

        def read(_: pb.DeleteModelResponse, __: Buffer) -> None:
            self._transport.affinity.models.add(name)
            self._leases.drop(name)

        request = pb.DeleteModelRequest(model=model_ref(name, replaces or version))
        return Call(METHODS["DeleteModel"], request, read, None, timeout, sticky=True)

    @operation
    def rollback(self, name: str, *, replaces: str | None = None, timeout: float | None = None) -> Call[Handle]:
        """Restore the version that an upload, a new file or a delete last displaced, with all its updates.

        The version that this displaces is kept, so a second rollback undoes the first. With `replaces`, it fails
        unless the model is still at that version or, for "", does not exist.
        """

        def read(response: pb.RollbackModelResponse, _: Buffer) -> Handle:
            return self._written(response.model)

        request = pb.RollbackModelRequest(name=model_ref(name).name, replaces=as_replaces(replaces))
        return Call(METHODS["RollbackModel"], request, read, None, timeout, long=True, sticky=True)

    def trainer(
        self,
        triples: Any,
        *,
        start: ModelHandle[Any] | None = None,
        entity_labels: Any = None,
        relation_labels: Any = None,
        dimension: int | None = None,
        similarity: str | None = None,
        inverse_relations: bool | None = None,
        fixed_variance: bool | None = None,
        loss: str | None = None,
        temperature: float | None = None,
        batch: int | None = None,
        negatives: int | Literal["all"] | None = None,
        shared_negatives: bool | None = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        epochs: int | None = None,
        seed: int | None = None,
        timeout: float | None = None,
    ) -> TrainerHandle:
        """Begin training a model of (n, 3) `triples` on the server. Use it in `with` or `async with`, or close it.

        It goes on from the resident model `start`, if given, with new rows for new labels. Triples of ids may come
        with labels for those ids. The server chooses each setting that is left out; docs/training.md lists them.
        """
        chosen = {name: value for name, value in locals().items() if name in TrainerSettings.__annotations__}
        labels = {"entity_labels": entity_labels, "relation_labels": relation_labels}
        return self._trainer_class(self, triples, labels, start, chosen, timeout)._open()  # type: ignore[no-any-return]

    def _written(self, message: pb.ModelInfo) -> Handle:
        """A handle on a model that this client has just made. From now on, it renews a temporary one's lease."""
        info = read_info(message)
        self._transport.affinity.models.add(info.name)
        if info.storage == "temporary":
            renewal = Call(METHODS["GetModel"], pb.GetModelRequest(model=model_ref(info.name)), lambda *_: None)
            self._leases.keep(info.name, info.lease_seconds, renewal)
        return self._handle(self._transport, info.name, info.version, info.storage)


class Client(_Client[Model, Trainer]):
    """A client whose calls block. Threads may share it, and it works after a fork and after pickling."""

    _handle, _trainer_class, _transport_class = Model, Trainer, BlockingTransport

    def _send(self, call: Call[T]) -> T:
        return self._transport.send(call)  # type: ignore[no-any-return]

    def close(self) -> None:
        self._leases.close()
        self._transport.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Client[AsyncModel, AsyncTrainer]):
    """`Client` for asyncio: the same methods, awaited."""

    _handle, _trainer_class, _transport_class = AsyncModel, AsyncTrainer, AsyncTransport

    async def _send(self, call: Call[T]) -> T:
        return await self._transport.send(call)  # type: ignore[no-any-return]

    async def close(self) -> None:
        self._leases.close()
        await self._transport.close()

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def as_blocking(client: Any) -> Client:
    if not isinstance(client, Client):
        raise InvalidArgument(f"client must be a gausscore.Client, not {type(client).__name__}", "client")
    return client
