"""Default arguments protect old tasks, whatever the inputs' offset, scale and width, and no shortcut changes that."""

from functools import cache, partial

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_ext import GPM, OSN, STIL
from avalanche_ext.core.subspace import InputGram
from avalanche_ext.inspection import capture
from avalanche_ext.inspection.nests import tensors_in
from avalanche_ext.methods.osn import masks
from avalanche_ext.methods.osn.null_space import OldInputs
from avalanche_ext.methods.stil import fast_projection, transfer
from avalanche_ext.methods.stil.bases import Bases
from tests.helpers import APPROXIMATE, blobs, build, dataset, part_of, store_of, stream, trained

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning", "ignore:Task 0 is finished")

INPUTS = {
    "pale": lambda x: 1 - 0.3 * x,
    "offset": lambda x: x + 6,
    "small": lambda x: x / 100,
    "large": lambda x: 100 * x,
}
OPTIMIZERS = {"sgd": partial(torch.optim.SGD, lr=0.05, momentum=0.9), "adam": partial(torch.optim.Adam, lr=0.01)}
each_input = pytest.mark.parametrize("inputs", INPUTS)
each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS)


@cache
def digits():
    x, y = (torch.tensor(part) for part in load_digits(return_X_y=True))
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    return x[order].float() / 16, y[order]


def learnt_and_final(kind, inputs, optimizer, **options):
    """The mean accuracy on new samples of the first two of three permuted tasks: when learnt, and at the end."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))
    (x, y), strategy = digits(), build(kind, model, OPTIMIZERS[optimizer], train_mb_size=32, train_epochs=8, **options)
    views, learnt = [INPUTS[inputs](x[:, torch.randperm(64)]) for _ in range(3)], []

    def score(task):
        return float((strategy.predict(views[task][1000:], task).argmax(1) == y[1000:]).float().mean())

    for task, view in enumerate(views):
        strategy.learn(TensorDataset(view[:320], y[:320]))
        learnt.append(score(task))
    return (learnt[0] + learnt[1]) / 2, (score(0) + score(1)) / 2


@each_input
@each_optimizer
@pytest.mark.parametrize("kind", APPROXIMATE)
def test_old_tasks_are_kept_on_inputs_that_are_not_normalised(kind, optimizer, inputs):
    learnt, final = learnt_and_final(kind, inputs, optimizer)
    assert learnt > 0.75
    assert final > learnt - 0.025


@pytest.mark.parametrize("kind", [STIL, GPM, OSN])
@pytest.mark.parametrize("scales", [[1000, 50], [20] * 11, [1000] * 12 + [20] * 8])
def test_columns_on_a_far_larger_scale_leave_the_others_protected(kind, scales):
    x, y = blobs(0, 400, shape=(22 + len(scales),))
    x[:, 22:] *= torch.tensor(scales)
    strategy = build(kind, nn.Sequential(nn.Linear(x.shape[1], 16), nn.ReLU(), nn.Linear(16, 3)), energy=0.95)
    strategy.learn(TensorDataset(x, y))
    assert 0.94 < protected_share(strategy, "0.weight", x * (torch.arange(x.shape[1]) < 22)) < 0.99


@pytest.mark.parametrize("samples", [20, 200])
def test_the_variance_leaves_out_only_outsized_columns(samples):
    rows = torch.randn(2, samples, 40, generator=torch.Generator().manual_seed(0)) + 5
    rows[..., 4:36] = 5  # Constant columns, such as a margin or dead ReLUs, make no other one outsized.
    rows[0, :, 0] *= 100
    by_column = samples * rows.double().var(1, correction=0)
    expected = torch.stack([by_column[0, 1:].sum(), by_column[1].sum()])
    torch.testing.assert_close(InputGram().add(rows).variance[:, 0], expected)


@pytest.mark.parametrize(("is_raw", "ordinary"), [(True, 5), (False, 40)])
def test_only_in_raw_data_may_most_columns_be_outsized(is_raw, ordinary):
    rows = torch.randn(1, 200, 40) * torch.tensor([1] * 5 + [20] * 15 + [1000] * 20)
    expected = 200 * rows[..., :ordinary].double().var(1, correction=0).sum()
    torch.testing.assert_close(InputGram(is_raw).add(rows).variance[0, 0], expected)


def test_columns_that_rarely_change_make_no_other_one_outsized():
    rows = torch.randn(1, 200, 40)
    rows[..., :20] = 1 - (torch.rand(200, 20) < 0.02) / 255  # as in the margin of a scan
    expected = 200 * rows.double().var(1, correction=0).sum()
    torch.testing.assert_close(InputGram(is_raw=True).add(rows).variance[0, 0], expected)


@pytest.mark.parametrize("kind", [STIL, GPM])
def test_the_printed_rule_does_not_keep_them(kind):
    learnt, final = learnt_and_final(kind, "offset", "adam", centred=False)
    assert final < learnt - 0.05


def protected_share(strategy, name, rows):
    """Of the rows' variance."""
    if isinstance(strategy, OSN):
        outside = part_of(strategy, OldInputs).null_space(name, transposed=False).project(rows)
    else:
        basis = part_of(strategy, Bases).basis(name)[0]
        outside = rows - rows @ basis @ basis.T
    return 1 - float(outside.square().sum() / (rows - rows.mean(0)).square().sum())


@pytest.mark.parametrize(("width", "samples"), [(200, 1400), (1100, 400), (1100, 1400)])
@pytest.mark.parametrize("kind", [GPM, OSN])
def test_energy_means_the_same_at_every_width(kind, width, samples):
    rotation = torch.linalg.qr(torch.randn(width, width)).Q  # Without it, the first columns would be outsized.
    x = 3 + (torch.randn(samples, width) * torch.arange(1, width + 1) ** -0.5) @ rotation
    model = nn.Sequential(nn.Linear(width, 8), nn.ReLU(), nn.Linear(8, 2))
    strategy = build(kind, model, energy=0.95, basis_samples=samples, train_epochs=1, train_mb_size=200)
    strategy.learn(TensorDataset(x, (x[:, 0] > 3).long()))
    assert 0.95 <= protected_share(strategy, "0.weight", x) + 1e-5 < 0.952


def test_osn_protects_a_faint_task_beside_a_strong_one():
    strong, faint = torch.zeros(2, 200, 20)
    strong[:, :5], faint[:, 5:10] = 100 * torch.randn(200, 5), torch.randn(200, 5) / 100
    strategy = build(OSN, nn.Sequential(nn.Linear(20, 8), nn.ReLU(), nn.Linear(8, 2)), train_epochs=1)
    for x in (strong, faint):
        strategy.learn(TensorDataset(x, torch.arange(200) % 2))
    assert min(protected_share(strategy, "0.weight", x) for x in (strong, faint)) > 0.98


@pytest.mark.parametrize("samples", [24, 200])
@pytest.mark.parametrize(("kind", "options"), [(OSN, {}), (GPM, {}), (STIL, {"kept_samples": 0})])
def test_what_protects_a_task_holds_none_of_its_samples(kind, options, samples):
    model = nn.Sequential(nn.Linear(60, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
    parts = [blobs(seed, samples, (60,), noise=2) for seed in range(2)]
    strategy = trained(kind, stream(*(dataset(x, y, t) for t, (x, y) in enumerate(parts))), model, **options)
    tensors = list(tensors_in(strategy.method._parts.states()))
    turned = [each.mT for each in tensors if each.dim() > 1]
    rows = torch.cat([each.reshape(-1, 60).float() for each in tensors + turned if each.shape[-1:] == (60,)])
    seen = torch.cat([x for x, _ in parts])
    assert torch.cosine_similarity(rows[:, None], seen, dim=-1).abs().max() < 0.95


def test_the_memory_for_a_layer_s_inputs_is_bounded_by_its_rows_and_by_its_width():
    gram = InputGram()
    for count in range(10, 500, 10):
        assert gram.add(torch.randn(1, 10, 100)).nbytes <= min(8 * count * 100, 8 * 100 * 100)


def test_layers_that_wait_for_a_later_pass_get_the_same_bases(monkeypatch):
    def projections():
        bases = part_of(trained(GPM, stream(dataset(*blobs(0), 0))), Bases)
        return {name: bases.basis(name) @ bases.basis(name).mT for name in bases.state["bases"]}

    in_one_pass = projections()
    monkeypatch.setattr(capture, "MIN_GRAM_BYTES", 0)
    torch.testing.assert_close(projections(), in_one_pass, atol=1e-4, rtol=0)


@each_input
@pytest.mark.parametrize("weight_decay", [0, 0.01])
def test_a_large_layer_under_sgd_takes_the_steps_of_equations_6_and_7(inputs, weight_decay):
    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(400, 100, bias=False), nn.ReLU(), nn.Linear(100, 3))

    parts = [(INPUTS[inputs](x), y) for x, y in (blobs(seed, 96, (400,)) for seed in range(2))]
    rate = 1 / float(parts[1][0].square().mean().clamp(min=1)) / 100
    sgd = partial(torch.optim.SGD, lr=rate, momentum=0.9, weight_decay=weight_decay)
    first, second = stream(*(dataset(x, y, label) for label, (x, y) in enumerate(parts)))
    strategy, plain = trained(GPM, [first], network(), optimizer=sgd, train_epochs=1, energy=0.99), network()
    basis, start = part_of(strategy, Bases).basis("0.weight")[0], store_of(strategy).shared["0.weight"].clone()
    assert start.numel() * basis.shape[1] > fast_projection.MIN_WORK
    strategy.train(second, shuffle=False)

    weight, optimizer = plain[0].weight, sgd(plain.parameters())
    weight.data.copy_(start)
    for x, y in zip(*(part.split(16) for part in parts[1]), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(plain(x), y).backward()
        optimizer.step()
        weight.data -= (weight.data - start) @ basis @ basis.T
    moved = store_of(strategy).shared["0.weight"] - start
    assert (moved - (weight.data - start)).norm() < 0.01 * moved.norm()


def test_a_penalty_on_a_large_layer_is_projected_too():
    model = nn.Sequential(nn.Linear(400, 100), nn.ReLU(), nn.Linear(100, 3))
    first, second = stream(*(dataset(*blobs(seed, 96, (400,)), seed) for seed in range(2)))

    def criterion(logits, y):
        leaks.append(float(((model[0].weight.detach() - start) @ basis).abs().max()))
        return nn.functional.cross_entropy(logits, y) + model[0].weight.square().sum()

    strategy, leaks = trained(GPM, [first], model, optimizer=partial(torch.optim.SGD, lr=0.01), energy=0.99), []
    basis, start = part_of(strategy, Bases).basis("0.weight")[0], model[0].weight.detach().clone()
    strategy._criterion = criterion
    strategy.train(second)
    assert max(leaks) < 1e-5


@each_input
@each_optimizer
def test_osn_loses_nothing_by_projecting_several_steps_at_once(inputs, optimizer, monkeypatch):
    _, usual = learnt_and_final(OSN, inputs, optimizer)
    monkeypatch.setattr(masks, "REMASK_EVERY", 1)
    assert usual > learnt_and_final(OSN, inputs, optimizer)[1] - 0.02


@each_input
def test_stil_loses_nothing_by_keeping_the_gradient_of_equation_9_for_some_steps(inputs, monkeypatch):
    def logits():
        strategy = trained(STIL, tasks, train_epochs=6)
        assert any(strategy.similar_tasks(1).values())
        return strategy.predict(x, 1)

    x, y = blobs(0, 480, noise=1.5)
    x = INPUTS[inputs](x)
    tasks = stream(dataset(x[:240], y[:240], 0), dataset(x[240:], y[240:], 1))
    usual = logits()
    monkeypatch.setattr(transfer, "REFRESH_EVERY", 1)
    assert (usual - logits()).norm() < 0.03 * usual.norm()


@pytest.mark.parametrize("way", ["learn", "learning", "train"])
@pytest.mark.parametrize("labels", [(0,), (3,), (0, 1), (1, 0)])
@pytest.mark.parametrize("kind", [STIL, GPM])
def test_training_a_task_further_protects_its_earlier_data(kind, labels, way, recwarn):
    y, x = torch.arange(128) % 2, torch.zeros(128, 8)
    x[:, 0], x[:, 1] = 2.0 * y - 1, 1
    later = x.clone()
    later[:, 2] = x[:, 0]  # The later data has a new feature, and the opposite labels.
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
    strategy, task = (
        trained(kind, stream(*(dataset(x, y, label) for label in labels)), model, train_epochs=10),
        labels[0],
    )
    before = strategy.predict(x, task)
    if way == "learn":
        strategy.learn(TensorDataset(later, 1 - y), task)
    elif way == "train":
        strategy.train(stream(dataset(later, 1 - y, task)))
    else:
        with strategy.learning(TensorDataset(later, 1 - y), task):
            optimizer = torch.optim.Adam(strategy.model.train().parameters(), 0.01)
            for _ in range(80):
                optimizer.zero_grad()
                nn.functional.cross_entropy(strategy.model(later), 1 - y).backward()
                optimizer.step()
    torch.testing.assert_close(strategy.predict(x, task), before, atol=0.02, rtol=0)
    assert torch.equal(strategy.predict(later, task).argmax(1), 1 - y)
