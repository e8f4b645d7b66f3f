"""Fields that several requests share, decoded and checked."""

import numpy as np
from numpy.typing import DTypeLike

from gausscore.errors import InvalidArgument
from gausscore.v1 import tensor_pb2
from gausscore.v1.codec import Array, Buffer, unpack
from gausscore_server.ops.gaussians import Gaussians, check_gaussians
from gausscore_server.rpc.handlers.labels import read_keys


def spread_name(message: tensor_pb2.Gaussians, field: str) -> str:
    name = message.WhichOneof("spread")
    if name is None:
        raise InvalidArgument(f"{field} needs a mean and one of variance, log_variance and std", field)
    return name


def read_gaussians(
    message: tensor_pb2.Gaussians, buffer: Buffer, field: str, dtype: DTypeLike = np.float32
) -> Gaussians:
    name = spread_name(message, field)
    mean, spread = (unpack(getattr(message, part), buffer, f"{field}.{part}") for part in ("mean", name))
    return check_gaussians(mean, spread, name, dtype, field)


def read_selection(tensor: tensor_pb2.Tensor, buffer: Buffer, field: str) -> Array:
    """Keys that select some rows of a table. Booleans travel as bytes, so a mask would pass for the ids 0 and 1."""
    keys = read_keys(tensor, buffer, field)
    if keys.dtype == np.uint8 and keys.size > 1 and keys.max() <= 1:
        problem = f"{field} holds only 0 and 1 as uint8, like a mask; send the ids that it selects, as int64"
        raise InvalidArgument(problem, field)
    return keys
