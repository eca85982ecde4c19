"""Later training changes no logit of a finished task."""

from contextlib import nullcontext

import pytest
import timm
import torch
import torchvision
import transformers
from avalanche.core import SupervisedPlugin
from avalanche.models import IncrementalClassifier
from avalanche.training.plugins import LRSchedulerPlugin, ReplayPlugin
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from avalanche_ext import WSN, OSNPlus, STILPlus
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.errors import UnsafeModelError
from avalanche_ext.methods.osn.fast_masks import MaskedWeight
from avalanche_ext.serving.finished import FinishedTasks
from avalanche_ext.store.masks import Masks
from avalanche_ext.store.tasks import Store
from tests.helpers import ALL, APPROXIMATE, EXACT, Headed, accuracy, blob_stream, blobs, build, data_of, dataset, stream
from tests.helpers.architectures import BODIES, OPTIMIZERS

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")


class Clip(SupervisedPlugin):
    def before_update(self, strategy, **kwargs):
        nn.utils.clip_grad_norm_(strategy.model.parameters(), 1.0)


def changed_tasks(strategy, experiences, labels, autocast=False):
    """The tasks whose logits differ in any bit after some other task was trained."""
    finished, changed = {}, set()
    for experience, label in zip(experiences, labels, strict=True):
        with torch.autocast("cpu") if autocast else nullcontext():
            strategy.train(experience)
        x, _ = data_of(experience)
        finished[label] = x, strategy.predict(x, label)
        changed |= {old for old, (x, logits) in finished.items() if not torch.equal(strategy.predict(x, old), logits)}
    return changed


def step_scheduler(optimizer):
    return LRSchedulerPlugin(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))


def random_case(kind, body, head, optimizer, tasks, global_classes=True, extras=False, autocast=False):
    torch.manual_seed(0)
    features, shape = BODIES[body]()
    last = {"plain": lambda: nn.Linear(16, 20), "growing": lambda: IncrementalClassifier(16)}
    model = Headed(features, 16) if head == "multi" else nn.Sequential(features, last[head]())
    plugins = {"plugins": [Clip(), ReplayPlugin(12)], "scheduler": step_scheduler} if extras else {}
    strategy = build(kind, model, OPTIMIZERS[optimizer], train_epochs=2, allow_revisit=True, **plugins)
    data = [
        dataset(*blobs(index, samples, shape, classes, 4 * index * global_classes), label)
        for index, (label, samples, classes) in enumerate(tasks)
    ]
    return changed_tasks(strategy, stream(*data), [label for label, *_ in tasks], autocast)


@settings(max_examples=120)
@given(
    st.sampled_from(EXACT),
    st.sampled_from(list(BODIES)),
    st.sampled_from(["multi", "plain", "growing"]),
    st.sampled_from(list(OPTIMIZERS)),
    st.lists(st.tuples(st.sampled_from([0, 1, 7, 42]), st.integers(1, 50), st.integers(2, 4)), min_size=2, max_size=4),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_random_models_optimizers_and_streams(kind, body, head, optimizer, tasks, global_classes, extras, autocast):
    autocast = autocast and body not in ("lstm", "gru")  # Not every processor has their bfloat16 kernels.
    assert random_case(kind, body, head, optimizer, tasks, global_classes, extras, autocast) == set()


def _reading_the_latest(unprotected):
    def values(self, task, own=Store.values):
        return own(self, task) | {n: v for n, v in own(self, self.labels[-1]).items() if unprotected(n)}

    return Store, "values", values


PROTECTIONS = {
    "own biases": (STILPlus, *_reading_the_latest(lambda name: name.endswith("6.bias"))),
    "own statistics": (OSNPlus, *_reading_the_latest(lambda name: "running_" in name)),
    "own norm gains": (WSN, *_reading_the_latest(lambda name: name.endswith("3.weight"))),
    "own changes": (STILPlus, *_reading_the_latest(lambda name: name.endswith("0.weight"))),
    "own weights": (OSNPlus, *_reading_the_latest(lambda name: name.endswith("0.weight"))),
    "own mask": (WSN, Masks, "of", lambda self, task, name: self.union(name)),
    "frozen weights": (WSN, MaskedWeight, "freeze", lambda *_: None),
    "weights in use": (WSN, CurrentTask, "used", lambda self, name: torch.zeros_like(self.tensors[name]).bool()),
}


@pytest.mark.parametrize("protection", PROTECTIONS)
def test_without_a_protection_the_check_names_the_task_and_without_both_the_property_fails(protection, monkeypatch):
    kind, *replacement = PROTECTIONS[protection]
    case = (kind, "norms", "multi", "sgd", [(0, 48, 3), (1, 48, 3)])
    assert random_case(*case) == set()
    monkeypatch.setattr(*replacement)
    with pytest.raises(UnsafeModelError, match="Task 0 no longer gives the logits"):
        random_case(*case)
    monkeypatch.setattr(FinishedTasks, "verify", lambda *_: None)
    assert random_case(*case) == {0}


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("kind", ALL)
def test_each_task_is_learnt_and_kept(kind, body):
    features, shape = BODIES[body]()
    experiences = blob_stream((3, 1), shape=shape, samples=96)
    strategy = build(kind, Headed(features, 16), train_epochs=10)
    changed = changed_tasks(strategy, experiences, (3, 1))
    assert kind in APPROXIMATE or not changed
    assert min(accuracy(strategy, experiences[0], 3), accuracy(strategy, experiences[1], 1)) > 0.85


class TinyBert(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        self.encoder = transformers.BertModel(transformers.BertConfig(vocab_size=30, **sizes))
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.encoder(x).last_hidden_state.mean(1))


REAL_MODELS = {
    "resnet18": lambda: torchvision.models.resnet18(num_classes=3),
    "mobilenet_v3": lambda: torchvision.models.mobilenet_v3_small(num_classes=3),
    "vit": lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=3),
    "timm": lambda: timm.create_model("resnet18", num_classes=3, channels=(8, 8, 16, 16)),
    "bert": TinyBert,
}


@pytest.mark.parametrize("name", REAL_MODELS)
@pytest.mark.parametrize("kind", EXACT)
def test_real_architectures(kind, name):
    model = REAL_MODELS[name]()
    keys, model_class = list(model.state_dict()), type(model)
    experiences = blob_stream((0, 1), samples=8, shape="tokens" if name == "bert" else (3, 32, 32))
    strategy = build(kind, model, train_epochs=1)
    assert changed_tasks(strategy, experiences, (0, 1)) == set()
    assert (list(model.state_dict()), type(model)) == (keys, model_class)
    x, _ = data_of(experiences[0])
    assert not torch.equal(strategy.predict(x, 0), strategy.predict(x, 1))
    assert "taken as random" in strategy.summary()


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("body", ["norms", "conv1d", "conv2d", "oddities", "transformer", "lstm"])
@pytest.mark.parametrize("kind", APPROXIMATE)
def test_approximate_methods_forget_only_through_their_projected_steps(kind, body, optimizer):
    features, shape = BODIES[body]()
    closed = {"shared_fraction": 0} if kind.__name__ == "OSN" else {"energy": 1.0}
    closed |= {"refresh_statistics": False} if kind.__name__ == "STIL" else {}
    closed |= {"SGP": {"alpha": 1e12}, "CUBER": {"min_correlation": 1}}.get(kind.__name__, {})
    experiences = blob_stream((0, 1), shape=shape, samples=24)
    strategy = build(kind, Headed(features, 16), OPTIMIZERS[optimizer], **closed)
    x, _ = data_of(experiences[0])
    strategy.train(experiences[0])
    before = strategy.predict(x, 0)
    strategy.train(experiences[1])
    torch.testing.assert_close(strategy.predict(x, 0), before, atol=2e-4, rtol=0)
