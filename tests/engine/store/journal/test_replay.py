"""Reading a journal back. Every later release must open the fixture whole, so never write it anew."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from gausscore_server import embedded
from gausscore_server.engine.limits import Limits
from gausscore_server.engine.store.budget import MemoryBudget
from gausscore_server.engine.store.disk.folder import Folder
from gausscore_server.engine.store.journal import replay
from gausscore_server.engine.store.journal.history_writer import HistoryWriter
from gausscore_server.engine.store.journal.records import Journal
from gausscore_server.kernels.cpu.backend import CpuBackend
from gausscore_server.ops.steps import complete
from tests.copies import Copy
from tests.graphs import Graph

VERSION = "612c574efcb02274ddc22908"


@pytest.fixture
def shop(tmp_path):
    """A model's file, whose journal has three updates."""
    (history := tmp_path / ".gausscore" / "shop").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("shop.journal"), history / "1.journal")
    return Path(shutil.copy(Path(__file__).with_name("shop.safetensors"), tmp_path))


def load(path):
    return complete(replay.load_whole(path, MemoryBudget(CpuBackend(), Limits())))


def test_a_journal_opens_with_all_that_was_put_in_it(shop):
    with embedded(files={"shop": shop}, device="cpu") as client:
        version, contents = client.model("shop").info().version, client.model("shop").read()
    assert (version, contents.entity_labels, contents.removed.tolist()) == (VERSION, list("abcd"), [0])
    assert contents.entities.mean.tolist() == [[0, 0], [7, 7], [4, 5], [8, 9]]
    assert contents.known.tolist() == [[3, 0, 2]]
    assert {name: ids.tolist() for name, ids in contents.tags.items()} == {"sale": [2, 3]}


def test_a_reader_finds_a_journal_that_is_renamed_as_it_reads(shop, monkeypatch):
    """A rollback has published its file, and gives the journal its number just after the reader has looked."""
    history, records = HistoryWriter(shop), Journal.records
    view = history.adopt(history.look())
    history.prepare((file := shutil.copy(shop, shop.with_name(".new"))).stat(), view.version, view.current[0], 0)
    assert Folder(shop.parent).replace("shop", file, view.file)
    monkeypatch.setattr(Journal, "records", lambda *given: history.settle() and records(*given))
    assert load(shop).version == VERSION


def test_any_run_of_updates_is_read_back_as_the_version_that_it_made(tmp_path, no_folds):
    """Consecutive records are joined into one change, unless they write and remove the same entity."""
    random, plain = np.random.default_rng(0), Copy(Graph.random(entities=60, known=300, labelled=True))
    with embedded(tmp_path, device="cpu") as client:
        model = plain.put(client, "m")
        for number in range(60):
            model = model.update(**plain.change(random))
            assert number % 6 != 5 or load(tmp_path / "m.safetensors").version == model.version
