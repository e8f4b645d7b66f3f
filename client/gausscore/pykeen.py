"""PyKEEN's rank-based evaluator for KG2E, with a gausscore server doing the ranking."""

import contextlib
import functools
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from pykeen.evaluation import RankBasedEvaluator, RankBasedMetricResults, evaluator_resolver
from pykeen.models import ERModel
from pykeen.nn.modules import KG2EInteraction
from pykeen.triples.triples_factory import restrict_triples
from pykeen.utils import prepare_filter_triples

from gausscore import _kg2e
from gausscore._client import Client
from gausscore._copies import copy_known
from gausscore._inputs import as_selection
from gausscore._snapshots import RemoteSnapshot
from gausscore.errors import FailedPrecondition, InvalidArgument
from gausscore.gaussian import Gaussian

__all__ = ["Evaluator"]

_SCORING = ("predict", "predict_h", "predict_t", "score_h", "score_t")


class Evaluator(RankBasedEvaluator):  # type: ignore[misc]
    """Stands in for `RankBasedEvaluator`, in `pipeline(evaluator=...)`, in early stopping, or on its own."""

    def __init__(self, server: Client | str | None = None, *, patience: float = 60.0, **options: Any) -> None:
        """Rank on `server`, a client or an address; without one, in this process, on the model's device.

        A server that goes away has `patience` seconds to come back. `options` are `RankBasedEvaluator`'s.
        """
        super().__init__(**options)
        if self.mode is not None:
            raise InvalidArgument(f"mode is {self.mode!r}, but KG2E is transductive; leave it out", "mode")
        client = Client(server) if isinstance(server, str) else server
        self._remote = None if client is None else RemoteSnapshot(client, patience)
        self._process = os.getpid()
        if server is None:
            _embedded()  # a missing package shows now, and not after the training
        elif type(self) is Evaluator:
            self.__class__ = _on_server(client, patience)

    @classmethod
    def get_normalized_name(cls) -> str:
        """The name under which `hpo_pipeline` records this class, and `replicate_best_pipeline` looks it up."""
        name = "gausscore" if cls is Evaluator else super().get_normalized_name()
        evaluator_resolver.synonyms[evaluator_resolver.normalize(name)] = cls
        return name

    def evaluate(
        self,
        model: Any,
        mapped_triples: torch.Tensor,
        batch_size: int | None = None,
        slice_size: int | None = None,
        device: torch.device | str | None = None,
        use_tqdm: bool = True,
        tqdm_kwargs: Mapping[str, Any] | None = None,
        restrict_entities_to: Collection[int] | None = None,
        restrict_relations_to: Collection[int] | None = None,
        do_time_consuming_checks: bool = True,
        additional_filter_triples: torch.Tensor | list[torch.Tensor] | None = None,
        pre_filtered_triples: bool = True,
        targets: Collection[str] = ("head", "tail"),
    ) -> RankBasedMetricResults:
        """As PyKEEN's. The server plans its own batches, and there is no progress bar."""
        sides = sorted(set(targets))
        if not sides or not set(sides) <= {"head", "tail"}:
            raise InvalidArgument(f"targets is {targets!r}; it must hold 'head', 'tail' or both", "targets")
        entities = _ids(restrict_entities_to, "restrict_entities_to")
        relations = _ids(restrict_relations_to, "restrict_relations_to")
        within = restrict_triples(mapped_triples.cpu(), entities, relations)
        if pre_filtered_triples and do_time_consuming_checks and len(within) < len(mapped_triples):
            raise InvalidArgument(
                f"{len(mapped_triples) - len(within):,} of mapped_triples lie outside restrict_entities_to or"
                " restrict_relations_to; pass pre_filtered_triples=False to leave them out",
                "mapped_triples",
            )
        if self.filtered and additional_filter_triples is None:
            prepare_filter_triples(mapped_triples)  # for PyKEEN's warning
        triples = mapped_triples if pre_filtered_triples else within
        side = "both" if len(sides) == 2 else sides[0]
        contents = _contents(model)
        with self._connect(torch.device(device or model.device)) as remote:
            remote.put(**contents, known=copy_known(additional_filter_triples))
            report = remote.use(lambda it: it.evaluate(triples, filtered=self.filtered, side=side, candidates=entities))

        self.clear()
        self.num_entities = model.num_entities if entities is None else len(entities)
        for name in sides:
            ranked = getattr(report, name)
            self.ranks[name, "optimistic"].append(ranked.optimistic_ranks)
            self.ranks[name, "pessimistic"].append(ranked.pessimistic_ranks)
            self.ranks[name, "realistic"].append(ranked.ranks.astype(np.float32))  # PyKEEN's type
            self.num_candidates[name].append(ranked.candidates)
        return self.finalize()

    def close(self) -> None:
        """Delete the server's copy of the model now. Otherwise it goes soon after this evaluator or its process."""
        if self._remote and self._process == os.getpid():
            self._remote.close()

    @contextlib.contextmanager
    def _connect(self, device: torch.device) -> Iterator[RemoteSnapshot]:
        if self._remote is None:
            # Once the kernels are loaded a server starts in milliseconds, so none holds memory between evaluations.
            with _embedded()(device=str(device) if device.type == "cuda" else "cpu") as client:
                yield RemoteSnapshot(client, patience=0)
            return
        if self._process != os.getpid():  # a forked job gets a model of its own
            self._remote, self._process = RemoteSnapshot(self._remote.client, self._remote.patience), os.getpid()
        yield self._remote


def _on_server(client: Any, patience: float) -> type[Evaluator]:
    """A subclass whose evaluators use this server, since `hpo_pipeline` keeps only the class of an evaluator."""

    def reduce(evaluator: Evaluator) -> tuple[Any, ...]:
        return Evaluator, (evaluator._remote and evaluator._remote.client,), vars(evaluator)

    initialise = functools.partialmethod(Evaluator.__init__, server=client, patience=patience)
    return type(f"gausscore@{client.target}", (Evaluator,), {"__init__": initialise, "__reduce__": reduce})


Evaluator.get_normalized_name()  # which lets a saved configuration name it


def _embedded() -> Any:
    try:
        from gausscore_server import embedded
    except ImportError as error:
        raise FailedPrecondition(f"without a server's address, {error}") from None
    return embedded


def _ids(ids: Collection[int] | None, field: str) -> list[int] | None:
    return None if ids is None else sorted(set(as_selection(ids, field).tolist()))


def _contents(model: Any) -> dict[str, Any]:
    """A model as arguments of `put_model`, if its scores are the ones that a server would compute."""
    kind = type(model)
    if not (
        isinstance(model, ERModel)
        and type(model.interaction) is KG2EInteraction
        and all(getattr(kind, method) is getattr(ERModel, method) for method in _SCORING)
    ):
        raise InvalidArgument(
            f"the model is a {kind.__name__}, and gausscore ranks only with KG2E's own interaction and scoring methods;"
            " use PyKEEN's RankBasedEvaluator for it",
            "model",
        )
    model.eval()
    with torch.no_grad():
        entities, relations = (
            Gaussian(*(representation(indices=None) for representation in pair))
            for pair in (model.entity_representations, model.relation_representations)
        )
    similarity = model.interaction.similarity
    return {
        "entities": entities,
        "relations": relations,
        "inverse_relations": model.use_inverse_triples,
        **_kg2e.settings(type(similarity).__name__, similarity.exact),
    }
