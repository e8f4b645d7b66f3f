"""Right gradients: similarities and losses by torch's own functions in float64, which autograd can follow."""

import numpy as np
import torch
from torch.distributions import Normal, kl_divergence
from torch.nn import functional

from gausscore import Gaussian
from tests.oracle import gaussians


def draw(shapes, dimension, dtype=np.float32):
    random = np.random.default_rng(0)
    return [gaussians(random, *shape, dimension, dtype=dtype) for shape in shapes]


def leaves(gaussian, dtype=torch.float64):
    """A copy whose parts are torch tensors that require a gradient."""
    mean, spread = (
        torch.as_tensor(part).to(dtype).clone().requires_grad_() for part in (gaussian.mean, gaussian.spread)
    )
    return Gaussian(mean, **{gaussian.spread_name: spread})


def similarity(operands, kind):
    """Of a pair, or of a head, a relation and a tail, whose parts are torch tensors."""
    first, item, *tail = operands
    mean, variance = first.mean - sum(t.mean for t in tail), first.variance + sum(t.variance for t in tail)
    if kind == "expected_likelihood":
        return Normal(item.mean, (variance + item.variance).sqrt()).log_prob(mean).sum(-1)
    if kind == "wasserstein":
        return -((mean - item.mean).square() + (variance.sqrt() - item.variance.sqrt()).square()).sum(-1)
    pair = Normal(mean, variance.sqrt()), Normal(item.mean, item.variance.sqrt())
    return -kl_divergence(*(pair if kind == "kl" else pair[::-1])).sum(-1)


def scores_of(operands, kind):
    return similarity([leaves(each) for each in operands], kind).detach().numpy()


def gradients_of(operands, kind, weights):
    copies = [leaves(each) for each in operands]
    (similarity(copies, kind) * torch.as_tensor(weights)).sum().backward()
    return [(each.mean.grad.numpy(), each.spread.grad.numpy()) for each in copies]


def row_losses(scores, kind, temperature=1.0):
    """Of a torch matrix whose column 0 is the positive."""
    if kind == "bpr":
        return -functional.logsigmoid(scores[:, :1] - scores[:, 1:]).mean(1)
    return -functional.log_softmax(scores / temperature, 1)[:, 0]
