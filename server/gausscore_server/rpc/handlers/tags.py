"""Tags on their way into and out of messages."""

from collections.abc import Callable, Sequence

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.v1 import model_service_pb2 as pb
from gausscore.v1.codec import Array, Packer
from gausscore.v1.tensor_pb2 import Tensor
from gausscore_server.models.labels import Labels
from gausscore_server.models.tags import TagKeys, Tags
from gausscore_server.rpc.handlers.labels import put_labels

_MOST_PARTS = 1024
_TENSORS = ("names", "lengths", "keys")


def tag_tensors(messages: Sequence[pb.Tags], field: str) -> dict[str, Tensor]:
    """The tensors of some tags, each under the name that an error would give it."""
    if len(messages) > _MOST_PARTS:
        raise InvalidArgument(f"{field} can come in at most {_MOST_PARTS} parts; join some", field)
    return {f"{field}[{i}].{name}": getattr(each, name) for i, each in enumerate(messages) for name in _TENSORS}


def read_tags(messages: Sequence[pb.Tags], field: str, read: Callable[[Tensor, str], Array]) -> list[TagKeys]:
    """`read` decodes one of their tensors, given with its name in `tag_tensors`."""
    arrays = [read(tensor, name) for name, tensor in tag_tensors(messages, field).items()]
    return [TagKeys(field, *arrays[i : i + len(_TENSORS)]) for i in range(0, len(arrays), len(_TENSORS))]


def put_tags(packer: Packer, message: pb.Tags, tags: Tags) -> None:
    """Fill `message` with all tags, by name. Their members are listed as they are sent."""
    names = sorted(tags)
    put_labels(packer, message.names, Labels.of(names, "tags"))
    packer.put(message.lengths, lengths := np.array([len(tags[name]) for name in names], np.int64))
    packer.put_blocks(message.keys, np.int64, (int(lengths.sum()),), tags.member_blocks(names))
