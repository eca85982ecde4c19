"""The core against independent references."""

import itertools
import math

import pytest
import torch
from avalanche.core import SupervisedPlugin
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from avalanche_ext import GPM, OSN
from avalanche_ext.core import subspace
from avalanche_ext.core.masks import MaskedWeight, top_share
from avalanche_ext.core.probe import RIDGE, probe_error
from avalanche_ext.core.projection import ProjectedWeight
from avalanche_ext.core.sharpness import ascend
from avalanche_ext.core.similarity import calibrated_distance, printed_rule, similarity_loss, wasserstein
from avalanche_ext.core.subspace import InputGram, NullSpace, new_basis
from avalanche_ext.evaluation import scores
from avalanche_ext.inspection.layers import rule_for
from avalanche_ext.parts.flat_minima import MixedBatch
from avalanche_ext.parts.orthogonal import OrthogonalSteps
from tests.helpers import blob_stream, data_of, part_of, trained

seeds = st.integers(0, 10_000)


def gram_of(rows):
    gram = InputGram()
    for part in rows.split(7):
        gram.add(part[None])
    return gram


def orthonormal(width, rank):
    return torch.linalg.qr(torch.randn(width, width))[0][:, :rank]


@given(seeds, st.integers(3, 40), st.floats(0.5, 0.999), st.booleans())
def test_bases_equal_those_of_a_direct_svd(seed, samples, energy, wide):
    torch.manual_seed(seed)
    known = torch.zeros(14, 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subspace, "MAX_DENSE_WIDTH", 4 if wide else 100)
        for _ in range(2):
            rows = (torch.randn(samples, 14) * 0.7 ** torch.arange(14)) @ orthonormal(14, 14)
            found = new_basis(gram_of(rows), energy, known[None])[0]
            inside = rows @ known @ known.T  # Eq. 19
            _, values, vectors = torch.linalg.svd((rows - inside).double(), full_matrices=False)
            held = [inside.square().sum() + values[:k].square().sum() for k in range(len(values) + 1)]
            rank = next(k for k, value in enumerate(held) if value >= energy * rows.square().sum())  # Eq. 20
            assert found.shape[1] == rank
            torch.testing.assert_close(found @ found.T, (vectors[:rank].T @ vectors[:rank]).float(), atol=2e-3, rtol=0)
            known = torch.cat([known, found], dim=1)


@given(seeds, st.integers(0, 10), st.integers(1, 3))
def test_null_space_is_the_projector_whichever_form_it_keeps(seed, rank, groups):
    torch.manual_seed(seed)
    bases = torch.stack([orthonormal(10, rank) for _ in range(groups)])
    bases[1:2, :, rank // 2 :] = 0  # a group of lower rank
    step = torch.randn(groups * 4, 10)
    expected = torch.cat([part @ (torch.eye(10) - b @ b.T) for part, b in zip(step.split(4), bases, strict=True)])
    torch.testing.assert_close(NullSpace(bases).project(step), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("rank", [200, 500])
def test_null_space_of_a_large_layer(rank):
    basis, step = orthonormal(700, rank), torch.randn(9, 700)
    torch.testing.assert_close(NullSpace(basis[None]).project(step), step - step @ basis @ basis.T, atol=1e-4, rtol=0)


def test_osn_null_space_is_that_of_the_summed_gram_matrices():
    first, second = torch.randn(30, 8) * 0.5 ** torch.arange(8), torch.randn(30, 8) * 0.4 ** torch.arange(8)
    summed = gram_of(second)
    summed.add(gram_of(first).factor())
    values, vectors = torch.linalg.eigh(first.T @ first + second.T @ second)
    null = vectors[:, values.cumsum(0) <= 0.01 * values.sum()]
    assert 0 < null.shape[1] < 8
    torch.testing.assert_close(
        NullSpace(new_basis(summed, 0.99)).project(torch.eye(8)), null @ null.T, atol=1e-4, rtol=0
    )


@given(
    seeds,
    st.integers(1, 3),
    st.integers(1, 2),
    st.integers(1, 2),
    st.sampled_from([1, 2, 4]),
    st.sampled_from(["zeros", "reflect", "circular", "replicate"]),
    st.sampled_from([0, 1, "same"]),
)
def test_patches_reproduce_the_convolution(seed, axes, stride, dilation, groups, mode, padding):
    torch.manual_seed(seed)
    kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1]
    layer = kind(4, 8, (3, 2, 1)[:axes], 1 if padding == "same" else stride, padding, dilation, groups, False, mode)
    x = torch.randn(2, 4, *(7, 6, 5)[:axes])
    outputs = rule_for(layer)(layer, x)["weight"] @ layer.weight.reshape(groups, 8 // groups, -1).mT
    torch.testing.assert_close(
        outputs.transpose(0, 1).reshape(-1, 8), layer(x).movedim(1, -1).reshape(-1, 8), atol=1e-5, rtol=0
    )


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
    projected = ProjectedWeight(layer.weight, NullSpace(basis[None]), layer)
    projected.armed = True
    layer(x).square().sum().backward()
    projected.project_gradient()
    projected.release()
    expected = [plain[0] - plain[0] @ basis @ basis.T, *plain[1:]]
    torch.testing.assert_close([layer.weight.grad, layer.bias.grad, x.grad], expected, atol=1e-3, rtol=1e-4)
    assert "forward" not in vars(layer)


def test_osn_step_is_equations_6_and_7():
    weight, basis, step = nn.Parameter(torch.randn(5, 8)), orthonormal(8, 3), torch.randn(5, 8)
    before, mask, used = weight.detach().clone(), torch.rand(5, 8) < 0.7, torch.rand(5, 8) < 0.6
    shared = used & (torch.rand(5, 8) < 0.5)
    masked = MaskedWeight(weight, before, None, 0.7, mask)
    masked.partition(used, shared)
    masked.null_space = NullSpace(basis[None])
    with torch.no_grad():
        weight += step
        masked.hold()
    masked.absorb()
    expected = step * mask * ~used + (step * mask * shared) @ (torch.eye(8) - basis @ basis.T)
    torch.testing.assert_close(masked.dense - before, expected)


def test_score_gradient_is_the_straight_through_one():
    dense, x = torch.randn(4, 6), torch.randn(3, 6)
    masked = MaskedWeight(nn.Parameter(dense.clone()), dense, None, 0.5, None)
    (x @ masked.weight.T).square().sum().backward()
    masked.note_gradient()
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
    loss = similarity_loss(weight, basis[None], [part[None] for part in parts])
    cosines = [torch.cosine_similarity(weight @ basis @ basis.T, weight @ b @ b.T).mean() for b in parts]
    torch.testing.assert_close(loss, sum(-((1 + c) / 2).log() for c in cosines) / 2)
    loss.backward()
    assert weight.grad.norm() > 0.01
    assert NullSpace(basis[None]).project(weight.grad).norm() < 1e-6


@pytest.mark.parametrize("width", [4, 40])
def test_probe_error_is_leave_one_out_ridge(width):
    from sklearn.linear_model import RidgeCV

    x, y = torch.randn(20, width).double(), torch.arange(20) % 3
    targets, centred = nn.functional.one_hot(y).double(), x - x.mean(0)
    ridge = RidgeCV([RIDGE], store_cv_results=True).fit(centred / centred.square().sum(1).mean().sqrt(), targets)
    assert probe_error(x, y) == pytest.approx(
        ridge.cv_results_.sum() / float((targets - targets.mean(0)).square().sum())
    )


def test_scores_of_a_hand_worked_matrix():
    matrix = [[0.9, 0.2, 0.1], [0.8, 0.7, 0.4], [0.6, 0.8, 1.0]]
    assert scores.acc(matrix) == pytest.approx(0.8)
    assert scores.bwt(matrix) == pytest.approx((-0.3 + 0.1) / 2)
    assert scores.fwt(matrix, [0.1, 0.1, 0.1]) == pytest.approx((0.1 + 0.3) / 2)
    assert scores.fwt_vs_one(matrix, [0.5, 0.6, 0.7]) == pytest.approx((0.1 + 0.3) / 2)


def test_undefined_scores_are_none():
    assert scores.bwt([[0.9]]) is scores.fwt([[0.9]], [0.1]) is scores.acc([]) is None
    assert scores.bwt([[None, None], [0.5, 0.5]]) is scores.fwt_vs_one([[1, 1], [1, 1]], None) is None


def test_a_layer_that_steps_freely_is_back_in_the_null_space_every_sixteen_steps():
    class Watch(SupervisedPlugin):
        def after_update(self, strategy, **kwargs):
            for weight in part_of(strategy, OrthogonalSteps).projected.values():
                leaks.append(float(((weight.weight.detach() - weight.start) @ x.T).abs().max()))

    leaks, experiences = [], blob_stream((0, 1), shape=(400,), samples=160)
    model, (x, _) = nn.Sequential(nn.Linear(400, 40), nn.ReLU(), nn.Linear(40, 3)), data_of(experiences[0])
    options = {"train_mb_size": 8, "train_epochs": 1, "energy": 1, "plugins": [Watch()]}
    strategy = trained(GPM, experiences[:1], model, optimizer=lambda p: torch.optim.SGD(p, 0.05), **options)
    before = strategy.predict(x, 0)
    strategy.train(experiences[1])
    assert leaks[15] < 1e-4 < 1e-2 < min(leaks[:15])
    torch.testing.assert_close(strategy.predict(x, 0), before, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("every", "passes"), [(1, 8), (4, 5)])
def test_the_ascent_can_be_taken_less_often(every, passes):
    model, seen = nn.Sequential(nn.Linear(12, 8), nn.Linear(8, 3)), []
    model[0].weight.register_hook(seen.append)
    trained(OSN, blob_stream((0, 1)), model, train_epochs=1, ascent_every=every, shared_fraction=1)
    assert len(seen) == 4 + passes  # The first task takes plain steps.
