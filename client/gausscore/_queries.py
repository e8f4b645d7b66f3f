"""The calls that query a resident model, described once for both clients."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from gausscore._calls import Call, operation
from gausscore._inputs import as_lists, as_triples, unrolled
from gausscore._replies import read_array, read_label_ids, read_lists, read_top_k
from gausscore._requests import broadcast_size, put_filter, put_keys, put_lists, put_queries
from gausscore.errors import InvalidArgument
from gausscore.gaussian import Gaussian
from gausscore.results import LabelIds, ScoreLists, Scores, TopK
from gausscore.v1 import query_service_pb2 as pb
from gausscore.v1.codec import Array, Buffer, Packer
from gausscore.v1.messages import checked_recall, whole_number
from gausscore.v1.methods import METHODS
from gausscore.v1.model_service_pb2 import ModelRef

_SHORT_SCANS = 64  # a call that scans for more queries than this counts as long
_SHORT_RESULTS = 1 << 16  # a call with more results than this counts as long


class ModelQueries:
    """Keys are ids (int) or labels (str). Heads, tails and items may instead be a `Gaussian` of new entities.

    Queries come as `heads` and `relations` (asking for tails), `relations` and `tails` (for heads),
    `heads` and `tails` (for relations) or, on a model without relations, `items`.
    """

    _ref: ModelRef

    @property
    def _sticky(self) -> bool:
        raise NotImplementedError

    def _call(
        self, method: str, request: Any, read: Any, packer: Packer, timeout: Any, long: bool, on_progress: Any = None
    ) -> Call[Any]:
        return Call(METHODS[method], request, read, packer, timeout, long, self._sticky, on_progress)

    @operation
    def score(
        self, heads: Any, relations: Any = None, tails: Any = None, *, timeout: float | None = None
    ) -> Call[Scores]:
        """The scores of triples, given as one (n, 3) argument or as three that broadcast together.

        Given apart, the heads and the tails may be Gaussians.
        """
        if relations is None and tails is None and not isinstance(heads, Gaussian):
            heads, relations, tails = _columns_of(as_triples(heads, "triples"))
        elif relations is None or tails is None:
            raise InvalidArgument("score takes (n, 3) triples, or heads, relations and tails")
        if isinstance(tails, Gaussian):
            return self._score({"heads": heads, "tails": tails}, relations, "relations", timeout)
        return self._score({"heads": heads, "relations": relations}, tails, "tails", timeout)

    @operation
    def score_items(self, queries: Any, items: Any, *, timeout: float | None = None) -> Call[Scores]:
        """On a model without relations, the similarities of queries and items, which broadcast together."""
        return self._score({"items": queries}, items, "items", timeout)

    def _score(self, queries: dict[str, Any], answers: Any, field: str, timeout: float | None) -> Call[Scores]:
        request, packer = pb.ScoreRequest(model=self._ref), Packer()
        shapes = put_queries(packer, request.queries, **queries)
        shapes.append(put_keys(packer, request.answers, answers, field).shape)

        def read(response: pb.ScoreResponse, buffer: Buffer) -> Scores:
            return Scores.of(read_array(response.scores, buffer), response.version)

        return self._call("Score", request, read, packer, timeout, broadcast_size(shapes) > _SHORT_RESULTS)

    @operation
    def score_candidates(
        self,
        *,
        heads: Any = None,
        relations: Any = None,
        tails: Any = None,
        items: Any = None,
        candidates: Any,
        timeout: float | None = None,
    ) -> Call[ScoreLists]:
        """The scores of each query's candidates: a list of keys for each query, of any length, or one for all."""
        request, packer = pb.ScoreCandidatesRequest(model=self._ref), Packer()
        shapes = put_queries(packer, request.queries, heads=heads, relations=relations, tails=tails, items=items)
        longest = put_lists(packer, request.candidates, candidates, "candidates")

        def read(response: pb.ScoreCandidatesResponse, buffer: Buffer) -> ScoreLists:
            scores = ScoreLists(read_lists(response.scores, read_array(response.lengths, buffer).tolist(), buffer))
            scores.version = response.version
            return scores

        is_long = broadcast_size(shapes) * longest > _SHORT_RESULTS
        return self._call("ScoreCandidates", request, read, packer, timeout, is_long)

    @operation
    def top_k(
        self,
        *,
        heads: Any = None,
        relations: Any = None,
        tails: Any = None,
        items: Any = None,
        k: int = 10,
        candidates: Any = None,
        exclude: Any = None,
        exclude_known: bool = True,
        labels: bool = True,
        where: Any = None,
        where_not: Any = None,
        skip_unknown: bool = False,
        recall: float | None = None,
        timeout: float | None = None,
    ) -> Call[TopK]:
        """Each query's k best answers, the lower id first among equals.

        Answers come from `candidates`, if given, and never from `exclude`: each is a list of keys for
        each query, or one for all. The model's known answers are left out unless `exclude_known` is false.

        An answer has all the tags in `where`, in which an inner list stands for any of its tags, and none of those
        in `where_not`. With `skip_unknown`, unknown and removed keys are ignored in the lists, and a query that has
        one gets no answers.

        With `recall`, such as 0.99, the server may read only part of a large table. The scores are still exact, and
        on average the lists hold at least that share of the true answers.
        """
        k, packer = whole_number(k, "k"), Packer()
        request = pb.TopKRequest(
            model=self._ref,
            k=k,
            include_known=not exclude_known,
            omit_labels=not labels,
            skip_unknown=bool(skip_unknown),
        )
        if recall is not None:
            request.recall = checked_recall(recall)
        put_filter(request, where, where_not)
        shapes = put_queries(packer, request.queries, heads=heads, relations=relations, tails=tails, items=items)
        count = broadcast_size(shapes)
        if candidates is not None:
            put_lists(packer, request.candidates, candidates, "candidates")
        if exclude is not None:
            put_lists(packer, request.exclude, exclude, "exclude")
        is_long = count > _SHORT_SCANS or count * k > _SHORT_RESULTS
        return self._call("TopK", request, read_top_k, packer, timeout, is_long)

    @operation
    def hard_negatives(
        self,
        triples: Any,
        *,
        side: str = "tail",
        k: int = 10,
        candidates: Any = None,
        where: Any = None,
        where_not: Any = None,
        skip_unknown: bool = False,
        recall: float | None = None,
        timeout: float | None = None,
    ) -> Call[TopK]:
        """For each of (n, 3) triples, the k best-scoring wrong heads or tails.

        Left out are the model's known answers, and those that these triples themselves give. The other options are
        those of `top_k`.
        """
        keys = as_triples(triples, "triples")
        if keys.ndim != 2 or keys.shape[1] != 3:
            raise InvalidArgument(f"triples has shape {keys.shape}; it must be (n, 3)", "triples")
        if not isinstance(side, str) or side not in ("head", "tail"):
            raise InvalidArgument(f"side is {side!r}; it must be one of head, tail", "side")
        anchors, relations, targets = (keys if side == "tail" else keys[:, ::-1]).T
        pairs = list(zip(anchors.tolist(), relations.tolist(), strict=True))
        seen: dict[tuple[Any, Any], int] = {}
        firsts = [seen.setdefault(pair, row) for row, pair in enumerate(pairs)]
        exclude: list[list[Any]] = [[] for _ in pairs]
        for first, target in zip(firsts, targets.tolist(), strict=True):
            exclude[first].append(target)
        # Triples with the same query share the first one's result, so their true answers are sent only once.
        # That is not possible when each triple has its own candidates.
        candidates = unrolled(candidates)
        if candidates is not None and as_lists(candidates, "candidates")[1] is not None:
            exclude, firsts = [exclude[first] for first in firsts], list(range(len(pairs)))
        queries = {"heads" if side == "tail" else "tails": anchors, "relations": relations}
        options = {"where": where, "where_not": where_not, "skip_unknown": skip_unknown, "labels": keys.dtype == object}
        describe: Callable[..., Call[TopK]] = inspect.unwrap(ModelQueries.top_k)  # the call as it is before it is sent
        options |= {"k": k, "candidates": candidates, "exclude": exclude, "recall": recall, "timeout": timeout}
        call = describe(self, **queries, **options)
        call.read = lambda response, buffer: _pick(read_top_k(response, buffer), firsts)
        return call

    @operation
    def look_up(self, labels: Any, *, suggest: bool = False, timeout: float | None = None) -> Call[LabelIds]:
        """The ids of labels among the entities and among the relations, with −1 where a label is unknown.

        With `suggest`, for one label, the result also names the labels that it may be a misspelling of.
        """
        request, packer = pb.LookUpRequest(model=self._ref, suggest=bool(suggest)), Packer()
        keys = put_keys(packer, request.labels, labels, "labels")
        return self._call("LookUp", request, read_label_ids, packer, timeout, keys.size > _SHORT_RESULTS)


def _columns_of(triples: Array) -> list[Array]:
    if triples.shape[-1:] not in ((3,), (0,)):
        raise InvalidArgument(f"triples has shape {triples.shape}; it must be (n, 3): head, relation, tail", "triples")
    return [triples[..., column] if triples.size else np.empty(0, np.int64) for column in range(3)]


def _pick(best: TopK, rows: list[int]) -> TopK:
    labels = None if best.labels is None else [best.labels[row] for row in rows]
    return TopK([best.ids[row] for row in rows], [best.scores[row] for row in rows], labels, best.version)
