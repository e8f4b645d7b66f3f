"""Encoding in buckets gives each text one code, as a single table would."""

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from gausscore_server.formats.tabular import distinct


@given(st.lists(st.lists(st.text("abé", max_size=3), max_size=12), max_size=4))
def test_the_codes_lead_back_to_the_cells_and_no_text_repeats(pieces):
    texts, codes = distinct.encode([pa.array(["sliced away", *piece], pa.string())[1:] for piece in pieces])
    cells = [cell for piece in pieces for cell in piece]
    assert texts.take(codes).to_pylist() == cells
    assert sorted(texts.to_pylist()) == sorted(set(cells))
