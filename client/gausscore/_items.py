"""The call that evaluates queries against a resident table of items, described once for both clients."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gausscore._calls import Call, operation
from gausscore._dataframes import to_numpy
from gausscore._inputs import as_lists, as_numbers, is_nested, unrolled
from gausscore._options import as_ks
from gausscore._queries import ModelQueries
from gausscore._requests import pack_keys, put_filter, put_lists, put_queries
from gausscore._tensors import read_ranked_rows
from gausscore.errors import InvalidArgument
from gausscore.metrics import Metrics
from gausscore.v1 import query_service_pb2 as pb
from gausscore.v1 import scoring_pb2
from gausscore.v1.codec import Array, Buffer, Packer
from gausscore.v1.messages import enum_code


class ItemQueries(ModelQueries):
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
