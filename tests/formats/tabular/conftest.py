"""Files in a scratch folder, and readers for a model that is no more than its labels."""

import numpy as np
import pytest

from gausscore_server.formats.tabular.lookup import Lookup
from gausscore_server.formats.tabular.reader import Layout, Reader


@pytest.fixture
def write(tmp_path):
    def write(content, name="test.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture(scope="session")
def reader_for():
    """Makes a reader from lists of entity and relation labels, from two counts, or with no model from nothing."""

    def reader_for(entities=None, relations=(), **layout):
        if entities is None or isinstance(entities, int):
            return Reader(Layout(**layout), entities and Lookup((entities, relations)))
        tables = [{label: i for i, label in enumerate(labels)} for labels in (entities, relations)]

        def search(labels):
            return tuple(np.array([table.get(label, -1) for label in labels]) for table in tables)

        return Reader(Layout(**layout), Lookup((len(entities), len(relations)), search))

    return reader_for
