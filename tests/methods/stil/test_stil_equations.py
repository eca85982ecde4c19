"""STIL's equations, one at a time, against plain formulas."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from avalanche_ext.core.null_space import NullSpace
from avalanche_ext.methods.stil.bases import unprotected_energy
from avalanche_ext.methods.stil.constraint import Constraint, ProjectedWeight
from avalanche_ext.methods.stil.detector import calibrated_distance, printed_rule, wasserstein
from avalanche_ext.methods.stil.transfer import similarity_loss
from tests.helpers import gram_of, orthonormal, seeds


@given(seeds, st.integers(3, 40), st.floats(0.5, 0.999), st.booleans(), st.sampled_from([0, 5]))
def test_bases_equal_those_of_a_direct_svd(seed, samples, energy, centred, offset):
    torch.manual_seed(seed)
    known = torch.zeros(14, 0)
    for _ in range(2):
        rows = offset + (torch.randn(samples, 14) * 0.7 ** torch.arange(14)) @ orthonormal(14, 14)
        inputs, rows = gram_of(rows), rows.double()
        found = inputs.basis(unprotected_energy(inputs, energy, centred), known[None])[0]
        outside = rows - (rows @ known.double()) @ torch.linalg.pinv(known.double())  # Eq. 19
        _, values, vectors = torch.linalg.svd(outside, full_matrices=False)
        allowed = (1 - energy) * (rows - centred * rows.mean(0)).square().sum()
        rank = next(k for k in range(len(values) + 1) if values[k:].square().sum() <= allowed)  # Eq. 20
        assert found.shape[1] == rank
        torch.testing.assert_close(found @ found.T, (vectors[:rank].T @ vectors[:rank]).float(), atol=2e-3, rtol=0)
        known = torch.cat([known, found], dim=1)


@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_the_calibrated_distance_is_steady_in_few_dimensions(dimensions):
    pairs = torch.randn(60, 2, 300, dimensions)
    assert sum(calibrated_distance(a, b) < 0.1 for a, b in pairs) >= 0.95 * len(pairs)
    assert min(calibrated_distance(a, b + 1) for a, b in pairs[:10]) > 0.1


@pytest.mark.parametrize("batch", [3, 120])
@pytest.mark.parametrize(("width", "rank"), [(10, 4), (10, 8), (400, 190), (400, 210)])
def test_projecting_inputs_or_the_gradient_gives_the_same_step(batch, width, rank):
    layer, basis, x = nn.Linear(width, 100), orthonormal(width, rank), torch.randn(batch, width, requires_grad=True)
    plain = torch.autograd.grad(layer(x).square().sum(), [layer.weight, layer.bias, x])
    projected = ProjectedWeight(layer.weight, layer.weight.detach().clone(), Constraint(basis[None]), layer, True)
    projected.before_backward()
    layer(x).square().sum().backward()
    projected.project_gradient()
    projected.release()
    expected = [plain[0] - plain[0] @ basis @ basis.T, *plain[1:]]
    torch.testing.assert_close([layer.weight.grad, layer.bias.grad, x.grad], expected, atol=1e-3, rtol=1e-4)
    assert "forward" not in vars(layer)


@given(seeds)
def test_wasserstein_is_the_cheapest_matching(seed):
    torch.manual_seed(seed)
    a, b = torch.randn(5, 3), torch.randn(5, 3)
    cheapest = min(float((a - b[list(p)]).square().sum(1).mean()) for p in itertools.permutations(range(5)))
    assert wasserstein(a, b) == pytest.approx(cheapest, rel=1e-4)


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_calibrated_distance_has_no_scale(scale):
    a, same, other = torch.randn(3, 200, 20)
    assert abs(calibrated_distance(scale * a, scale * same)) < 0.05
    assert calibrated_distance(scale * a, scale * (other + 1)) == pytest.approx(
        calibrated_distance(a, other + 1), rel=1e-3
    )
    assert calibrated_distance(scale * a, scale * (other + 1)) > 0.5


def test_constant_or_scarce_features_are_never_similar():
    assert calibrated_distance(torch.zeros(20, 3), torch.zeros(20, 3)) == math.inf
    assert calibrated_distance(torch.randn(3, 3), torch.randn(20, 3)) == math.inf


def test_printed_rule_by_hand():
    # Shares: 0.5, 0.3, 0.2 before, and 0.1, 0.2, 0.7 now.
    assert printed_rule([5, 3, 2], [2, 4, 14], threshold=0.3) == [False, True, False]


def test_similarity_loss_matches_its_definition_and_its_gradient_lies_in_the_basis():
    weight, basis = torch.randn(6, 10, requires_grad=True), orthonormal(10, 5)
    parts = [basis[:, :2], basis[:, 2:3]]
    loss = similarity_loss(weight, basis[None], [(basis.T @ part)[None] for part in parts])
    cosines = [torch.cosine_similarity(weight @ basis @ basis.T, weight @ b @ b.T).mean() for b in parts]
    torch.testing.assert_close(loss, sum(-((1 + c) / 2).log() for c in cosines) / 2)
    loss.backward()
    assert weight.grad.norm() > 0.01
    assert NullSpace(basis[None]).project(weight.grad).norm() < 1e-6
