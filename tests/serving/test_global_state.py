"""Nothing that serves a prediction touches a global generator or patches torch, so other threads are safe."""

import pytest
import torch
from torch import nn

from avalanche_ext import STILPlus, load
from tests.helpers import MODELS, Headed, growing_stream, trained


@pytest.mark.parametrize("head", MODELS)
def test_loading_predicting_and_exporting_leave_the_generators_alone(head, tmp_path, monkeypatch):
    strategy, model, x = trained(STILPlus, growing_stream()[:2], MODELS[head]()), MODELS[head](), torch.randn(4, 12)
    strategy.save(tmp_path / "state")
    before = torch.get_rng_state()
    monkeypatch.setattr(torch, "set_rng_state", None)  # Putting the state back would undo another thread's draws.
    logits = load(tmp_path / "state", model)(x, 8)
    torch.testing.assert_close(strategy.export(8)(x), logits)
    assert torch.equal(torch.get_rng_state(), before)


class Watching(Headed):
    seen = []

    def forward_single_task(self, x, task_label):
        Watching.seen.append((nn.Module.__call__, nn.Module.__getattr__))
        return super().forward_single_task(x, task_label)


def test_export_does_not_patch_torch_and_runs_each_hook_once():
    model, x = Watching(nn.Linear(12, 8), 8), torch.randn(4, 12)
    model.body.register_forward_hook(lambda module, inputs, outputs: 2 * outputs)
    strategy = trained(STILPlus, growing_stream()[:1], model)
    Watching.seen.clear()
    exported = strategy.export(3)
    assert isinstance(exported, torch.fx.GraphModule)
    assert set(Watching.seen) == {(nn.Module.__call__, nn.Module.__getattr__)}
    torch.testing.assert_close(exported(x), strategy.predict(x, 3))
