"""OSN's equations, one at a time, against plain formulas."""

import pytest
import torch
from avalanche.core import SupervisedPlugin
from torch import nn

from avalanche_ext import OSN
from avalanche_ext.core.null_space import NullSpace
from avalanche_ext.methods.osn.fast_masks import MaskedWeight, accumulate_gradients, top_share
from avalanche_ext.methods.osn.flat_minima import MixedBatch, ascend
from avalanche_ext.methods.osn.null_space import null_space_of
from avalanche_ext.methods.osn.partition import eq6_projected_step
from tests.helpers import blob_stream, gram_of, orthonormal, trained


def test_osn_null_space_is_that_of_the_summed_gram_matrices():
    first, second = torch.randn(30, 8) * 0.5 ** torch.arange(8), torch.randn(30, 8) * 0.4 ** torch.arange(8)
    summed = gram_of(second)
    summed.add(gram_of(first).factor())
    values, vectors = torch.linalg.eigh(first.T @ first + second.T @ second)
    null = vectors[:, values.cumsum(0) <= 0.01 * values.sum()]
    assert 0 < null.shape[1] < 8
    torch.testing.assert_close(
        null_space_of(summed, 0.99, summed.energy).project(torch.eye(8)), null @ null.T, atol=1e-4, rtol=0
    )


def test_osn_step_is_equations_6_and_7():
    weight, basis, step = nn.Parameter(torch.randn(5, 8)), orthonormal(8, 3), torch.randn(5, 8)
    before, mask, used = weight.detach().clone(), torch.rand(5, 8) < 0.7, torch.rand(5, 8) < 0.6
    shared = used & (torch.rand(5, 8) < 0.5)
    masked = MaskedWeight(weight, before, None, 0.7, mask)
    masked.freeze(used)
    masked.unfreeze(shared)
    with torch.no_grad():
        weight += step
        masked.revert_frozen_weights()
    change = eq6_projected_step(masked.summed_steps(), shared, NullSpace(basis[None]))
    expected = step * mask * ~used + (step * mask * shared) @ (torch.eye(8) - basis @ basis.T)
    torch.testing.assert_close(change, expected)


def test_score_gradient_is_the_straight_through_one():
    dense, x = torch.randn(4, 6), torch.randn(3, 6)
    masked = MaskedWeight(nn.Parameter(dense.clone()), dense, None, 0.5, None)
    (x @ masked.weight.T).square().sum().backward()
    accumulate_gradients([masked], list)
    masked.set_score_gradient()
    mask = masked.mask.float().requires_grad_()
    (x @ (dense * mask).T).square().sum().backward()
    torch.testing.assert_close(masked.scores.grad, mask.grad)


def test_top_share_is_exact_and_respects_its_candidates():
    values = torch.tensor([[5.0, 1, 4], [9, 2, 3]])
    assert top_share(values, 0.5).tolist() == [[True, False, True], [True, False, False]]
    assert top_share(values, 0.25, among=values < 5).tolist() == [[False, False, True], [False, False, False]]
    assert top_share(torch.ones(10), 0.3).sum() == 3


def test_ascent_has_length_rho_over_all_weights():
    weights = [torch.tensor([1.0]), torch.tensor([2.0])]
    assert ascend(weights, [torch.tensor([3.0]), torch.tensor([4.0])], 0.5) == [1, 2]
    assert weights == pytest.approx([1.3, 2.4])


def test_mixed_loss_is_cross_entropy_on_mixed_labels():
    x, y, logits = torch.eye(4), torch.arange(4), torch.randn(4, 4)
    mixed = MixedBatch([x, y], 0.7)
    # The inputs are their labels' one-hot rows, so the mixed inputs are the mixed labels.
    torch.testing.assert_close(
        mixed.loss(lambda batch: nn.functional.cross_entropy(logits, batch[1])),
        nn.functional.cross_entropy(logits, mixed.x),
    )


@pytest.mark.parametrize("weight", [0.1, 0.5, 2])
def test_the_mixed_loss_counts_with_its_weight(weight):
    class Watch(SupervisedPlugin):
        def before_training_exp(self, strategy, **kwargs):
            self.first = None

        def after_backward(self, strategy, **kwargs):
            self.first = self.first or (strategy.loss.item(), strategy.model[2].weight.grad.clone())

    def first_step(mixup_weight):
        torch.manual_seed(0)
        model, watch = nn.Sequential(nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 3)), Watch()
        trained(OSN, blob_stream((0, 1)), model, train_epochs=1, rho=0, mixup_weight=mixup_weight, plugins=[watch])
        return watch.first

    for plain, whole, weighted in zip(first_step(0), first_step(1), first_step(weight), strict=True):
        assert torch.as_tensor(whole - plain).norm() > 0.01
        torch.testing.assert_close(weighted, plain + weight * (whole - plain), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("every", "passes"), [(1, 8), (4, 5)])
def test_the_ascent_can_be_taken_less_often(every, passes):
    model, seen = nn.Sequential(nn.Linear(12, 8), nn.Linear(8, 3)), []
    model[0].weight.register_hook(seen.append)
    trained(OSN, blob_stream((0, 1)), model, train_epochs=1, ascent_every=every, shared_fraction=1)
    assert len(seen) == 4 + passes  # The first task takes plain steps.
