"""The values of a pickled PyKEEN representation, worked out with NumPy from its stored weights.

Only classes and functions of PyKEEN and torch that are listed here are understood. Any other is refused by name.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gausscore.errors import InvalidArgument, quote
from gausscore_server.formats.tensors.checkpoint import Checkpoint, Stub
from gausscore_server.models.tensor_file import Sliceable
from gausscore_server.ops.gaussians import Array


def _normalize(x: Array, p: float = 2.0, dim: int = -1, eps: float = 1e-12) -> Array:
    return np.asarray(x / np.maximum(np.linalg.norm(x, p, _last_axis(dim), keepdims=True), eps))


def _softmax(x: Array, dim: int | None = None) -> Array:
    return _normalize(np.exp(x - x.max(_last_axis(dim), keepdims=True)), p=1)


def _softplus(x: Array, beta: float = 1.0, threshold: float = 20.0) -> Array:
    return np.where(x * beta > threshold, x, np.logaddexp(0, x * beta) / beta)


def _last_axis(dim: int | None) -> int:
    if dim != -1:
        raise InvalidArgument(f"a normalizer with dim={dim}, whose result depends on the shape of PyKEEN's batch")
    return -1


# By the name of the torch function. Its module has the same name in other letter case, with the same options.
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "normalize": lambda x, dim=1, **options: _normalize(x, dim=dim, **options),
    "softmax": _softmax,
    "softplus": _softplus,
    "clamp": lambda x, min=None, max=None: np.clip(x, min, max),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "exp": np.exp,
    "abs": np.abs,
    "square": np.square,
    "identity": lambda x: x,
    "dropout": lambda x: x,  # it acts only during training
}


def class_name(value: object) -> str:
    """The full name of the class or the function that a stub stands for."""
    return f"{getattr(value, 'module', 'builtins')}.{getattr(value, 'name', type(value).__name__)}"


def pykeen_class(value: object) -> str | None:
    """The name of a value's class, if PyKEEN defines it. Any other class may compute in a way of its own."""
    return value.name if isinstance(value, Stub) and value.module.startswith("pykeen.") else None


class Representations:
    """Reads a checkpoint's representations. A refusal's text is a noun phrase for what could not be computed."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def values(self, representation: Stub) -> Sliceable:
        """What `representation()` gives in evaluation mode. A plain embedding stays in the file until it is sliced."""
        with np.errstate(all="ignore"):  # a value that is not finite is refused later, with its place
            values, normalizer = self._plain(representation), representation.member("normalizer")
            return values if normalizer is None else self._apply(normalizer, _loaded(values))

    def _plain(self, representation: Stub) -> Sliceable:
        """The values before the normalizer, which some of PyKEEN's classes take from those that they wrap."""
        kind, member = pykeen_class(representation), representation.member
        if kind and len(member("shape")) != 1:
            raise InvalidArgument(f"a representation of shape {member('shape')}, which is no vector")
        if kind == "Embedding" and not member("is_complex"):
            return self._tensor(member("_embeddings").member("weight"))
        if kind == "SubsetRepresentation":
            return self._plain(member("base"))[: member("max_id")]
        if kind == "LowRankRepresentation":
            return np.asarray(_loaded(self.values(member("weight"))) @ _loaded(self.values(member("base"))))
        if kind == "TransformedRepresentation":
            return self._apply(member("transformation"), _loaded(self.values(member("base"))))
        if kind == "CombinedRepresentation" and pykeen_class(member("combination")) == "ConcatCombination":
            parts = [_loaded(self._plain(base)) for base in member("base").children().values()]
            return np.concatenate(parts, _last_axis(member("combination").member("dim")))
        if kind in ("PartitionRepresentation", "BackfillRepresentation", "MultiBackfillRepresentation"):
            parts = [_loaded(self.values(base)) for base in member("bases").children().values()]
            part, row = self._tensor(member("assignment"))[:].astype(np.int64).T
            return np.asarray(np.concatenate(parts)[np.cumsum([0, *map(len, parts)])[part] + row])
        raise InvalidArgument(f"a {quote(class_name(representation))}")

    def _apply(self, function: Any, x: Array) -> Array:
        """Apply a pickled torch module, a torch function, or a `functools.partial` of one."""
        options: dict[str, Any] = {}
        if class_name(function) == "functools.partial" and not function.state[1]:
            function, options = function.state[0], function.state[2] or {}
        name = class_name(function)
        if name == "builtins.getattr" and class_name(function.arguments[0]).startswith("torch._C."):
            name = f"torch.{function.arguments[1]}"  # how functions such as torch.exp are pickled
        kind = name.rpartition(".")[2].lower() if name.startswith("torch.") else None
        if kind == "sequential":
            for layer in function.children().values():
                x = self._apply(layer, x)
            return x
        if kind == "linear":
            weight, bias = function.member("weight"), function.member("bias")
            return np.asarray(x @ _loaded(self._tensor(weight)).T + (_loaded(self._tensor(bias)) if bias else 0))
        if kind not in _FUNCTIONS:
            raise InvalidArgument(f"the function {quote(name)}")
        if name.startswith("torch.nn.modules."):
            options = {key: function.state[key] for key in ("beta", "threshold", "dim") if key in function.state}
        return _FUNCTIONS[kind](x, **options)

    def _tensor(self, value: Any) -> Sliceable:
        if (tensor := self._checkpoint.tensor(value)) is None:
            raise InvalidArgument("a weight that is no dense tensor of real numbers")
        return tensor


def _loaded(values: Sliceable) -> Array:
    return values[:].astype(np.float64 if values.dtype == np.float64 else np.float32, copy=False)
