"""Fields that several requests share, decoded and checked."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gausscore.errors import InvalidArgument
from gausscore.v1 import tensor_pb2
from gausscore.v1.codec import Array, Buffer, unpack
from gausscore_server.ops.gaussians import Gaussians, check_gaussians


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


def read_optional(message: Any, name: str, buffer: Buffer) -> Array | None:
    return unpack(getattr(message, name), buffer, name) if message.HasField(name) else None
