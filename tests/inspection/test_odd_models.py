"""Whatever a model does between tasks, finished ones stay, or the user is told."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import TrainEvalModel
from avalanche.training.plugins import EvaluationPlugin
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.ao import quantization

from avalanche_ext import ONE, STIL, WSN, OSNPlus, STILPlus, load
from avalanche_ext.errors import UnsafeModelError
from tests.helpers import (
    EXACT,
    accuracy,
    blob_stream,
    blobs,
    build,
    data_of,
    dataset,
    same_predictions,
    stream,
    trained,
)
from tests.helpers.odd_models import ODD_MODELS, Switching, hidden

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")


def disjoint(tasks):
    return stream(*(dataset(*blobs(i, samples, first_class=3 * i), label) for i, (label, samples) in enumerate(tasks)))


@settings(max_examples=40)
@given(
    st.sampled_from([*EXACT, ONE]),
    st.sampled_from([name for name in ODD_MODELS if "compiled" not in name]),
    st.lists(st.tuples(st.sampled_from([0, 1, 7]), st.sampled_from([3, 17, 33, 65, 101])), min_size=2, max_size=4),
)
def test_no_logit_of_a_finished_task_changes(kind, name, tasks):
    torch.manual_seed(0)
    if name == "progressive":  # Avalanche's PNN takes each task once.
        tasks = list(dict(tasks).items())
    strategy, x, logits = build(kind, ODD_MODELS[name](), train_epochs=1, allow_revisit=True), torch.randn(5, 12), {}
    with ThreadPoolExecutor(2) as pool:
        for experience, (label, _) in zip(disjoint(tasks), tasks, strict=True):
            logits.pop(label, None)
            during = {task: pool.submit(strategy.predict, x, task) for task in logits}
            strategy.train(experience)
            getattr(strategy.model, "next_task", lambda: None)()
            for task, expected in logits.items():
                assert torch.equal(during[task].result(), expected) and torch.equal(strategy.predict(x, task), expected)
            logits[label] = strategy.predict(x, label)


@pytest.mark.parametrize("name", ODD_MODELS)
@pytest.mark.parametrize("kind", [WSN, OSNPlus, STIL])
def test_each_is_learnt_evaluated_and_served(kind, name, tmp_path):
    tasks, evaluator = disjoint([(0, 64), (1, 64)]), EvaluationPlugin(accuracy_metrics(experience=True))
    strategy = build(kind, ODD_MODELS[name](), train_epochs=8, evaluator=evaluator)
    for task, experience in enumerate(tasks):
        if task and name == "switching":
            strategy.model.next_task()
        strategy.train(experience)
        results = strategy.eval(tasks)
    assert list(results.values()) == [accuracy(strategy, experience, task) for task, experience in enumerate(tasks)]
    assert min(results.values()) > 0.9
    strategy.save(tmp_path / "state", inference_only=True)
    module, x = (
        load(tmp_path / "state", Switching(2) if name == "switching" else ODD_MODELS[name]()),
        torch.randn(4, 12),
    )
    assert all(torch.equal(module(x, task), strategy.predict(x, task)) for task in (0, 1))


class Global(nn.Linear):
    shift, layer = 0, None

    def forward(self, x):
        return (super().forward(x) if Global.layer is None else Global.layer(x)) + Global.shift


@pytest.mark.parametrize("kind", [STILPlus, STIL])
def test_a_change_outside_the_model_names_the_task_and_loses_nothing(kind, monkeypatch):
    first, second = blob_stream((4, 5))
    strategy, x = trained(kind, [first], nn.Sequential(*hidden(), Global(24, 3))), torch.randn(3, 12)
    before = strategy.predict(x, 4)
    with monkeypatch.context() as patch, pytest.raises(UnsafeModelError, match="Task 4 no longer gives"):
        patch.setattr(Global, "shift", 1)
        strategy.train(second)
    assert strategy.clock.train_iterations == 12
    assert torch.equal(strategy.predict(x, 4), before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.jit.script(nn.Linear(12, 3)), "TorchScript"),
        (lambda: TrainEvalModel(nn.Linear(12, 8), nn.Linear(8, 3), nn.Linear(8, 3)), "TrainEvalModel"),
    ],
)
def test_what_cannot_be_protected_is_refused_by_name(make, message):
    with pytest.raises(UnsafeModelError, match=message):
        build(WSN, make()).train(blob_stream()[0])


def test_a_layer_reached_through_a_global_is_refused(monkeypatch):
    model = Global(12, 3)
    model.inner = nn.Linear(12, 3)
    monkeypatch.setattr(Global, "layer", model.inner)
    with pytest.raises(UnsafeModelError, match="inner.weight, inner.bias is reached from outside"):
        build(WSN, model).train(blob_stream()[0])


def test_a_multi_task_model_trains_in_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(ODD_MODELS["parallel"]().module, find_unused_parameters=True)
        strategy = trained(STILPlus, tasks := blob_stream((0, 1)), model, train_epochs=6)
    finally:
        torch.distributed.destroy_process_group()
    assert min(accuracy(strategy, experience, task) for task, experience in enumerate(tasks)) > 0.9


def test_a_quantization_aware_model_is_saved_and_loaded(tmp_path):
    def model():
        layers = nn.Sequential(quantization.QuantStub(), *hidden(), nn.Linear(24, 3), quantization.DeQuantStub())
        layers.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(layers)

    strategy, loaded = trained(STILPlus, tasks := blob_stream((0, 1)), model()), build(STILPlus, model())
    strategy.save(tmp_path / "state")
    loaded.load(tmp_path / "state")
    assert same_predictions(strategy, loaded, (0, 1))
    assert torch.equal(strategy.predict(x := data_of(tasks[0])[0], 0), strategy.predict(x, 0))
