"""Damaged files give the importers' one-line error, which names the file, or a model; never a traceback."""

import gzip
import io
import os
import random
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.commands import gausscore

torch = pytest.importorskip("torch")

ROUNDS = int(os.environ.get("GAUSSCORE_FUZZ_ROUNDS", "12"))
TABLES = {"entity_mean": np.zeros((3, 2), np.float32), "entity_variance": np.ones((3, 2), np.float32)}
CHECKPOINT = {"epoch": 1, "model": {name: torch.from_numpy(table) for name, table in TABLES.items()}}
WRITERS = {
    "in.npz": lambda path: np.savez(path, **TABLES),
    "in.safetensors": lambda path: save_file(TABLES, path),
    "in.pt": lambda path: torch.save(CHECKPOINT, path),
    "legacy.pt": lambda path: torch.save(CHECKPOINT, path, _use_new_zipfile_serialization=False),
    "entity_mean.npy": lambda path: np.save(path, TABLES["entity_mean"]),
}


def damaged(data, chance):
    """Bytes with a few changed, dropped or cut off. Inside an archive, the damage mostly gets a valid checksum."""
    if data.startswith(b"PK") and chance.random() < 0.7:
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(packed := io.BytesIO(), "w") as new:
            target = chance.choice([old.namelist()[0], chance.choice(old.namelist())])
            for name in old.namelist():
                new.writestr(name, damaged(old.read(name), chance) if name == target else old.read(name))
        return packed.getvalue()
    if data.startswith(b"\x1f\x8b") and chance.random() < 0.7:
        return gzip.compress(damaged(gzip.decompress(data), chance))
    at = chance.randrange(len(data))
    middle = chance.choice([b"", chance.randbytes(1), bytes([data[at] ^ 1]), b"9", b"\xff"])
    return data[:at] + middle + (data[at + 1 :] if chance.random() < 0.9 else b"")


def fuzz(path, out, *arguments):
    chance, whole = random.Random(0), path.read_bytes()
    for _ in range(ROUNDS):
        path.write_bytes(damaged(whole, chance))
        outcome = gausscore("import", *arguments)
        assert out.exists() == (outcome.status == 0)
        assert outcome.status == 0 or str(out.parent) in outcome.error
        assert not list(out.parent.glob(".*"))
        out.unlink(missing_ok=True)
    path.write_bytes(whole)


@pytest.mark.parametrize("name", WRITERS)
def test_damaged_tables(tmp_path, name):
    WRITERS[name](tmp_path / name)
    np.save(tmp_path / "spread.npy", TABLES["entity_variance"])
    spread = ("--entity-std", tmp_path / "spread.npy") if name.endswith(".npy") else ()
    fuzz(tmp_path / name, tmp_path / "out", "tables", tmp_path / name, tmp_path / "out", "--similarity", "kl", *spread)


def test_a_damaged_pykeen_run(tmp_path):
    pytest.importorskip("pykeen")
    from pykeen.models import KG2E
    from pykeen.triples import TriplesFactory

    triples = TriplesFactory.from_labeled_triples(np.array([["a", "r", 'b"'], ['b"', "s", "c"]]))
    torch.save(KG2E(triples_factory=triples, embedding_dim=2, random_seed=0), tmp_path / "trained_model.pkl")
    triples.to_path_binary(tmp_path / "training_triples")
    for path in (tmp_path / "trained_model.pkl", *sorted(tmp_path.glob("*/[en]*.gz"))):
        fuzz(path, tmp_path / "out", "pykeen", tmp_path, tmp_path / "out")
