"""A change as bytes, as a journal stores it."""

import numpy as np
import pytest
from pyroaring import FrozenBitMap

from gausscore.errors import InvalidArgument
from gausscore_server.models.change import Change, NewRows
from gausscore_server.models.labels import Labels


def test_a_change_comes_back_from_its_bytes_and_a_cut_one_is_refused():
    rows = NewRows(np.array([7, 2]), *np.arange(12, dtype=np.float32).reshape(2, 2, 3))
    tag, untag = {"é": FrozenBitMap([1, 7]), "new": FrozenBitMap()}, {"gone": None, "é": FrozenBitMap([2])}
    labels, known = Labels.of(["seven"], "labels").base, np.array([[7, 0, 1]], np.int32)
    data = bytes(Change({"entities": rows}, {"entities": labels}, known, FrozenBitMap([4]), tag, untag).to_bytes())
    change = Change.from_bytes(data)
    assert (change.removed, change.tag, change.untag) == (FrozenBitMap([4]), tag, untag)
    assert all(map(np.array_equal, (*change.rows["entities"], change.known), (*rows, known)))
    assert change.labels["entities"].data.tobytes() == b"seven"
    with pytest.raises(InvalidArgument, match="not a whole"):
        Change.from_bytes(data[:-1])
