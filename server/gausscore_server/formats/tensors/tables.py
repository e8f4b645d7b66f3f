"""A model's tables, chosen by name from the tensors in a user's files."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gausscore.errors import InvalidArgument, quote
from gausscore.gaussian import Gaussian
from gausscore_server.formats.tensors.files import FileError, FileTensor, read_tensors
from gausscore_server.formats.tensors.strided import LazyTensor
from gausscore_server.models.tensor_file import Sliceable
from gausscore_server.ops.gaussians import Array, to_variance

_TABLES = {"entity": "entities", "relation": "relations"}
_SPREADS = ("variance", "log_variance", "std")
_MOST_LISTED = 40


@dataclass(frozen=True)
class Tables:
    """The tensors chosen for each role, such as "entity_mean" or "relation_std", and notes on how they were chosen."""

    chosen: dict[str, FileTensor]
    notes: list[str]

    def tensors(self) -> dict[str, Sliceable]:
        """The means and variances, under the names that a model file gives them."""
        tensors: dict[str, Sliceable] = {}
        for role, tensor in self.chosen.items():
            noun, _, part = role.partition("_")
            if part in ("mean", "variance"):
                tensors[role] = tensor
            else:
                tensors[f"{noun}_variance"] = _variances(tensor, _TABLES[noun], part)
        return tensors

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Give an error about a table's shape or values the file and the tensor that it came from."""
        try:
            yield
        except FileError:
            raise
        except InvalidArgument as error:
            raise self._explain(error) from None

    def _explain(self, error: InvalidArgument) -> InvalidArgument:
        table, _, part = (error.field or "").partition(".")
        roles = [role for role in self.chosen if _TABLES[role.partition("_")[0]] == table]
        if not roles:
            paths = dict.fromkeys(str(tensor.path) for tensor in self.chosen.values())
            return InvalidArgument(f"cannot import {', '.join(paths)}: {error}")
        role = roles[0] if part in ("", "mean") else roles[1]
        tensor, advice = self.chosen[role], ""
        if part == "variance" and error.index and tensor[error.index[0] : error.index[0] + 1].min() < 0:
            advice = f"; if these are log-variances, name them with {_option(role.replace('_', '_log_', 1))}"
        return InvalidArgument(f"{tensor.path}, tensor {quote(tensor.name)}: {error}{advice}")


def _variances(spread: FileTensor, table: str, name: str) -> LazyTensor:
    """Log-variances or standard deviations, converted as they are read."""
    from gausscore_server.models.building import Column  # importing it loads kernels

    column = Column(table, name, spread.dtype, spread.shape)

    def read(rows: slice) -> Array:
        return to_variance(spread[rows], column.name, column.stored_dtype, column.field, rows.start or 0)

    return LazyTensor(column.stored_dtype, column.shape, read)


@contextlib.contextmanager
def open_tables(paths: Sequence[Path], names: Mapping[str, str]) -> Iterator[Tables]:
    """The tables among the tensors of some files, which can be read until the context ends.

    `names` gives, for some roles, the name of a tensor or the path of a file that holds just one. Any other role goes
    to the tensor of its own name.
    """
    with contextlib.ExitStack() as files:
        found = [each for path in paths for each in read_tensors(path, files.enter_context(path.open("rb")))]
        tables = Tables({}, [])
        for noun in _TABLES:
            if noun == "entity" or any(role in names or _matches(found, role) for role in _roles(noun)):
                for role in (f"{noun}_mean", _spread_role(noun, found, names)):
                    tables.chosen[role] = _choose(role, names.get(role, role), found, paths, tables.notes)
        used = {id(tensor) for tensor in tables.chosen.values()}
        if unused := [tensor for tensor in found if id(tensor) not in used]:
            tables.notes.append(f"left out {_listed(unused, 5)}")
        yield tables


def read_gaussians(path: Path, noun: str) -> Gaussian:
    """(n, d) Gaussians from a file's tensors `mean` and `variance`, `log_variance` or `std`, perhaps after `noun`_."""
    with path.open("rb") as file:
        found = read_tensors(path, file)
        named = {part: _matches(found, f"{noun}_{part}") or _matches(found, part) for part in ("mean", *_SPREADS)}
        parts = {part: tensors[0] for part, tensors in named.items() if len(tensors) == 1 and tensors[0].shape}
        if len(parts) != 2 or "mean" not in parts or len(parts["mean"].shape) != 2:
            raise InvalidArgument(
                f"{path} must have a tensor named mean, of shape (n, d), and one named variance, log_variance or std;"
                f" its tensors are {_listed(found, _MOST_LISTED) or 'none'}"
            )
        return Gaussian(**{part: np.array(tensor[0 : tensor.shape[0]]) for part, tensor in parts.items()})


def _roles(noun: str) -> list[str]:
    return [f"{noun}_{part}" for part in ("mean", *_SPREADS)]


def _spread_role(noun: str, found: list[FileTensor], names: Mapping[str, str]) -> str:
    """The form in which a table's spread comes: the one that an option names, or else the first that a tensor has."""
    roles = _roles(noun)[1:]
    named = [role for role in roles if role in names]
    if len(named) > 1:
        raise InvalidArgument(f"{' and '.join(map(_option, named))} both name the {noun} spread; give only one")
    return (named or [role for role in roles if _matches(found, role)] or roles)[0]


def _choose(role: str, name: str, found: list[FileTensor], paths: Sequence[Path], notes: list[str]) -> FileTensor:
    matches = _matches(found, name)
    if len(matches) == 1:
        if matches[0].name not in (name, Path(name).stem, name.rpartition(":")[2]):
            notes.append(f"took the tensor {matches[0].name!r} for {quote(name)}")
        return matches[0]
    source = ", ".join(map(str, paths))
    if matches:
        raise InvalidArgument(
            f"cannot import {source}: {quote(name)} could be {_listed(matches, _MOST_LISTED)};"
            f" give {_option(role)} a full name, as NAME or as FILE:NAME"
        )
    options = [role] if role.endswith("mean") or name != role else _roles(role.partition("_")[0])[1:]
    raise InvalidArgument(
        f"cannot import {source}: there is no tensor of numbers named {name[:200]};"
        f" choose with {' or '.join(map(_option, options))}. The tensors are {_listed(found, _MOST_LISTED) or 'none'}"
    )


def _matches(found: list[FileTensor], name: str) -> list[FileTensor]:
    """The tensors that a name means, as a whole name, a file, or the end of a name whose ".weight" may be left out."""
    endings = f".{name}", f".{name}.weight"
    return (
        [tensor for tensor in found if name in (tensor.name, f"{tensor.path}:{tensor.name}")]
        or [tensor for tensor in found if Path(name) in (tensor.path, Path(tensor.path.name))]
        or [tensor for tensor in found if f".{tensor.name}".endswith(endings)]
    )


def _listed(tensors: list[FileTensor], most: int) -> str:
    """Names and shapes. Where there are too many, matrices come first, as they are the likely tables."""
    shown = tensors if len(tensors) <= most else sorted(tensors, key=lambda tensor: len(tensor.shape) != 2)[:most]
    text = ", ".join(f"{tensor.name[:200]!r} {tensor.shape[:8]}" for tensor in shown)
    return text if len(tensors) <= most else f"{text} and {len(tensors) - most:,} more"


def _option(role: str) -> str:
    return f"--{role.replace('_', '-')}"
