"""Models that PyKEEN trained and saved, imported and held to PyKEEN's own figures."""

import functools
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import gausscore_server
from tests.commands import gausscore

torch = pytest.importorskip("torch")
pytest.importorskip("pykeen")

from pykeen import nn  # noqa: E402
from pykeen.datasets import Nations  # noqa: E402
from pykeen.evaluation import RankBasedEvaluator  # noqa: E402
from pykeen.models import KG2E, ERModel, TransE  # noqa: E402
from pykeen.pipeline import pipeline  # noqa: E402
from pykeen.triples import CoreTriplesFactory, TriplesFactory  # noqa: E402

AWKWARD = ["NA", "nan", "null", "007", "7", 'say "hi"', "tab\there", "two\nlines", " padded ", "é"]
AWKWARD += ["", " ", "a\rb", "ends\r", "c\r\nd", '"', '"quoted"', "back\\", "x\n3\ty", "\u2028", "#", "long" * 40_000]


def save(folder, model, triples):
    folder.mkdir(exist_ok=True)
    torch.save(model, folder / "trained_model.pkl", pickle_protocol=5)
    triples.to_path_binary(folder / "training_triples")
    return folder


def read_back(folder):
    out = folder / "model.safetensors"
    assert gausscore("import", "pykeen", folder, out).status == 0
    with gausscore_server.embedded(files={"m": out}, device="cpu") as client:
        return client.model("m").read()


@pytest.fixture(scope="module")
def triples():
    rows = [(head, "NA" if i % 2 else "01", AWKWARD[i - 1]) for i, head in enumerate(AWKWARD)]
    return TriplesFactory.from_labeled_triples(np.array(rows, object))


@pytest.fixture
def model(triples):
    return KG2E(triples_factory=triples, embedding_dim=3, random_seed=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("similarity", "exact", "inverse"), [("kl", False, True), ("el", True, False)])
def test_an_imported_model_gives_pykeens_metrics(tmp_path, similarity, exact, inverse):
    graph = Nations(create_inverse_triples=inverse)
    result = pipeline(
        dataset=graph,
        model="KG2E",
        model_kwargs={"embedding_dim": 8, "dist_similarity": similarity, "dist_similarity_kwargs": {"exact": exact}},
        optimizer_kwargs={"lr": 0.05},
        training_kwargs={"num_epochs": 2, "batch_size": 1024, "use_tqdm": False},
        evaluation_kwargs={"batch_size": 256, "use_tqdm": False},
        random_seed=1,
        device="cpu",
    )
    result.save_to_directory(tmp_path / "run")
    for name, part in (("test", graph.testing), ("valid", graph.validation)):
        np.savetxt(tmp_path / name, part.triples, "%s", "\t")

    out = tmp_path / "nations.safetensors"
    written = gausscore("import", "pykeen", tmp_path / "run", out, "--json").json
    report = gausscore("evaluate", out, "--test", tmp_path / "test", "--known", tmp_path / "valid", "--json").json

    assert (written["relations"], written["known_triples"], written["inverse_relations"]) == (55, 1592, inverse)
    for side in ("head", "tail", "both"):
        ours = {"inverse_harmonic_mean_rank": report[side]["mrr"], "arithmetic_mean_rank": report[side]["mean_rank"]}
        ours |= {f"hits_at_{k}": share for k, share in report[side]["hits"].items()}
        assert ours == pytest.approx({name: result.get_metric(f"{side}.realistic.{name}") for name in ours}, rel=1e-5)


def test_labels_weights_and_training_triples_arrive_intact(tmp_path, model, triples):
    contents = read_back(save(tmp_path, model, triples))
    assert contents.entity_labels == sorted(AWKWARD)
    assert contents.relation_labels == ["01", "NA"]
    assert sorted(contents.known.tolist()) == sorted(triples.mapped_triples.tolist())
    assert np.array_equal(contents.entities.mean, model.entity_representations[0]().detach())
    assert np.array_equal(contents.relations.spread, model.relation_representations[1]().detach())


def test_a_model_saved_from_a_gpu_in_half_precision_by_columns_without_labels_imports(tmp_path, monkeypatch):
    triples = CoreTriplesFactory.create(torch.tensor([[0, 0, 1], [2, 1, 3]]))
    model = KG2E(triples_factory=triples, embedding_dim=3, random_seed=0).half()
    weight = model.entity_representations[0]._embeddings.weight
    weight.data = weight.data.T.contiguous().T
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")  # all that a GPU changes in the file
    save(tmp_path, model, triples)
    with zipfile.ZipFile(tmp_path / "trained_model.pkl") as archive:
        assert b"cuda:0" in archive.read(archive.namelist()[0])

    contents = read_back(tmp_path)
    assert contents.entity_labels is None
    assert np.array_equal(contents.entities.mean, weight.detach().float())


def test_the_import_runs_none_of_the_pickles_code_and_loads_neither_pykeen_nor_torch(tmp_path, model, triples):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    model.extra = Marker()
    save(tmp_path, model, triples)
    without = "import sys; sys.modules.update(pykeen=None, torch=None); from gausscore.__main__ import main; main()"
    subprocess.run(
        [sys.executable, "-c", without, "import", "pykeen", tmp_path, tmp_path / "m.safetensors"], check=True
    )
    assert (tmp_path / "m.safetensors").exists()
    assert not (tmp_path / "ran").exists()


def test_what_cannot_be_imported_is_refused_with_the_reason(tmp_path, model, triples):
    def refusal(saved=None, out="out.safetensors"):
        if saved is not None:
            save(tmp_path, saved, triples)
        return gausscore("import", "pykeen", tmp_path, tmp_path / out).error

    assert "has no trained_model.pkl" in refusal()
    assert "a 'TransE' model; only KG2E" in refusal(TransE(triples_factory=triples, random_seed=0))
    assert "'collections.OrderedDict', not one of PyKEEN's own models" in refusal(model.state_dict())
    assert "would overwrite the input" in refusal(model, "trained_model.pkl")

    labels = tmp_path / "training_triples" / "entity_to_id.tsv.gz"
    labels.write_bytes(labels.read_bytes()[:-10])
    assert f"cannot read {labels}" in refusal()
    (tmp_path / "trained_model.pkl").write_bytes((tmp_path / "trained_model.pkl").read_bytes()[:500])
    assert "is not a whole file from torch.save" in refusal()

    model.entity_representations[0].normalizer = torch.nn.functional.normalize
    assert "its entity means are computed by a normalizer with dim=1" in refusal(model)
    model.entity_representations[0].normalizer = np.sort
    assert "its entity means are computed by the function 'numpy.sort'" in refusal(model)
    assert not list(tmp_path.glob("*.safetensors")) + list(tmp_path.glob(".*"))


def assert_ranks_as_pykeen(folder, client, model, triples):
    """Import a model, and compare each rank with that of PyKEEN's evaluator. Returns what was imported."""
    contents = read_back(save(folder, model, triples))
    evaluator = RankBasedEvaluator(clear_on_finalize=False)
    known = triples.mapped_triples
    evaluator.evaluate(model, known, batch_size=64, use_tqdm=False, additional_filter_triples=[known])
    report = client.put_model("from-pykeen", **vars(contents)).evaluate(known)
    for side in ("head", "tail"):
        assert getattr(report, side).ranks.tolist() == np.concatenate(evaluator.ranks[side, "realistic"]).tolist()
    return contents


@pytest.mark.parametrize("inverse", [False, True])
def test_ids_that_start_at_one_or_have_gaps_rank_as_in_pykeen(tmp_path, client, inverse):
    triples = TriplesFactory.from_labeled_triples(
        np.array([["a", "r", "b"], ["b", "s", "<unlabelled 0>"], ["<unlabelled 0>", "r", "a"]]),
        entity_to_id={"a": 1, "b": 2, "<unlabelled 0>": 6},
        relation_to_id={"r": 1, "s": 3},
        compact_id=False,
        create_inverse_triples=inverse,
    )
    model = KG2E(triples_factory=triples, embedding_dim=4, random_seed=0)
    contents = assert_ranks_as_pykeen(tmp_path, client, model, triples)
    assert [contents.entity_labels[i] for i in (1, 2, 6)] == ["a", "b", "<unlabelled 0>"]
    assert contents.relation_labels == ["<unlabelled 0>", "r", "<unlabelled 2>", "s"]
    assert "no label for 4 of 7 ids" in gausscore("import", "pykeen", tmp_path, tmp_path / "again").err


def embedding(rows=6, width=4, **options):
    return nn.Embedding(max_id=rows, shape=width, initializer="uniform", **options)


def transformed(*layers):
    return nn.TransformedRepresentation(transformation=torch.nn.Sequential(*layers), base=embedding())


REPRESENTATIONS = {
    "dropout": lambda: embedding(dropout=0.5),
    "normalize": lambda: embedding(normalizer="normalize", normalizer_kwargs={"dim": -1, "p": 1}),
    "softmax": lambda: embedding(normalizer="softmax", normalizer_kwargs={"dim": -1}),
    "softplus": lambda: embedding(normalizer=torch.nn.functional.softplus),
    "exp": lambda: embedding(normalizer=torch.exp),
    "clamp": lambda: embedding(normalizer=functools.partial(torch.clamp, min=0.3)),
    "subset": lambda: nn.SubsetRepresentation(max_id=6, base=embedding(9, normalizer=torch.exp)),
    "low rank": lambda: nn.LowRankRepresentation(max_id=6, num_bases=2, base=embedding(2), weight=embedding(6, 2)),
    "combined": lambda: nn.CombinedRepresentation(max_id=6, base=[embedding(width=1), embedding(width=3)]),
    "backfill": lambda: nn.BackfillRepresentation(
        max_id=6, base_ids=[4, 1], base=embedding(2), backfill=embedding(4, normalizer=torch.sigmoid)
    ),
    "layers": lambda: transformed(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 4), torch.nn.Softplus(2)),
}
SIX = CoreTriplesFactory.create(torch.tensor([[0, 0, 1], [2, 1, 3], [4, 0, 5], [5, 1, 0]]))


@pytest.mark.parametrize("name", REPRESENTATIONS)
def test_representations_that_are_computed_from_stored_weights_rank_as_in_pykeen(tmp_path, client, name):
    model = ERModel(
        triples_factory=SIX,
        interaction="kg2e",
        entity_representations=[REPRESENTATIONS[name]() for _ in range(2)],
        relation_representations=[embedding(2), embedding(2)],
        random_seed=0,
    )
    entities = assert_ranks_as_pykeen(tmp_path, client, model, SIX).entities
    for ours, representation in zip((entities.mean, entities.spread), model.entity_representations, strict=True):
        assert ours == pytest.approx(representation().detach().numpy(), rel=1e-5)


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("similarity", ["kl", "el"])
def test_every_kind_of_scoring_ranks_as_in_pykeen(tmp_path, client, similarity, exact, inverse):
    triples = CoreTriplesFactory.create(SIX.mapped_triples, create_inverse_triples=inverse)
    scoring = {"dist_similarity": similarity, "dist_similarity_kwargs": {"exact": exact}}
    assert_ranks_as_pykeen(tmp_path, client, KG2E(triples_factory=triples, random_seed=0, **scoring), triples)


@pytest.mark.parametrize("similarity", ["kl", "el"])
def test_variances_of_zero_rank_as_in_pykeen(tmp_path, client, similarity):
    model = KG2E(triples_factory=SIX, embedding_dim=4, c_min=0.0, dist_similarity=similarity, random_seed=0)
    assert model.entity_representations[1]().min() == model.relation_representations[1]().min() == 0
    assert_ranks_as_pykeen(tmp_path, client, model, SIX)


def test_labels_saved_on_windows_arrive_intact(tmp_path, model, triples, monkeypatch):
    with monkeypatch.context() as windows:
        windows.setattr(os, "linesep", "\r\n")
        save(tmp_path, model, triples)
    assert read_back(tmp_path).entity_labels == sorted(AWKWARD)


def test_a_model_saved_without_its_training_triples_imports_with_a_note(tmp_path, model):
    for source, name in ((tmp_path, "trained_model.pkl"), (tmp_path / "kg2e.pkl", "kg2e.pkl")):
        torch.save(model, tmp_path / name)
        outcome = gausscore("import", "pykeen", source, tmp_path / "out.safetensors", "--json")
        assert (outcome.json["entities"], outcome.json["known_triples"]) == (len(AWKWARD), 0)
        assert "has no training_triples/, so the model has no labels" in outcome.err
