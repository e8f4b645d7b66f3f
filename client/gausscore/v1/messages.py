"""Conversions that the client and the server share: of enums, counts, metrics and failures."""

import dataclasses
import numbers
import operator
from functools import cache
from typing import Any, TypeVar

from google.protobuf.descriptor import EnumDescriptor

from gausscore import errors
from gausscore.metrics import Metrics
from gausscore.v1 import query_service_pb2, scoring_pb2
from gausscore.v1.codec import Packer

Response = TypeVar("Response")
FAILURE_TRAILER = "gausscore-failure-bin"
_MESSAGE_BYTES = 1000  # gRPC drops a status whose trailers pass a few kilobytes
_TOTALS = [field.name for field in dataclasses.fields(Metrics) if field.compare and field.name != "ties"]
_TOTALS_AT_K = [name for name in _TOTALS if name.endswith("_sums")]


@cache
def enum_codes(enum: EnumDescriptor) -> dict[str, int]:
    """The codes that are set, by their names as users type them: "kl" for SIMILARITY_KL."""
    prefix = enum.values[0].name.removesuffix("UNSPECIFIED")
    return {value.name.removeprefix(prefix).lower(): value.number for value in enum.values if value.number}


def enum_code(enum: Any, name: str, field: str, default: str | None = None) -> Any:
    """The code of a name as users type it. `default` is the name of the unset code."""
    names = ({default: 0} if default else {}) | enum_codes(enum.DESCRIPTOR)
    if not isinstance(name, str) or name not in names:
        raise errors.InvalidArgument(f"{field} is {name!r}; it must be one of {', '.join(names)}", field)
    return names[name]


def enum_name(enum: Any, code: int, field: str, default: str | None = None) -> str:
    """The name of a code. An unset one is an error, unless the field has a default."""
    names = enum_codes(enum.DESCRIPTOR)
    name = next((name for name in names if names[name] == code), None) if code else default
    if name is None:
        raise errors.InvalidArgument(f"{field} is {code or 'unset'}; it must be one of {', '.join(names)}", field)
    return name


def whole_number(value: Any, field: str) -> int:
    """A count of 1 or more, such as k. True is refused, because `bootstrap=True` does not mean one resample."""
    try:
        number = operator.index(value)
    except TypeError:
        number = 0
    if value is True or not 1 <= number < 2**63:
        raise errors.InvalidArgument(f"{field} is {value!r}; it must be a whole number, 1 or more", field)
    return number


def checked_recall(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) <= 1:
        raise errors.InvalidArgument(f"recall is {value!r}; it must be above 0 and at most 1, such as 0.99", "recall")
    return float(value)


def write_metrics(metrics: Metrics) -> scoring_pb2.RankMetrics:
    totals = scoring_pb2.RankTotals(
        ties=enum_code(scoring_pb2.Ties, metrics.ties, "ties"), **{name: getattr(metrics, name) for name in _TOTALS}
    )
    return scoring_pb2.RankMetrics(
        mrr=metrics.mrr,
        mean_rank=metrics.mean_rank,
        hits=metrics.hits,
        adjusted_mean_rank_index=metrics.adjusted_mean_rank_index,
        mean_positive_score=metrics.mean_positive_score,
        mean_negative_score=metrics.mean_negative_score,
        recall=metrics.recall,
        precision=metrics.precision,
        ndcg=metrics.ndcg,
        mrr_at=metrics.mrr_at,
        map=metrics.map,
        totals=totals,
    )


def put_metrics(packer: Packer, response: Response, metrics: Metrics) -> Response:
    """Fill a response's `metrics` and, if there are values for each row, its `ranks`, `candidates` and `per_row`."""
    message: Any = response
    message.metrics.CopyFrom(write_metrics(metrics))
    if metrics.ranks is not None and metrics.candidates is not None:
        packer.put(message.ranks, metrics.ranks)
        packer.put(message.candidates, metrics.candidates)
    for name, values in (metrics.per_row or {}).items():
        packer.put(message.per_row[name], values)
    return response


def read_metrics(message: scoring_pb2.RankMetrics) -> Metrics:
    totals = {name: getattr(message.totals, name) for name in _TOTALS}
    for name in _TOTALS_AT_K:
        totals[name] = {k: totals[name][k] for k in sorted(totals[name])} or None
    if not message.totals.HasField("average_precision_sum"):
        totals["average_precision_sum"] = None
    return Metrics(ties=enum_name(scoring_pb2.Ties, message.totals.ties, "ties"), **totals)


def write_failure(error: errors.Error) -> query_service_pb2.Failure:
    message = str(error).encode(errors="replace")[:_MESSAGE_BYTES].decode(errors="ignore")
    return query_service_pb2.Failure(status=error.status, message=message, field=error.field or "", index=error.index)


def read_failure(failure: query_service_pb2.Failure) -> errors.Error:
    return errors.for_status(failure.status)(failure.message, failure.field or None, tuple(failure.index) or None)
