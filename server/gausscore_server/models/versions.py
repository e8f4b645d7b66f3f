"""A model's version: a hash of its content alone, so that equal content has one version however it was reached."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from gausscore_server.kernels.cpu.xxh3 import BLOCK_BYTES, Summary, hexdigest
from gausscore_server.ops.gaussians import Array

if TYPE_CHECKING:
    from gausscore_server.models.model import Catalogue


class Hasher:
    """Hashes the versions of one model in turn, and keeps the summaries of the large parts that they share."""

    def __init__(self) -> None:
        self._summaries: dict[str, tuple[object, Summary]] = {}

    def version(self, catalogue: "Catalogue") -> str:
        settings = catalogue.settings
        scoring = [settings.similarity, bool(settings.exact), float(settings.scale), bool(settings.inverse_relations)]
        if catalogue.format == 1:
            return self._format_1(catalogue, scoring)[:24]
        self._summaries = {}
        return _format_2(catalogue, scoring)[:24]

    def _format_1(self, catalogue: "Catalogue", scoring: list[object]) -> str:
        """One stream: the settings and all sizes, the known triples, the digests of the pages, and the labels."""
        counts, known = [catalogue.entities.count, catalogue.relations.count], catalogue.known
        sizes = [len(counts), 3 * len(known)]
        # Each part has a name, a value that tells its content from any other, and the arrays that it consists of.
        parts: list[tuple[str, object, Iterable[Array]]] = [("known", known.digest, known.blocks())]
        for table, stats in sorted(catalogue.page_stats.items()):
            sizes.append(stats.digests.size)
            parts.append((table, None, [stats.digests]))
        for each in (catalogue.entities, catalogue.relations):
            if labels := each.labels:
                sizes += [len(labels) + 1, sum(map(len, labels.byte_blocks()))]
                for name, (base, added) in (("offsets", labels.offset_blocks()), ("bytes", labels.byte_blocks())):
                    parts += [(f"{each.noun} {name}", labels.base_digest, [base]), ("added", None, [added])]
            else:
                sizes += [0, 0]
        header = json.dumps([scoring, sizes]).encode() + np.array(counts, np.int64).tobytes()
        summaries = [Summary.of(np.frombuffer(header, np.uint8), 0)]
        for part in parts:
            summaries.append(self._summary(*part, sum(summary.size for summary in summaries)))
        return hexdigest(summaries)

    def _summary(self, name: str, content: object, arrays: Iterable[Array], position: int) -> Summary:
        """A part's summary serves again if its content, and its place within a block, are the same."""
        key, (kept_key, summary) = (content, position % BLOCK_BYTES), self._summaries.get(name, (None, None))
        if summary is None or content is None or key != kept_key:
            pieces = []
            for array in arrays:
                pieces.append(Summary.of(array, position))
                position += array.nbytes
            summary = pieces[0] if len(pieces) == 1 else Summary.join(pieces)
            self._summaries[name] = key, summary
        return summary


def summary_bytes(catalogue: "Catalogue") -> int:
    """The most memory that summarising the whole stream of format 1 takes."""
    labels = sum(each.labels.nbytes for each in (catalogue.entities, catalogue.relations) if each.labels)
    return (2 * 24 * len(catalogue.known) + labels) // 16


def _format_2(catalogue: "Catalogue", scoring: list[object]) -> str:
    """The digests that each part of the model keeps up to date as it changes."""
    vocabularies = [
        [each.count, each.labels.digest if each.labels else None, each.removed_digest]
        for each in (catalogue.entities, catalogue.relations)
    ]
    state = xxhash.xxh3_128(
        json.dumps([2, scoring, vocabularies, catalogue.known.digest, catalogue.tags.digest]).encode()
    )
    for _, stats in sorted(catalogue.page_stats.items()):
        state.update(stats.digests.data)
    return state.hexdigest()
