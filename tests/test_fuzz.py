"""Seeded fuzzing of our own decoders: whatever the damage, the outcome is an answer or a clear error."""

import json
import os
import random
import struct

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor

import gausscore
from gausscore.v1 import codec, tensor_pb2
from gausscore_server.engine.limits import Limits
from gausscore_server.engine.store.budget import MemoryBudget
from gausscore_server.kernels.devices import open_backend
from gausscore_server.models.file import load_model
from gausscore_server.ops.steps import complete
from tests.operating import METHODS, TWO_CORES, call, cap_memory, contents, request_class, write_model
from tests.servers import Server

ROUNDS = int(os.environ.get("GAUSSCORE_FUZZ_ROUNDS", 100))
CLEAR = {"OK", "INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION"}
INTEGERS = [
    0,
    1,
    2,
    3,
    4,
    5,
    7,
    8,
    9,
    19,
    20,
    64,
    -1,
    2**16,
    2**31 - 1,
    2**31,
    2**32,
    2**55,
    2**62,
    2**63 - 1,
    -(2**63),
]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 1e-45, 5e-324, 3e38, 1e308, -1e308, np.inf, -np.inf, np.nan]
TEXTS = ["", "m", "e1", "head", "head.mean", "é", "\0", "x" * 300]


def tensor(values, dtype=np.float32):
    message = tensor_pb2.Tensor()
    codec.Packer().put(message, np.asarray(values, dtype))
    return message


def gaussians(*shape, spread="variance"):
    return {"mean": tensor(np.ones((*shape, 4))), spread: tensor(np.ones((*shape, 4)))}


MODEL, KL, KEYS, LABELS = {"name": "m"}, "SIMILARITY_KL", {"ints": [0, 1]}, {"strings": ["e0", "e1"]}
TRIPLES, LISTS = tensor([[0, 0, 1], [1, 1, 0]], np.int64), {"keys": {"ints": [1, 2, 3]}, "lengths": {"ints": [2, 1]}}
QUERIES = {"heads": {"keys": LABELS}, "relations": tensor([0, 1], np.int32)}
INLINE = {"tails": {"gaussians": gaussians(2, spread="std")}, "relations": KEYS}
OPERANDS = {"head": gaussians(2), "relation": gaussians(2, spread="log_variance"), "tail": gaussians(2), "kind": KL}
MATRIX = {"scores": tensor([[1, 2, 3], [3, 2, 1]]), "labels": tensor([[1, 0, 0], [0, 1, 0]], np.uint8), "per_row": True}
TOP_K = {"model": MODEL, "queries": QUERIES, "k": 2, "candidates": LISTS, "exclude": {"keys": KEYS}}
TABLES = {"entities": gaussians(2), "relations": gaussians(2), "entity_labels": LABELS, "known": TRIPLES}
EVALUATION = {"triples": TRIPLES, "known": [TRIPLES], "ks": [1], "by_relation": True, "bootstrap": {"samples": 5}}
RELEVANT = {"relevant": LISTS, "grades": tensor([1, 2, 3]), "exclude": {"keys": {"ints": [0]}}, "per_row": True}
TRAINER, TRAINING = {"trainer": "t"}, {"dimension": 4, "batch": 2, "negatives": 1, "learning_rate": 0.1}
SOUND = {
    "PutModel": {"name": "put", "contents": {"settings": {"similarity": KL}, **TABLES}},
    "UpdateModel": {"model": {"name": "n"}, "entities": {"keys": KEYS, "gaussians": gaussians(2)}, "known": TRIPLES},
    "DeleteModel": {"model": {"name": "n"}},
    "RollbackModel": {"name": "n", "replaces": ""},
    "GetModel": {"model": MODEL},
    "LookUp": {"model": MODEL, "labels": {"strings": ["a"]}, "suggest": True},
    "ListModels": {},
    "GetEmbeddings": {"model": MODEL, "entities": tensor([[0, 1]], np.int64)},
    "ReadModel": {"model": MODEL},
    "Score": {"model": MODEL, "queries": QUERIES, "answers": KEYS},
    "ScoreCandidates": {"model": MODEL, "queries": INLINE, "candidates": LISTS},
    "TopK": TOP_K,
    "Stream": {"id": 1, "top_k": TOP_K},
    "Evaluate": {"model": MODEL, "candidates": [{"entities": KEYS}], **EVALUATION},
    "EvaluateItems": {"model": {"name": "items"}, "queries": {"items": {"keys": KEYS}}, **RELEVANT},
    "Similarity": {**OPERANDS, "backward": {"weights": tensor([1, 2])}},
    "PairSimilarity": {"query": gaussians(2, 1), "item": gaussians(3), "kind": KL},
    "Loss": {**MATRIX, "kind": "LOSS_KIND_INFONCE", "gradient": True},
    "Metrics": {**MATRIX, "ks": [1]},
    "TrainStep": {**OPERANDS, "tail_negatives": gaussians(2, 3), "loss": "LOSS_KIND_BPR"},
    "CreateTrainer": {"name": "new", "triples": TRIPLES, "entity_labels": LABELS, "settings": TRAINING},
    "GetTrainer": TRAINER,
    "TrainEpoch": TRAINER,
    "TrainBatch": {**TRAINER, "batch": TRIPLES, "tail_negatives": LABELS, "head_negatives": tensor([[1], [0]], int)},
    "SnapshotTrainer": {**TRAINER, "name": "snapshot", "temporary": True, "discard": ["m"]},
    "DeleteTrainer": TRAINER,
}
"""A request of each RPC that succeeds until it is damaged."""


def parts(message):
    """A message and all that it holds."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if hasattr(value, "ListFields") else value:
                yield from parts(each)


def damage_bytes(draw, data):
    at = draw.randint(0, len(data))
    new = draw.choice([b"", draw.randbytes(1), draw.randbytes(4), b"\xff" * 4, struct.pack("<f", np.inf), bytes(4)])
    return draw.choice([data[:at], data[:at] + new + data[at:], *[data[:at] + new + data[at + len(new) :]] * 3])


def damage_field(draw, message):
    """Clear, set or change one field."""
    if not message.DESCRIPTOR.fields:
        return
    field = draw.choice([*message.DESCRIPTOR.fields, *(field for field, _ in message.ListFields() * 2)])
    value = getattr(message, field.name)
    if draw.random() < 0.15:
        message.ClearField(field.name)
    elif field.message_type:
        value.add() if hasattr(value, "add") else value.SetInParent()
    elif field.type == FieldDescriptor.TYPE_BYTES:
        setattr(message, field.name, damage_bytes(draw, value))
    else:
        unsigned = [number % 2**64 for number in INTEGERS]
        options = {field.TYPE_DOUBLE: FLOATS, field.TYPE_STRING: TEXTS, field.TYPE_BOOL: [True, False]}
        options |= {field.TYPE_ENUM: range(-1, 10), field.TYPE_UINT64: unsigned, field.TYPE_INT64: INTEGERS}
        new = draw.choice(options.get(field.type, [0, 1, 2**31 - 1]))
        if not hasattr(value, "append"):
            setattr(message, field.name, new)
        elif value and draw.random() < 0.7:
            value[draw.randrange(len(value))] = new
        else:
            value.append(new)


def reshape(draw, message):
    """Give a tensor another type and shape, and values that agree with them, which gets past the codec."""
    shape = draw.choice([(), (0,), (1,), (2,), (2, 0), (0, 3), (0, 4), (1, 4), (2, 1), (2, 3), (2, 4), (2, 1, 4)])
    dtype = draw.choice([np.float16, np.float32, np.float64, np.uint8, np.int32, np.int64, object])
    pool = TEXTS if dtype is object else draw.choice([FLOATS, INTEGERS, [0, 1]])
    with np.errstate(all="ignore"):
        values = np.array(draw.choices(pool, k=int(np.prod(shape)))).astype(dtype)
    message.CopyFrom(tensor(values.reshape(shape), dtype))


def in_chunks(draw, request):
    """The messages of a request whose tensors' bytes travel as its payload."""
    payload = b""
    for each in list(parts(request)):
        if isinstance(each, tensor_pb2.Tensor) and each.data:
            payload += bytes(-len(payload) % 8)
            each.range.offset, each.range.length = len(payload), len(each.data)
            payload, each.data = payload + each.data, b""
    request.payload.size, step = len(payload), draw.choice([7, 40, 1000])
    return [request, *(type(request)(payload={"chunk": payload[i : i + step]}) for i in range(0, len(payload), step))]


def damaged(draw, name):
    request = request_class(name)(**SOUND[name])
    tensors = [each for each in parts(request) if isinstance(each, tensor_pb2.Tensor)]
    if reshaped := tensors and draw.random() < 0.5:
        reshape(draw, draw.choice(tensors))
    messages = in_chunks(draw, request) if hasattr(request, "payload") and draw.random() < 0.5 else [request]
    for _ in range(0 if reshaped else draw.randint(1, 2)):
        damage_field(draw, draw.choice(list(parts(draw.choice([request, draw.choice(messages)])))))
    data = [message.SerializeToString() for message in messages]
    at, chance = draw.randrange(len(data)), draw.random()
    if chance < 0.1:
        data[at] = damage_bytes(draw, data[at])
    elif chance < 0.2 and len(data) > 1:
        data[at : at + 1] = draw.choice([[], [data[at]] * 2, [b"", data[at]]])
    return data


@pytest.fixture(scope="module")
def fuzzed(tmp_path_factory):
    limits = [f"--max-{each}-bytes={1 << 24}" for each in ("request", "result", "model")]
    with Server(tmp_path_factory.mktemp("fuzzed"), *limits, env=TWO_CORES) as server:
        cap_memory(server, 2 << 30)
        yield server


@pytest.mark.parametrize("name", METHODS)
def test_a_damaged_request_gets_an_answer_or_a_clear_error(fuzzed, name):
    with fuzzed.client() as client, grpc.insecure_channel(fuzzed.target) as channel:
        for model in "mn":
            client.put_model(model, entity_labels=[f"e{i}" for i in range(20)], **contents())
        client.put_model("items", entities=contents()["entities"], similarity="kl")
        if name == "RollbackModel":
            client.delete_model("n")
        if "Train" in name:
            creation = request_class("CreateTrainer")(name="t", triples=TRIPLES, start=MODEL)
            assert call(channel, "CreateTrainer", [creation.SerializeToString()])[0] == "OK"
        assert call(channel, name, [request_class(name)(**SOUND[name]).SerializeToString()])[:2] == ("OK", "")
        for seed in range(ROUNDS):
            status, details, trailers, replies = call(channel, name, damaged(random.Random(f"{name}{seed}"), name))
            assert status in CLEAR, (seed, details, fuzzed.log[-1])
            assert status == "OK" or "gausscore-failure-bin" in trailers, seed
            for reply in replies if name == "Stream" else ():
                assert (reply.failure.status or "OK") in {*CLEAR, "DEADLINE_EXCEEDED"}, (seed, fuzzed.log[-1])
    assert not [line for line in fuzzed.log if json.loads(line)["level"] != "info"]


def damage_header(draw, data):
    """A file whose header is still JSON, with one value changed."""
    (size,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + size])
    name = draw.choice(list(header))
    entry, key = header[name], draw.choice(list(header[name]))
    if draw.random() < 0.2:
        header[draw.choice([*header, "other"])], header[name] = header[name], draw.choice(list(header.values()))
    elif key == "shape":
        count = int(np.prod(entry[key]))
        entry[key] = draw.choice([[], [count], [1, count], [count, 1], entry[key][::-1], [1, *entry[key]], [2**40, 0]])
    else:
        entry[key] = draw.choice(
            [*TEXTS, "F32", "I32", "F64", "U32", "I8", "nan", "0", "true", "wasserstein", [0, 0], None]
        )
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data[8 + size :]


def test_a_truncated_or_corrupt_model_file_is_refused_or_is_still_the_same_model(tmp_path):
    path, budget = tmp_path / "m.safetensors", MemoryBudget(open_backend("cpu"), Limits(max_model_bytes=1 << 24))
    labels = {"entity_labels": [f"é{i}" for i in range(20)], "relation_labels": ["r", "s"]}
    version = write_model(path, known=np.array([[0, 0, 1], [2, 1, 3]]), **labels)
    whole = path.read_bytes()

    def loads(data):
        path.write_bytes(data)
        try:
            with budget.claims() as claim:
                model = complete(load_model(path, claim.allocate))
            return model.version == version or pytest.fail("another model was loaded")
        except gausscore.InvalidArgument as error:
            assert str(error).startswith("cannot load 'm.safetensors': ")
            return False

    assert loads(whole)
    assert not any(loads(whole[:size]) for size in [*range(10), *range(10, len(whole), 61), len(whole) - 1])
    body = 8 + struct.unpack_from("<Q", whole)[0]
    for at in range(body, len(whole), 3):
        assert not loads(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]), at
    for draw in map(random.Random, range(3 * ROUNDS)):
        loads(damage_header(draw, whole))
        loads(damage_bytes(draw, whole[:900]) + whole[900:])
        loads(whole[:-300] + damage_bytes(draw, whole[-300:]))
