"""Labels from a request, left as the bytes they came in.

As Python strings, millions of labels would take 80 bytes each, and making and freeing them would hold the GIL.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

SPAN = np.dtype([("start", np.int64), ("stop", np.int64)])
_SHOWN_BYTES = 1 << 12


@dataclass(frozen=True)
class Texts:
    """Stands in for an object array of labels. Each element of `spans` says where a label lies in `data`."""

    data: NDArray[np.uint8]
    spans: NDArray[np.void]
    dtype = np.dtype(object)

    @staticmethod
    def of(texts: Sequence[str]) -> "Texts":
        encoded = [text.encode() for text in texts]
        ends = list(itertools.accumulate(map(len, encoded), initial=0))
        spans = np.empty(len(encoded), SPAN)
        spans["start"], spans["stop"] = ends[:-1], ends[1:]
        return Texts(np.frombuffer(b"".join(encoded), np.uint8), spans)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spans.shape

    @property
    def ndim(self) -> int:
        return self.spans.ndim

    @property
    def size(self) -> int:
        return self.spans.size

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: Any) -> Any:
        """Several labels as `Texts`, or one as a string for a message, and therefore cut short if it is very long."""
        spans = self.spans[index]
        if isinstance(spans, np.ndarray):
            return Texts(self.data, spans)
        start, stop = spans.item()
        return self._decode(start, min(stop, start + _SHOWN_BYTES))

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def lengths(self) -> NDArray[np.int64]:
        """The length of each label in bytes."""
        lengths: NDArray[np.int64] = self.spans["stop"] - self.spans["start"]
        return lengths

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[np.object_]:
        texts = itertools.starmap(self._decode, self.spans.ravel().tolist())
        return np.fromiter(texts, object, self.size).reshape(self.shape)

    def reshape(self, *shape: Any) -> "Texts":
        return Texts(self.data, self.spans.reshape(*shape))

    def _decode(self, start: int, stop: int) -> str:
        return str(self.data.data[start:stop], "utf-8", "replace")
