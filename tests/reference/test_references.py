"""The package computes what the plain references compute, and no longer does if one equation is broken."""

import inspect
from functools import cache

import pytest
import torch
from torch import nn

from tests.helpers import blobs
from tests.reference import osn, package, stil

SETTINGS = {
    osn: osn.Settings(c=0.5, k=0.6, rho=0.3, gamma=0.7, epsilon=0.7, lr=0.2, score_lr=0.01, batch_size=16, epochs=2),
    stil: stil.Settings(epsilon=0.85, threshold=0.75, lr=0.2, batch_size=16, epochs=2),
}
SHAPES = {"mlp": (20,), "convnet": (2, 6, 6)}


def model_of(network):
    torch.manual_seed(0)
    if network == "mlp":
        body = [nn.Linear(20, 24, bias=False), nn.ReLU(), nn.Linear(24, 16, bias=False)]
    else:
        body = [nn.Conv2d(2, 6, 3, bias=False), nn.ReLU(), nn.Conv2d(6, 8, 2, bias=False), nn.ReLU(), nn.Flatten()]
        body.append(nn.Linear(72, 16, bias=False))
    for layer in body:
        for weight in layer.parameters():
            nn.init.kaiming_normal_(weight)
    return nn.Sequential(*body, nn.ReLU(), nn.Linear(16, 3))


def tasks_of(network):
    return [blobs(seed, 48, SHAPES[network]) for seed in range(3)]


@cache
def from_package(paper, network):
    with pytest.MonkeyPatch.context() as monkeypatch:
        run = package.osn if paper is osn else package.stil
        return list(run(model_of(network), tasks_of(network), SETTINGS[paper], monkeypatch))


def from_reference(paper, network, learn):
    *weights, head_weight, head_bias = (parameter.detach() for parameter in model_of(network).parameters())
    draws = [package.first_scores(SETTINGS[osn].c)] if paper is osn else []
    return list(learn(weights, [head_weight, head_bias], tasks_of(network), *draws, SETTINGS[paper]))


def assert_same(ours, plain):
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-4)


@pytest.mark.parametrize("network", SHAPES)
@pytest.mark.parametrize("paper", [osn, stil], ids=["osn", "stil"])
def test_the_package_gives_the_references_weights_masks_and_bases(paper, network):
    plain = from_reference(paper, network, paper.learn)
    assert len(plain) == 3
    assert_same(from_package(paper, network), plain)


BROKEN = {
    "osn eq. 1": (osn, "by_weight[i] * theta[i] *", "by_weight[i] *"),
    "osn eq. 3 reversed": (osn, "= weight.abs() + gradient.abs()", "= -weight.abs() - gradient.abs()"),
    "osn eq. 3 without the gradient": (osn, "weight.abs() + gradient.abs()", "weight.abs()"),
    "osn eq. 6 unprojected": (osn, "times(gradient * shared[i], P[i])", "gradient * shared[i]"),
    "osn eq. 6 masked last": (osn, "times(gradient * shared[i], P[i])", "times(gradient, P[i]) * shared[i]"),
    "osn eq. 7": (osn, "gradient * (1 - used[i])", "gradient * (1 - shared[i])"),
    "osn eq. 7 with the last mask": (osn, "used[i].maximum(masks[i])", "masks[i]"),
    "osn eq. 8 downhill": (osn, "scale = given.rho", "scale = -given.rho"),
    "osn eq. 8 unmasked": (osn, "by_theta = masked(by_weight, masks)", "by_theta = by_weight"),
    "osn eq. 9 inputs": (osn, "(1 - gamma) * x.roll(1, 0)", "(1 - gamma) * x"),
    "osn eq. 9 labels": (osn, "(1 - gamma) * labels.roll(1, 0)", "(1 - gamma) * labels"),
    "osn eq. 10": (osn, "vectors[kept:].T @ vectors[kept:]", "vectors[:kept].T @ vectors[:kept]"),
    "osn eq. 11 on the last task": (osn, "torch.cat(features[i])", "features[i][-1]"),
    "osn eq. 12": (osn, "(1 - epsilon) * features", "(1 - epsilon) ** 2 * features"),
    "osn line 5": (osn, "if t == 0:", "if False:"),
    "stil eq. 6": (stil, "W[i].grad - times(W[i].grad, B[i] @ B[i].T)", "W[i].grad"),
    "stil line 6 overwrites": (stil, "W = [frozen[i] + own[i] for", "W = [own[i] for"),
    "stil eq. 9": (stil, "-((1 + cosine) / 2).log()", "-cosine.log()"),
    "stil line 8": (stil, "for j in similar[i]]", "for j in range(t)]"),
    "stil eq. 10": (stil, "found / found.sum(1, keepdim=True)", "found"),
    "stil eq. 11": (stil, "(now < before)", "(now > before)"),
    "stil eq. 19": (stil, "svd(R - inside,", "svd(R,"),
    "stil eq. 20": (stil, ">= epsilon * R", ">= epsilon**2 * R"),
    "stil eq. 21": (stil, "torch.cat(bases[i], dim=1)", "bases[i][-1]"),
}


@pytest.mark.parametrize("network", SHAPES)
@pytest.mark.parametrize("name", BROKEN)
def test_the_comparison_notices_a_broken_equation(name, network):
    paper, right, wrong = BROKEN[name]
    source, broken = inspect.getsource(paper), dict(vars(paper))
    assert source.count(right) == 1
    exec(source.replace(right, wrong), broken)
    ours, plain = from_package(paper, network), from_reference(paper, network, broken["learn"])
    with pytest.raises(AssertionError):
        assert_same(ours, plain)
