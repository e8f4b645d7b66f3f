"""Copies of a caller's arguments, for work that goes on after the caller has changed them."""

import sys
from typing import Any

from gausscore._dataframes import index_of
from gausscore._inputs import as_gaussian, as_keys, as_known_by_kind, as_labels, as_numbers, as_rows
from gausscore.gaussian import Gaussian
from gausscore.v1.codec import Array


def copy_gaussian(gaussian: Any, field: str) -> Gaussian:
    """A copy on the host, made in one pass."""
    name = as_gaussian(gaussian, field).spread_name

    def copy(values: Any, part: str) -> Array:
        torch = sys.modules.get("torch")
        if torch and isinstance(values, torch.Tensor):
            return as_numbers(values.detach().to("cpu", copy=True), f"{field}.{part}")
        return as_numbers(values, f"{field}.{part}").copy()

    return Gaussian(copy(gaussian.mean, "mean"), **{name: copy(gaussian.spread, name)})


def copy_queries(queries: Any) -> Gaussian | Array | None:
    if queries is None:
        return None
    return copy_gaussian(queries, "queries") if isinstance(queries, Gaussian) else as_keys(queries, "queries").copy()


def copy_labels(labels: Any, field: str) -> Any:
    if index_of(labels) is not None:  # the order of a pandas Series depends on the table's index, which comes later
        return labels.copy()
    return None if labels is None else as_labels(labels, field).copy()


def copy_rows(rows: Any, field: str) -> tuple[Array, Gaussian] | None:
    if rows is None:
        return None
    keys, gaussian = as_rows(rows, field)
    return keys.copy(), copy_gaussian(gaussian, field)


def copy_known(known: Any) -> tuple[Array, ...] | None:
    """A copy of known triples, as one array of ids and one of labels at most; None if there are none."""
    return tuple(part.copy() for part in as_known_by_kind(known)) or None
