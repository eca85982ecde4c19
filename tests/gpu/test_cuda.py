"""These run on a real GPU if there is one. Otherwise test_simulated.py runs them on the simulated one."""

import sys
from contextlib import contextmanager

import pytest
import torch
import torchvision
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_ext import GPM, ONE, OSN, STIL, WSN, load, models
from avalanche_ext.core.tree import map_leaves
from avalanche_ext.engine import scaling
from avalanche_ext.methods.one import ONEPlugin
from avalanche_ext.streams import from_datasets
from tests.helpers import (
    ALL,
    EXACT,
    MODELS,
    Headed,
    accuracy,
    blob_stream,
    blobs,
    build,
    data_of,
    on_host,
    store_of,
)
from tests.helpers import trained as trained_on_cpu
from tests.helpers.architectures import BODIES

simulated = sys.modules.get("tests.gpu.simulated")
GPU = simulated.NAME if simulated else "cuda"
gpu = getattr(torch, GPU)
pytestmark = pytest.mark.skipif(not gpu.is_available(), reason="test_simulated.py runs it")
needs_counts = pytest.mark.skipif(not simulated, reason="only the simulated GPU counts")


def trained(kind, experiences, model=None, **options):
    return trained_on_cpu(kind, experiences, model, device=GPU, **options)


def dense_model():
    return nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 3))


@contextmanager
def convolutions_in_tf32(is_on):
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = is_on
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(simulated.flags if simulated else {}, "tf32", is_on)
            yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


@pytest.mark.parametrize("body", ["norms", "conv2d", "transformer", *([] if simulated else ["lstm"])])
@pytest.mark.parametrize("kind", EXACT)
def test_the_promise_holds(kind, body):
    features, shape = BODIES[body]()
    first, second = blob_stream((0, 1), shape=shape)
    strategy, (x, _) = trained(kind, [first], Headed(features, 16), train_epochs=1), data_of(first)
    before = strategy.predict(x, 0)
    strategy.train(second)
    torch.testing.assert_close(strategy.predict(x, 0).cpu(), before.cpu(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ALL)
def test_state_stays_on_the_device_and_loads_on_a_cpu(kind, tmp_path):
    strategy, devices, x = trained(kind, blob_stream(), train_epochs=1), set(), torch.randn(4, 12)
    state = [store_of(strategy).tree(), strategy.method._parts.states()]
    map_leaves(state, lambda leaf: torch.is_tensor(leaf) and devices.add(leaf.device.type))
    assert devices == {GPU}
    strategy.save(tmp_path / "state")
    on_cpu = build(kind)
    on_cpu.load(tmp_path / "state")
    torch.testing.assert_close(on_cpu.predict(x, 1), strategy.predict(x, 1).cpu(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ALL)
def test_an_ordinary_step_never_waits_for_the_device(kind):
    class Watch(SupervisedPlugin):
        def after_training_iteration(self, strategy, **kwargs):
            gpu.set_sync_debug_mode("error" if 1 <= strategy.clock.train_exp_iterations < 9 else "default")

    try:
        strategy = trained(kind, blob_stream(samples=320), dense_model(), plugins=[Watch()], train_epochs=1)
    finally:
        gpu.set_sync_debug_mode("default")
    assert strategy.finished_tasks() == [0, 1, 2]


@needs_counts
@pytest.mark.parametrize("kind", [WSN, OSN])
def test_a_float16_step_waits_only_for_the_loss_scale(kind):
    class Watch(SupervisedPlugin):
        def after_training_iteration(self, strategy, **kwargs):
            waits.append(simulated.total("wait"))

    waits, model = [], MODELS["plain"]()  # Avalanche's own heads wait at every call.
    with torch.autocast(GPU, torch.float16):
        trained(kind, blob_stream((0, 1), samples=160), model, plugins=[Watch()], train_epochs=1)
    assert waits[16] - waits[11] == 5


@needs_counts
def test_a_tasks_start_and_end_wait_no_more_often_in_a_deeper_model():
    def waits(depth):
        model = nn.Sequential(*(nn.Linear(12, 12) for _ in range(depth)), nn.BatchNorm1d(12), nn.Linear(12, 3))
        first, second = blob_stream((0, 1))
        strategy, before = trained(ONE, [first], model, train_epochs=1), simulated.total("wait")
        strategy.train(second)
        return simulated.total("wait") - before

    assert waits(8) == waits(1)


@pytest.mark.parametrize("kind", ALL)
def test_tasks_are_learnt_although_the_first_float16_steps_overflow(kind, monkeypatch):
    monkeypatch.setattr(scaling, "FIRST_SCALE", 2.0**22)
    with torch.autocast(GPU, torch.float16):
        strategy = trained(kind, tasks := blob_stream((0, 1)), dense_model(), train_epochs=6)
    assert strategy._runner.scaling._scaler.get_scale() < 2**22
    assert min(accuracy(strategy, experience, task) for task, experience in enumerate(tasks)) > 0.8


@pytest.mark.parametrize("is_half", [False, True])
def test_a_protected_model_learns_a_new_class_and_goes_on_from_its_file(is_half, tmp_path):
    old, new = blobs(100, 128), blobs(1, 128, first_class=1)
    known = trained(ONE, blob_stream((0,)), dense_model(), train_epochs=6).export(0)
    with torch.autocast(GPU, torch.float16, is_half):
        strategy = build(STIL, known, device=GPU, train_epochs=6)
        strategy.protect(old[0])
        strategy.save(tmp_path / "state")
        strategy = build(STIL, dense_model(), device=GPU, train_epochs=6)
        strategy.load(tmp_path / "state")
        strategy.learn(TensorDataset(*new))
    assert min(strategy.evaluate(TensorDataset(*each))["accuracy"] for each in (old, new)) > 0.9


def test_the_self_check_does_not_depend_on_tf32(tmp_path):
    def network():
        return torchvision.models.mobilenet_v2(num_classes=3, width_mult=0.25)

    first, second = blob_stream((0, 1), shape=(3, 32, 32), samples=32)
    with convolutions_in_tf32(True):
        strategy = trained(ONE, [first], network(), train_epochs=1)
        strategy.save(tmp_path / "state")
    assert load(tmp_path / "state", network()).finished_tasks() == [0]
    with convolutions_in_tf32(False):
        strategy.train(second)
    with convolutions_in_tf32(True):
        strategy.method._finished.verify(0)
        strategy.method._finished.verify(1)


def test_a_large_layer_keeps_its_own_forward_which_data_parallel_copies():
    class Watch(SupervisedPlugin):
        def before_forward(self, strategy, **kwargs):
            replaced.append("forward" in vars(strategy.model[0]))

    replaced, model = [], nn.Sequential(nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 3))
    trained(GPM, blob_stream((0, 1), shape=(200,), samples=128), model, plugins=[Watch()], train_epochs=1)
    assert replaced and not any(replaced)


def test_a_plugin_under_autocast_takes_the_loss_in_float32():
    class Watch(SupervisedPlugin):
        def before_backward(self, strategy, **kwargs):
            types.add((strategy.mb_output.dtype, strategy.loss.dtype))

    types = set()
    with torch.autocast(GPU, torch.float16):
        on_host(Naive, ONEPlugin(), Watch(), device=GPU, train_epochs=1).train(blob_stream()[0])
    assert types == {(torch.float16, torch.float32)}


@pytest.mark.parametrize("kind", [STIL, OSN])
def test_deterministic_mode_trains(kind, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    tasks, x = blob_stream((0, 1), shape=(3, 12, 12), samples=160), torch.randn(4, 3, 12, 12)
    torch.use_deterministic_algorithms(True)
    try:
        model = models.convnet((3, 12, 12), 3, 0.25)
        strategy = trained(kind, tasks, model, train_epochs=2, infer_task=True, router_size=72, basis_samples=16)
    finally:
        torch.use_deterministic_algorithms(False)
    assert strategy.predict(x).shape == (4, 3)


@pytest.mark.parametrize("side", [2, 4, 7])
def test_average_pooling_equals_torchs(side):
    x = torch.randn(2, 3, side, side + 3)
    torch.testing.assert_close(models.layers.AveragePool(4)(x.to(GPU)).cpu(), nn.AdaptiveAvgPool2d(4)(x))


def benchmark_on_the_gpu():
    parts = [blobs(task) for task in range(2)]
    parts = [TensorDataset(x.to(GPU), y.to(GPU)) for x, y in parts]
    return from_datasets(parts, parts)


def test_the_command_picks_the_gpu_and_reads_data_that_lies_on_it(compare):
    status, runs = compare(
        f"--benchmark {__name__}.benchmark_on_the_gpu --device auto --strategies stil osn ewc lwf gem"
    )
    assert status == 0 and {run["settings"]["device"] for run in runs} == {GPU}


def test_the_command_says_when_it_leaves_a_gpu_unused(compare, capsys):
    assert compare("--strategies one")[0] == 0
    assert "There is a GPU, but this job runs on the CPU" in capsys.readouterr().err
