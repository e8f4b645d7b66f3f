"""A filter on a model's tags, and the entities that pass it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice

from pyroaring import AbstractBitMap, BitMap, FrozenBitMap

from gausscore.errors import InvalidArgument, quote
from gausscore_server.kernels.masks import Mask
from gausscore_server.models.id_sets import id_blocks
from gausscore_server.models.labels import Labels

MAX_FILTER_TAGS = 1024
_COMPARED_TAGS = 1024  # for a suggestion, which is made on the event loop


@dataclass(frozen=True)
class Filter:
    """An entity passes if it has a tag of each group in `all_of`, and no tag in `none_of`. Both are sorted."""

    all_of: tuple[tuple[str, ...], ...]
    none_of: tuple[str, ...]

    @staticmethod
    def of(where: Iterable[Iterable[str]], where_not: Iterable[str]) -> "Filter":
        """Filters that differ only in the order of their tags are equal."""
        groups = {tuple(sorted(set(group))) for group in where}
        return Filter(tuple(sorted(groups)), tuple(sorted(set(where_not))))

    def sets(self, tags: Mapping[str, FrozenBitMap]) -> dict[str, FrozenBitMap]:
        """The members of each tag that it names. An unknown tag is an error."""
        named = [("where", name) for group in self.all_of for name in group]
        named += [("where_not", name) for name in self.none_of]
        for field, name in named:
            if name not in tags:
                raise InvalidArgument(f"{field} has {quote(name)}, {_unknown_tag(name, tags)}", field)
        return {name: tags[name] for _, name in named}

    def passing(self, sets: Mapping[str, FrozenBitMap], count: int) -> BitMap:
        """The ids below `count` that pass. It takes one tag at a time, as each operation holds the GIL."""
        passing = BitMap()
        passing.add_range(0, count)
        for group in self.all_of:
            either = BitMap()
            for name in group:
                either |= sets[name]
            passing &= either
        for name in self.none_of:
            passing -= sets[name]
        return passing


def _unknown_tag(name: str, tags: Mapping[str, FrozenBitMap]) -> str:
    if not tags:
        return "but the model has no tags"
    near = Labels.of(islice(tags, _COMPARED_TAGS), "tags").near(name, _COMPARED_TAGS)
    return "which is no tag of the model" + (f"; did you mean {quote(near[0])}?" if near else "")


def updated_mask(mask: Mask, old: AbstractBitMap, new: AbstractBitMap, count: int) -> Mask:
    """The mask of the ids `new` among `count` rows, from the mask of `old`. Only the ids that differ are visited."""
    for ids, value in ((old - new, False), (new - old, True)):
        mask = mask.resized(count, False) if value else mask
        for block in id_blocks(FrozenBitMap(ids)):
            mask = mask.assign(block, value)
    return mask
