"""The check before training, layer rules, and pretrained weights."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from avalanche_ext import GPM, OSN, WSN, OSNPlus, STILPlus, SupSup, register_layer
from avalanche_ext.errors import InputError, UnsafeModelError
from avalanche_ext.inspection import layers
from avalanche_ext.inspection.layers import rule_for
from tests.helpers import (
    ALL,
    Headed,
    accuracy,
    blob_stream,
    blobs,
    build,
    dataset,
    same_predictions,
    seeds,
    stream,
    trained,
)
from tests.helpers.architectures import Oddities, Unknown


class RunningShift(nn.Module):
    def __init__(self, after_calls=0):
        super().__init__()
        self.shift, self.calls, self.after_calls = torch.zeros(12), 0, after_calls

    def forward(self, x):
        self.calls += self.training
        if self.training and self.calls > self.after_calls:
            self.shift = self.shift + 0.1
        return x - self.shift


def test_one_error_lists_every_unsafe_module_with_its_fix():
    model = nn.Sequential(RunningShift(), nn.Linear(12, 12), nn.Linear(12, 12), nn.Linear(12, 3))
    model[2].weight.data = model[1].weight.data
    with pytest.raises(UnsafeModelError) as refusal:
        build(WSN, model).train(blob_stream()[0])
    assert "2.weight shares memory with 1.weight. Tie them" in str(refusal.value)
    assert "- 0 changes shift, calls outside its parameters and buffers" in str(refusal.value)
    assert not model[0].shift.any()


def test_lazy_layers_are_named():
    with pytest.raises(UnsafeModelError, match="0.weight is lazy.*Run one batch"):
        build(WSN, nn.Sequential(nn.LazyLinear(3))).train(blob_stream()[0])


def test_hidden_state_that_starts_late_stays_with_each_task_also_in_the_file(tmp_path):
    def model():
        return nn.Sequential(RunningShift(after_calls=15), nn.Linear(12, 3))

    first, *later = blob_stream()
    strategy, x = trained(STILPlus, [first], model()), torch.randn(4, 12)
    before = strategy.predict(x, 0)
    strategy.train(later)
    assert strategy.model[0].shift.any()
    assert torch.equal(strategy.predict(x, 0), before)
    strategy.save(tmp_path / "state")
    loaded = build(STILPlus, model())
    loaded.load(tmp_path / "state")
    assert same_predictions(strategy, loaded, range(3))


def policies(strategy):
    return {
        line.split()[0]: "projected" if "projected" in line else line[-8:] for line in strategy.summary().splitlines()
    }


def test_a_weight_is_projected_only_where_a_rule_sees_all_its_uses():
    found = policies(trained(GPM, blob_stream([0]), Headed(Oddities(), 16)))
    assert [name for name, policy in found.items() if policy == "projected"] == [
        "body.first.weight",
        "body.twice.weight",
    ]
    assert found["body.direct.weight"] == found["body.mixing"] == found["body.average"] == "per task"


def test_a_registered_rule_replaces_the_general_one(monkeypatch):
    monkeypatch.setattr(layers, "_RULES", dict(layers._RULES))
    assert policies(trained(GPM, blob_stream([0]), Headed(Unknown(), 16)))["body.kernel"] == "per task"
    register_layer(Unknown, lambda layer, x: {"kernel": x})
    assert policies(trained(GPM, blob_stream([0]), Headed(Unknown(), 16)))["body.kernel"] == "projected"
    register_layer(Unknown, lambda layer, x: {"kernel": x[:, :5]})
    with pytest.raises(UnsafeModelError, match="rule for body.kernel"):
        trained(GPM, blob_stream([0]), Headed(Unknown(), 16))


@pytest.fixture(scope="module")
def pretrained():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 8))
    optimizer, (x, y) = torch.optim.Adam(model.parameters(), 0.02), blobs(0, 400, classes=8, noise=1.0)
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model, x, y


def test_supsup_refuses_to_replace_pretrained_weights(pretrained):
    with pytest.raises(InputError, match="Use WSN"):
        trained(SupSup, blob_stream([0]), copy.deepcopy(pretrained[0]))


@pytest.mark.parametrize("kind", [kind for kind in ALL if kind is not SupSup])
def test_the_first_task_keeps_what_a_pretrained_model_knows(kind, pretrained):
    model, x, y = pretrained
    slow = {"optimizer": lambda p: torch.optim.SGD(p, 1e-4), "train_epochs": 1}
    strategy = trained(kind, stream(dataset(x[y < 2], y[y < 2], 0)), copy.deepcopy(model), **slow)
    assert "taken as pretrained" in strategy.summary()
    assert accuracy(strategy, stream(dataset(x, y))[0], 0) > 0.97


@pytest.mark.parametrize("kind", [WSN, OSN, OSNPlus])
def test_masks_prune_a_model_declared_not_pretrained(kind, pretrained):
    strategy = trained(kind, blob_stream([0]), copy.deepcopy(pretrained[0]), pretrained=False, density=0.25)
    assert (strategy.export(0)[2].weight == 0).float().mean() >= 0.75


@pytest.mark.parametrize("kind", ALL)
def test_a_layer_frozen_after_the_first_task_keeps_what_it_learnt(kind):
    first, second = blob_stream((0, 1))
    model = nn.Sequential(nn.Linear(12, 200), nn.ReLU(), nn.Linear(200, 16), nn.ReLU(), nn.Linear(16, 3))
    strategy = trained(kind, [first], model, **({"shared_fraction": 0} if kind is OSN else {}))
    model[0].requires_grad_(False)
    strategy.train(second)
    assert torch.equal(strategy.export(1)[0].weight, strategy.export(0)[0].weight)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("kind", ALL)
def test_other_float_types(kind, dtype):
    data = [blobs(seed) for seed in range(2)]
    experiences = stream(*(dataset(x.to(dtype), y, label) for label, (x, y) in enumerate(data)))
    model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 3)).to(dtype)
    strategy = trained(kind, experiences, model, train_epochs=8)
    assert min(accuracy(strategy, experience, task) for task, experience in enumerate(experiences)) > 0.85


@pytest.mark.parametrize("kind", ALL)
def test_sparse_gradients(kind):
    experiences = blob_stream((0, 1), shape="tokens")
    model = nn.Sequential(nn.Embedding(30, 8, sparse=True), nn.Flatten(), nn.Linear(48, 3))
    strategy = trained(kind, experiences, model, optimizer=lambda p: torch.optim.SGD(p, 0.2), train_epochs=8)
    assert min(accuracy(strategy, experience, task) for task, experience in enumerate(experiences)) > 0.85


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
