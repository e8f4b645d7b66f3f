"""Converting the responses about resident models into the results that callers get."""

import dataclasses
from typing import Any

import numpy as np

from gausscore._tags import read_tags
from gausscore.gaussian import Gaussian
from gausscore.results import Group, Intervals, LabelIds, ModelContents, ModelInfo, Report, SideMetrics, TopK
from gausscore.v1 import evaluation_pb2, model_service_pb2, query_service_pb2, scoring_pb2, tensor_pb2
from gausscore.v1.codec import Array, Buffer, unpack
from gausscore.v1.messages import enum_name, read_metrics


def read_label_ids(response: query_service_pb2.LookUpResponse, buffer: Buffer) -> LabelIds:
    entities, relations = read_array(response.entities, buffer), read_array(response.relations, buffer)
    return LabelIds(entities, relations, response.version, response.near_entities[:], response.near_relations[:])


def read_array(tensor: tensor_pb2.Tensor, buffer: Buffer) -> Array:
    """A writable array."""
    array = unpack(tensor, buffer, "response")
    return array if array.flags.writeable else array.copy()


def read_lists(tensor: tensor_pb2.Tensor, lengths: list[int], buffer: Buffer) -> list[Array]:
    values, lists, start = read_array(tensor, buffer), [], 0
    for length in lengths:
        lists.append(values[start : (start := start + length)])
    return lists


def read_top_k(response: query_service_pb2.TopKResponse, buffer: Buffer) -> TopK:
    lengths = read_array(response.lengths, buffer).tolist()
    ids, scores = read_lists(response.ids, lengths, buffer), read_lists(response.scores, lengths, buffer)
    labels = read_lists(response.labels, lengths, buffer) if response.HasField("labels") else None
    return TopK(ids, scores, labels, response.version)


def read_gaussian(message: tensor_pb2.Gaussians, buffer: Buffer) -> Gaussian:
    name = message.WhichOneof("spread") or "variance"
    return Gaussian(read_array(message.mean, buffer), **{name: read_array(getattr(message, name), buffer)})


def _read_settings(message: model_service_pb2.ModelSettings) -> dict[str, Any]:
    return {
        "similarity": enum_name(scoring_pb2.Similarity, message.similarity, "similarity"),
        **{name: getattr(message, name) for name in ("exact", "scale", "inverse_relations")},
    }


def read_info(message: model_service_pb2.ModelInfo) -> ModelInfo:
    values = {field.name: getattr(message, field.name, None) for field in dataclasses.fields(ModelInfo)}
    storage = enum_name(model_service_pb2.Storage, message.storage, "storage")
    values["tags"] = dict(sorted(message.tags.items()))
    return ModelInfo(**{**values, **_read_settings(message.settings), "storage": storage})


def read_contents(message: model_service_pb2.ModelContents, buffer: Buffer) -> ModelContents:
    def labels(name: Any) -> Any:
        return read_array(getattr(message, name), buffer).tolist() if message.HasField(name) else None

    return ModelContents(
        entities=read_gaussian(message.entities, buffer),
        relations=read_gaussian(message.relations, buffer) if message.HasField("relations") else None,
        entity_labels=labels("entity_labels"),
        relation_labels=labels("relation_labels"),
        known=read_array(message.known, buffer) if message.HasField("known") else None,
        tags=read_tags(message.tags, buffer) or None,
        removed=read_array(message.removed, buffer) if message.HasField("removed") else None,
        **_read_settings(message.settings),
    )


def read_report(message: evaluation_pb2.Report, buffer: Buffer, triples: Array) -> Report:
    skipped = read_array(message.skipped, buffer)
    sides = {side: _read_side(message, side, buffer) for side in message.metrics}
    return Report(
        both=sides["both"],
        head=sides.get("head"),
        tail=sides.get("tail"),
        relation=sides.get("relation"),
        version=message.version,
        known={source: message.known[source] for source in ("model", "caller", "evaluated")},
        triples=np.delete(triples.reshape(-1, 3), skipped, axis=0),
        skipped=skipped,
        skipped_known=message.skipped_known,
        by_relation={group.name: _read_group(group) for group in message.by_relation},
        by_relation_type={group.name: _read_group(group) for group in message.by_relation_type},
    )


def _read_side(message: evaluation_pb2.Report, side: str, buffer: Buffer) -> SideMetrics:
    pooled = [message.ranks[name] for name in sorted(message.ranks) if side in (name, "both")]
    ranks, candidates, optimistic, pessimistic = (
        np.concatenate([read_array(getattr(each, name), buffer) for each in pooled])
        for name in ("ranks", "candidates", "optimistic", "pessimistic")
    )
    return SideMetrics(
        **{**vars(read_metrics(message.metrics[side])), "ranks": ranks, "candidates": candidates},
        optimistic_ranks=optimistic,
        pessimistic_ranks=pessimistic,
        intervals=_read_intervals(message.intervals[side]) if side in message.intervals else None,
    )


def _read_intervals(message: evaluation_pb2.Intervals) -> Intervals:
    return Intervals(
        (message.mrr.low, message.mrr.high),
        (message.mean_rank.low, message.mean_rank.high),
        {k: (interval.low, interval.high) for k, interval in sorted(message.hits.items())},
    )


def _read_group(message: evaluation_pb2.Group) -> Group:
    sides = {side: read_metrics(metrics) for side, metrics in message.metrics.items()}
    return Group(sides["both"], sides.get("head"), sides.get("tail"), message.relation_type, sides.get("relation"))
