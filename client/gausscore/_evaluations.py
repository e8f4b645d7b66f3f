"""The calls that evaluate a resident model, on triples or on relevant items, described once for both clients."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from gausscore._calls import Call, operation
from gausscore._dataframes import to_numpy
from gausscore._inputs import (
    as_candidate_sets,
    as_lists,
    as_numbers,
    as_parts,
    as_selection,
    as_triples,
    is_nested,
    unrolled,
)
from gausscore._options import as_ks, as_real
from gausscore._queries import ModelQueries
from gausscore._replies import read_report
from gausscore._requests import pack_keys, put_filter, put_keys, put_lists, put_queries
from gausscore._tensors import read_ranked_rows
from gausscore.errors import InvalidArgument
from gausscore.metrics import Metrics
from gausscore.results import Report
from gausscore.v1 import evaluation_pb2, scoring_pb2
from gausscore.v1 import query_service_pb2 as pb
from gausscore.v1.codec import Array, Buffer, Packer
from gausscore.v1.messages import enum_code, whole_number


class ModelEvaluations(ModelQueries):
    @operation
    def evaluate(
        self,
        triples: Any,
        *,
        known: Any = None,
        filtered: bool = True,
        side: str = "both",
        ties: str = "realistic",
        ks: Iterable[int] = (1, 3, 10),
        candidates: Any = None,
        head_candidates: Any = None,
        tail_candidates: Any = None,
        head_negatives: Any = None,
        tail_negatives: Any = None,
        skip_unknown: bool = False,
        by_relation: bool = False,
        bootstrap: int = 0,
        confidence: float = 0.95,
        seed: int = 0,
        on_progress: Callable[[int, int], object] | None = None,
        timeout: float | None = None,
    ) -> Call[Report]:
        """Rank the head and the tail of each of (n, 3) triples, or only one `side`: "head", "tail" or "relation".

        Filtering removes the other answers among the model's triples, `known` (one (k, 3) array, or a list
        of them) and `triples`. Each of the three candidate arguments is a list of keys, or a mapping from
        relation to such a list; relations are ranked among `candidates` alone, which then lists relations.
        Negatives are (n, K) keys, each triple's own candidates. `bootstrap` is a number of resamples.
        `on_progress(done, total)` is called with the queries ranked so far.
        """
        request = evaluation_pb2.EvaluateRequest(
            model=self._ref,
            raw=not filtered,
            side=enum_code(evaluation_pb2.Side, side, "side", "both"),
            ties=enum_code(scoring_pb2.Ties, ties, "ties"),
            ks=as_ks(ks),
            skip_unknown=bool(skip_unknown),
            by_relation=bool(by_relation),
        )
        if bootstrap:
            _put_bootstrap(request.bootstrap, bootstrap, confidence, seed)
        packer = Packer()
        keys = pack_keys(packer, request.triples, as_triples(triples, "triples"), "triples")
        for part in as_parts(known):
            pack_keys(packer, request.known.add(), part, "known")
        for name, negatives in (("head_negatives", head_negatives), ("tail_negatives", tail_negatives)):
            if negatives is not None:
                pack_keys(packer, getattr(request, name), as_selection(negatives, name), name)
        for name, sets in (("both", candidates), ("head", head_candidates), ("tail", tail_candidates)):
            _put_candidates(packer, request, name, sets)

        def read(response: evaluation_pb2.EvaluateResponse, buffer: Buffer) -> Report:
            return read_report(response.report, buffer, keys)

        return self._call("Evaluate", request, read, packer, timeout, long=True, on_progress=on_progress)

    @operation
    def evaluate_items(
        self,
        queries: Any,
        relevant: Any,
        *,
        grades: Any = None,
        ks: Iterable[int] = (1, 3, 10),
        ties: str = "realistic",
        exclude: Any = None,
        where: Any = None,
        where_not: Any = None,
        skip_unknown: bool = False,
        per_row: bool = False,
        on_progress: Callable[[int, int], object] | None = None,
        timeout: float | None = None,
    ) -> Call[Metrics]:
        """On a model without relations, rank each query's relevant items among all items.

        `queries` are a `Gaussian` or keys, and `relevant` has a list of keys for each. For graded relevance, give
        `grades` in the same shape, or a mapping from key to grade in place of each list. `exclude`, `where` and
        `where_not` choose the candidates, as in `top_k`. With `skip_unknown`, unknown and removed keys are skipped.
        With `per_row`, the result has each query's own values. `on_progress(done, total)` counts queries.
        """
        request = pb.EvaluateItemsRequest(
            model=self._ref,
            ks=as_ks(ks),
            ties=enum_code(scoring_pb2.Ties, ties, "ties"),
            skip_unknown=bool(skip_unknown),
            per_row=bool(per_row),
        )
        packer, (keys, lengths, values) = Packer(), _as_relevant(relevant, grades)
        put_queries(packer, request.queries, items=queries)
        pack_keys(packer, request.relevant.keys, keys, "relevant")
        for tensor, array in ((request.relevant.lengths, lengths), (request.grades, values)):
            if array is not None:
                packer.put(tensor, array)
        if exclude is not None:
            put_lists(packer, request.exclude, _in_query_order(exclude, "exclude"), "exclude")
        put_filter(request, where, where_not)

        def read(response: pb.EvaluateItemsResponse, buffer: Buffer) -> Metrics:
            return replace(read_ranked_rows(response, buffer), version=response.version)

        return self._call("EvaluateItems", request, read, packer, timeout, long=True, on_progress=on_progress)


def _in_query_order(value: Any, field: str) -> Any:
    if isinstance(value, Mapping):
        raise InvalidArgument(f"{field} is a mapping; it must be a list with one entry for each query, in order", field)
    return value


def _as_relevant(relevant: Any, grades: Any) -> tuple[Array, Array | None, Array | None]:
    """All the keys in a row, the length of each query's list, and the keys' grades."""
    relevant = unrolled(to_numpy(_in_query_order(relevant, "relevant"), "relevant"))
    if is_nested(relevant):
        if grades is not None and any(isinstance(each, Mapping | set | frozenset) for each in relevant):
            raise InvalidArgument("with grades, each query's relevant items must be a list, in their order", "grades")
        if any(isinstance(each, Mapping) for each in relevant):
            relevant = [each if isinstance(each, Mapping) else list(each) for each in relevant]
            grades = [list(each.values()) if isinstance(each, Mapping) else [1] * len(each) for each in relevant]
            relevant = list(map(list, relevant))
    keys, lengths = as_lists(relevant, "relevant")
    if grades is None:
        return keys, lengths, None
    grades = unrolled(to_numpy(grades, "grades"))
    rows = grades if is_nested(grades) else np.atleast_2d(as_numbers(grades, "grades"))
    values = [as_numbers(each, f"grades[{i}]").ravel() for i, each in enumerate(rows)]
    if list(map(len, values)) != ([len(keys)] if lengths is None else lengths.tolist()):
        raise InvalidArgument("grades must have the shape of relevant: a grade for each item of each list", "grades")
    return keys, lengths, np.concatenate(values or [np.empty(0)])


def _put_bootstrap(message: evaluation_pb2.Bootstrap, samples: int, confidence: float, seed: int) -> None:
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**64:
        raise InvalidArgument(f"seed is {seed!r}; it must be a whole number from 0 to 2**64 - 1", "seed")
    message.samples, message.confidence = whole_number(samples, "bootstrap"), as_real(confidence, "confidence")
    message.seed = seed


def _put_candidates(packer: Packer, request: evaluation_pb2.EvaluateRequest, side: str, sets: Any) -> None:
    """Add a side's candidates: one set of them, or a mapping from relation to set."""
    for relation, entities in as_candidate_sets(sets):
        message = request.candidates.add(side=enum_code(evaluation_pb2.Side, side, "side", "both"))
        pack_keys(packer, message.entities, entities, "candidates")
        if relation is not None:
            put_keys(packer, message.relation, relation, "candidates")
