"""Validation that runs while training goes on."""

import copy
import inspect
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from gausscore._best import BestKeeper, BestSnapshot
from gausscore._callbacks import CallbackThread, RelayedFuture
from gausscore._client import Client
from gausscore._copies import copy_gaussian, copy_known, copy_labels, copy_queries, copy_rows
from gausscore._dataframes import index_of
from gausscore._inputs import as_labels, as_triples, unrolled
from gausscore._model import Model
from gausscore._snapshots import LOST, RemoteSnapshot
from gausscore.errors import Cancelled, Error, FailedPrecondition, InvalidArgument
from gausscore.gaussian import Gaussian
from gausscore.results import TopK
from gausscore.v1.messages import whole_number

_ONE_PROCESS = "a Validator works only in the process that made it; give other processes its `model`"


class Validator:
    """Evaluates snapshots of a model's weights on a server, one after another, from a thread of its own.

    The callbacks of its reports run on a second thread, and may call any of its methods.
    """

    def __init__(
        self,
        client: Client,
        triples: Any = None,
        *,
        similarity: str,
        known: Any = None,
        exact: bool = True,
        scale: float = 1.0,
        inverse_relations: bool = False,
        entity_labels: Any = None,
        relation_labels: Any = None,
        tags: Any = None,
        max_pending: int = 4,
        patience: float = 60.0,
        keep_best: bool | Callable[[Any], float] = False,
        **evaluation: Any,
    ) -> None:
        """Validate on (n, 3) `triples` or, for a table of items, on each query's `relevant` items. It makes no call.

        The model is described as for `Client.put_model`, though `known` may be a list of arrays, and `evaluation`
        holds options of `Model.evaluate`, or `relevant` and options of `Model.evaluate_items`. With `max_pending`
        validations unfinished, the next submission waits. A server that goes away has `patience` seconds to come back.
        With `keep_best`, `best` is the snapshot with the highest MRR, or with the highest result of that function.
        """
        if (triples is None) == (evaluation.get("relevant") is None):
            raise InvalidArgument("a Validator takes either triples or, for a table of items, relevant", "triples")
        self._method = "evaluate_items" if triples is None else "evaluate"
        if unknown := set(evaluation) - set(inspect.signature(getattr(Model, self._method)).parameters):
            problem = f"{min(unknown)} is an option of neither Validator nor Model.{self._method}"
            raise InvalidArgument(problem, min(unknown))
        self._remote, self._keeper = RemoteSnapshot(client, patience), BestKeeper(keep_best)
        self._validated = 0
        self._description = {
            "similarity": similarity,
            "exact": exact,
            "scale": scale,
            "inverse_relations": inverse_relations,
            "known": copy_known(known),
            "tags": copy.deepcopy(tags),
        }
        self._labels = {
            "entity_labels": copy_labels(entity_labels, "entity_labels"),
            "relation_labels": copy_labels(relation_labels, "relation_labels"),
        }
        options = {name: unrolled(value) for name, value in evaluation.items()}  # a generator can be read only once
        if triples is None:
            self._queries = copy_queries(options.pop("queries", None))
            options |= copy.deepcopy({name: options.get(name) for name in ("relevant", "grades", "exclude")})
        else:
            options["triples"] = as_triples(triples, "triples").copy()
        self._evaluation = {**options, "on_progress": self._report_progress}
        self._on_progress = evaluation.get("on_progress")
        self._progress_thread: threading.Thread | None = None
        self._slots = threading.Semaphore(whole_number(max_pending, "max_pending"))
        self._worker = ThreadPoolExecutor(1, "gausscore-validator")
        self._callbacks = CallbackThread("gausscore-reports")
        self._queueing = threading.Lock()
        self._last_validation: Future[None] | None = None
        self._uploaded: Future[Model] | None = None
        self._process, self._closing, self._abandoned = os.getpid(), False, False

    def submit(self, entities: Gaussian, relations: Gaussian | None = None, *, queries: Any = None) -> Future[Any]:
        """Copy both tables, and return the future `Report` on exactly these values.

        For a table of items, give the items and the `queries`, and get a future `Metrics`. Without `queries`, the
        last ones are used again.
        """
        if relations is not None and self._method == "evaluate_items":
            raise InvalidArgument("submit takes no relations for a table of items; pass queries by name", "relations")

        def snapshot() -> Callable[[], Model]:
            tables = {"entities": copy_gaussian(entities, "entities")}
            if self._method == "evaluate":
                tables["relations"] = copy_gaussian(relations, "relations")
            labels = {
                field: given if index_of(given) is None else as_labels(given, field, table)
                for (field, given), table in zip(self._labels.items(), (entities, relations), strict=True)
            }
            return lambda: self._put(tables, labels)

        return self._enqueue(snapshot, queries)

    def submit_rows(
        self,
        *,
        entities: tuple[Any, Gaussian] | None = None,
        relations: tuple[Any, Gaussian] | None = None,
        known: Any = None,
        add: bool = False,
        queries: Any = None,
    ) -> Future[Any]:
        """Like `submit`, given only what differs from the last snapshot, as for `Model.update`."""

        def snapshot() -> Callable[[], Model]:
            rows = {"entities": copy_rows(entities, "entities"), "relations": copy_rows(relations, "relations")}
            change = {**rows, "known": copy_known(known), "add": add}
            return lambda: self._remote.update(**change)

        return self._enqueue(snapshot, queries)

    @property
    def model(self) -> Model:
        """A handle that follows the newest snapshot to have reached the server. Other processes may use it."""
        return self._remote.client.model(self._remote.name)

    @property
    def best(self) -> BestSnapshot | None:
        """With `keep_best`, the best snapshot among the finished reports. It stays after the validator is closed."""
        return self._keeper.best

    def hard_negatives(self, triples: Any, **options: Any) -> TopK:
        """`Model.hard_negatives` under the latest snapshot. It waits for that one's upload, but not for its report."""
        self._check_usable(self._abandoned)  # the callbacks that `close` waits for may still mine
        if self._uploaded is None:
            raise FailedPrecondition("there is no snapshot to mine negatives from; call submit first")
        pinned = self._uploaded.result()

        def mine(model: Model) -> TopK:
            return model.hard_negatives(triples, **options)

        try:
            return mine(pinned)
        except (*LOST, FailedPrecondition):  # the worker can upload the model again if the server lost it
            with self._queueing:
                self._check_usable(self._abandoned)
                mining = self._worker.submit(lambda: self._remote.use(mine))
            return mining.result()

    def close(self, *, wait: bool = True) -> None:
        """Finish the pending validations or, without `wait`, give them up. Then delete the server's model."""
        if os.getpid() != self._process:
            return
        if threading.current_thread() is self._progress_thread:
            raise FailedPrecondition("on_progress cannot close its validator; a report's callback can")
        with self._queueing:
            self._closing = True
        try:
            if wait:
                if self._last_validation:
                    self._last_validation.exception()
                self._callbacks.close()
        finally:
            with self._queueing:
                self._abandoned, self._remote.patience = True, 0
            self._worker.shutdown()
            with self._queueing:
                self._remote.close()
        self._callbacks.close()

    def __enter__(self) -> "Validator":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self.close(wait=failure is None)

    def __reduce__(self) -> tuple[Any, ...]:
        raise FailedPrecondition(_ONE_PROCESS)

    def _check_usable(self, closed: bool) -> None:
        if os.getpid() != self._process:
            raise FailedPrecondition(_ONE_PROCESS)
        if closed:
            raise Cancelled("the validator is closed")

    def _enqueue(self, snapshot: Callable[[], Callable[[], Model]], queries: Any) -> Future[Any]:
        """Wait for a free slot, and queue a validation. `snapshot` copies the weights and returns their uploader."""
        self._check_usable(self._closing)
        uploaded: Future[Model] = Future()
        report: Future[Any] = RelayedFuture(self._callbacks)
        self._slots.acquire()
        try:
            upload, arguments = snapshot(), self._arguments(queries)
            with self._queueing:
                self._check_usable(self._closing)
                self._last_validation = self._worker.submit(self._validate, upload, arguments, uploaded, report)
                self._uploaded = uploaded
        except BaseException:
            self._slots.release()
            raise
        return report

    def _arguments(self, queries: Any) -> dict[str, Any]:
        """The arguments of one validation, with a copy of its queries."""
        if self._method == "evaluate":
            if queries is not None:
                raise InvalidArgument("queries are for a table of items; this Validator has triples", "queries")
            return self._evaluation
        self._queries = latest = self._queries if queries is None else copy_queries(queries)
        if latest is None:
            raise InvalidArgument("the first submission needs queries, as a Gaussian or as keys", "queries")
        return {**self._evaluation, "queries": latest}

    def _validate(
        self, upload: Callable[[], Model], arguments: dict[str, Any], uploaded: Future[Model], report: Future[Any]
    ) -> None:
        """A snapshot is uploaded even if its report is cancelled, since later rows may build on it."""
        outcome: Any = None
        self._validated += 1
        try:
            self._check_wanted()
            uploaded.set_result(upload())
            if not report.cancelled():
                outcome = self._remote.use(lambda model: getattr(model, self._method)(**arguments))
                self._keeper.consider(self._validated, outcome, self._remote)
        except Exception as error:
            if isinstance(error, Error):  # its traceback would keep the snapshot in memory along with the future
                error.__traceback__ = error.__context__ = None
            outcome = error
            if not uploaded.done():
                uploaded.set_exception(error)
        self._slots.release()
        if report.set_running_or_notify_cancel():
            (report.set_exception if isinstance(outcome, Exception) else report.set_result)(outcome)

    def _put(self, tables: dict[str, Gaussian], labels: dict[str, Any]) -> Model:
        model = self._remote.put(**tables, **self._description, **(labels if self._description else {}))
        self._description = {}  # the remote snapshot keeps it now, with any labels and triples added later
        return model

    def _report_progress(self, done: int, total: int) -> None:
        self._check_wanted()
        if self._on_progress:
            self._progress_thread = threading.current_thread()
            self._on_progress(done, total)

    def _check_wanted(self) -> None:
        if self._abandoned:
            raise Cancelled("the validator was closed before this validation ended")
