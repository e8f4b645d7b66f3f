"""A model's version: a hash of its content alone, so that equal content has one version however it was reached."""

import json
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

if TYPE_CHECKING:
    from gausscore_server.models.model import Catalogue


class Hasher:
    """Hashes the versions of one model in turn, and keeps the work that the next is likely to share."""

    def __init__(self) -> None:
        self._start: tuple[object, xxhash.xxh3_128] = None, xxhash.xxh3_128()

    def version(self, catalogue: "Catalogue") -> str:
        settings = catalogue.settings
        scoring = [settings.similarity, bool(settings.exact), float(settings.scale), bool(settings.inverse_relations)]
        state = self._format_1(catalogue, scoring) if catalogue.format == 1 else _format_2(catalogue, scoring)
        return state.hexdigest()[:24]

    def _format_1(self, catalogue: "Catalogue", scoring: list[object]) -> xxhash.xxh3_128:
        """One stream: the settings and all sizes, the known triples, the digests of the pages, and the labels."""
        counts, known = [catalogue.entities.count, catalogue.relations.count], catalogue.known
        arrays: list[list[Any]] = [[stats.digests] for _, stats in sorted(catalogue.page_stats.items())]
        for labels in (catalogue.entities.labels, catalogue.relations.labels):
            arrays += [labels.offset_blocks(), labels.byte_blocks()] if labels else [[], []]
        sizes = [len(counts), 3 * len(known), *(sum(block.size for block in blocks) for blocks in arrays)]
        header = json.dumps([scoring, sizes]).encode() + np.array(counts, np.int64).tobytes()
        source, state = self._start
        if source != (header, known.digest):
            state = xxhash.xxh3_128(header)
            for triples in known.blocks():
                state.update(triples.data)
            self._start = (header, known.digest), state
        state = state.copy()
        for blocks in arrays:
            for block in blocks:
                state.update(block.data)
        return state


def _format_2(catalogue: "Catalogue", scoring: list[object]) -> xxhash.xxh3_128:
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
    return state
