"""The differentiable functions, whose forward and backward passes cross the wire."""

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck

import gausscore.torch as remote
from gausscore import Gaussian, InvalidArgument
from tests.oracle import PAIR_KINDS, TRIPLE_KINDS
from tests.torch_oracle import draw, leaves, row_losses, similarity


def check(function, shapes, form="variance"):
    """`gradcheck` of a function of Gaussians."""
    parts = [part for each in map(leaves, draw(shapes, 2)) for part in (each.mean, each.spread)]

    def of_parts(*parts):
        return function(*(Gaussian(m, **{form: s}) for m, s in zip(parts[::2], parts[1::2], strict=True)))

    return gradcheck(of_parts, parts)


@pytest.mark.parametrize("form", ["variance", "log_variance", "std"])
@pytest.mark.parametrize("kind", TRIPLE_KINDS)
def test_gradcheck_passes_for_triples(client, kind, form):
    assert check(lambda *each: remote.similarity(client, *each, kind=kind), [(2, 1), (), (2,)], form)


@pytest.mark.parametrize("kind", PAIR_KINDS)
def test_gradcheck_passes_for_pairs(client, kind):
    assert check(lambda *each: remote.pair_similarity(client, *each, kind=kind), [(2,), ()])


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("kind", ["bpr", "infonce"])
def test_gradcheck_passes_for_losses(client, kind, per_row):
    scores, labels = leaves(draw([(2,)], 3)[0]).mean, torch.tensor([[0, 1, 0], [0, 0, 1]])
    assert gradcheck(lambda s: remote.loss(client, s, labels, kind=kind, temperature=0.5, per_row=per_row), [scores])


def test_gradcheck_passes_for_a_training_step(client):
    def step(h, r, t, heads, tails):
        return 3 * remote.train_step(client, h, r, t, head_negatives=heads, tail_negatives=tails).loss

    assert check(step, [(2,), (2,), (2,), (1, 2), (2, 1)], "log_variance")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_results_and_gradients_have_the_callers_dtype(client, dtype):
    ours = [leaves(each, dtype) for each in draw([(4, 1), (4, 1), (4, 3)], 6)]
    theirs = [leaves(Gaussian(each.mean.detach(), each.spread.detach())) for each in ours]
    loss = remote.loss(client, remote.similarity(client, *ours), kind="bpr")
    loss.backward()
    row_losses(similarity(theirs, "kl"), "bpr").mean().backward()
    assert loss.dtype == ours[2].mean.grad.dtype == dtype
    tolerance = 30 * torch.finfo(dtype).eps
    torch.testing.assert_close(ours[2].mean.grad.double(), theirs[2].mean.grad, rtol=tolerance, atol=tolerance)


def test_constants_need_no_gradient(client):
    mean = torch.tensor([1.0, 2.0], requires_grad=True)
    score = remote.pair_similarity(client, Gaussian(mean, 0.0), Gaussian(np.zeros(2), 1.0), kind="wasserstein")
    score.backward()
    assert (score.item(), score.dtype, mean.grad.tolist()) == (-7, torch.float32, [-2, -4])
    with torch.no_grad():
        assert not remote.loss(client, mean[None]).requires_grad


def test_changing_an_input_before_the_backward_pass_is_an_error(client):
    query, item = map(leaves, draw([(), ()], 2))
    constant = item.mean.detach()
    score = remote.pair_similarity(client, query, Gaussian(constant, 1.0))
    constant += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        score.backward()


def test_a_learnt_temperature_is_refused_rather_than_left_without_a_gradient(client):
    with pytest.raises(InvalidArgument, match="divide the scores"):
        remote.loss(client, torch.zeros(1, 2), kind="infonce", temperature=torch.ones((), requires_grad=True))
