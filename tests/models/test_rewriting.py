"""The file of a changed model: what it keeps of the earlier file, and that it loads as the same version."""

import contextlib

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from gausscore_server.kernels.cpu.backend import CpuBackend
from gausscore_server.models.change import apply
from gausscore_server.models.file import ModelWriter, load_model, save_model
from gausscore_server.models.model import Settings
from gausscore_server.models.rewriting import rewrite_file
from gausscore_server.models.updating import Update, resolve
from gausscore_server.ops.gaussians import Gaussians
from gausscore_server.ops.steps import complete

BACKEND, COUNT = CpuBackend(), 2048


def _load(path):
    def allocate(builder):
        builder.tables = {name: BACKEND.allocate(*shape) for name, shape in builder.shapes.items()}

    return complete(load_model(path, allocate))


def _rewritten(path, tensors, update, has_source=True):
    """The tensors and the format of a model's file after an update."""
    save_model(path, Settings("kl"), tensors)
    model = _load(path)
    model = complete(apply(model, complete(resolve(model, update)), BACKEND))
    with contextlib.closing(ModelWriter(path)) as writer, path.open("rb") as source:
        complete(rewrite_file(writer, model, source if has_source else None))
        writer.publish()
    assert _load(path).version == model.version
    with safe_open(path, "numpy") as file:
        return load_file(path), file.metadata()["gausscore_format"]


def _tensors(dtype):
    random = np.random.default_rng(0)
    return {"entity_mean": random.normal(size=(COUNT, 2)).astype(dtype), "entity_variance": np.full(COUNT, 0.3, dtype)}


@pytest.mark.parametrize(
    ("dtype", "mean", "variance", "mean_dtype", "variance_width"),
    [
        (np.float16, [0.5, -0.0], [2, 2], np.float16, 1),
        (np.float16, [0.1, 1e6], [2, 4], np.float32, 2),
        (np.float64, [0.1, 0.2], [2, 2], np.float64, 1),
    ],
)
def test_untouched_rows_keep_their_stored_values_in_a_layout_that_widens_only_if_it_must(
    tmp_path, dtype, mean, variance, mean_dtype, variance_width
):
    tensors, ids = _tensors(dtype), np.array([COUNT, 5])
    rows = Gaussians(np.float32([mean] * 2), np.float32([variance] * 2))
    stored, file_format = _rewritten(tmp_path / "m", tensors, Update({"entities": (ids, rows)}, [], True, 0))
    expected = np.concatenate([tensors["entity_mean"], tensors["entity_mean"][:1]]).astype(mean_dtype)
    expected[ids] = rows.mean
    assert (stored["entity_mean"].tobytes(), file_format) == (expected.tobytes(), "1")
    assert stored["entity_variance"].shape == (COUNT + 1, variance_width)
    assert (np.delete(stored["entity_variance"], ids, 0) == dtype(0.3)).all()


@pytest.mark.parametrize("has_source", [True, False])
def test_a_removed_row_s_values_leave_the_file(tmp_path, has_source):
    update = Update({}, [], False, 0, remove=np.array([1500]))
    stored, file_format = _rewritten(tmp_path / "m", _tensors(np.float16), update, has_source)
    assert (file_format, stored["removed"].tolist(), stored["entity_mean"][1500].tolist()) == ("2", [1500], [0, 0])
    assert stored["entity_mean"].dtype == (np.float16 if has_source else np.float32)
