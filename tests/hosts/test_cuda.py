import pytest
import torch
from avalanche.core import SupervisedPlugin

from avalanche_ext.core.tree import map_leaves
from tests.helpers import ALL, EXACT, Headed, blob_stream, build, data_of, store_of, trained
from tests.helpers.architectures import BODIES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.mark.parametrize("body", ["norms", "conv2d", "lstm", "transformer"])
@pytest.mark.parametrize("kind", EXACT)
def test_the_promise_holds(kind, body):
    features, shape = BODIES[body]()
    first, second = blob_stream((0, 1), shape=shape)
    strategy, (x, _) = trained(kind, [first], Headed(features, 16), device="cuda"), data_of(first)
    before = strategy.predict(x, 0)
    strategy.train(second)
    torch.testing.assert_close(strategy.predict(x, 0), before, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ALL)
def test_state_stays_on_the_device_and_loads_on_a_cpu(kind, tmp_path):
    strategy, devices, x = trained(kind, blob_stream(), device="cuda"), set(), torch.randn(4, 12)
    state = [store_of(strategy).tree(), strategy.method._parts.states()]
    map_leaves(state, lambda leaf: torch.is_tensor(leaf) and devices.add(leaf.device.type))
    assert devices == {"cuda"}
    strategy.save(tmp_path / "state")
    on_cpu = build(kind)
    on_cpu.load(tmp_path / "state")
    torch.testing.assert_close(on_cpu.predict(x, 1), strategy.predict(x, 1).cpu(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ALL)
def test_an_ordinary_step_never_waits_for_the_device(kind):
    class Watch(SupervisedPlugin):
        def after_training_iteration(self, strategy, **kwargs):
            torch.cuda.set_sync_debug_mode("error" if 1 <= strategy.clock.train_exp_iterations < 5 else "default")

    model = torch.nn.Sequential(torch.nn.Linear(12, 32), torch.nn.ReLU(), torch.nn.Linear(32, 3))
    try:
        strategy = trained(kind, blob_stream(samples=320), model, device="cuda", plugins=[Watch()])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert strategy.finished_tasks() == [0, 1, 2]
