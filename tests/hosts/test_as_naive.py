"""What trains under Avalanche's Naive trains as well here, or the user is told why not."""

import numpy as np
import pytest
import torch
from avalanche.benchmarks import split_online_stream
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.core import SupervisedPlugin
from avalanche.models.utils import FeatureExtractorModel
from avalanche.training import Naive
from avalanche.training.plugins import FeatureDistillationPlugin, LRSchedulerPlugin
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import TensorDataset

from avalanche_ext import GPM, ONE, OSN, STIL, WSN, OSNPlus, STILPlus
from avalanche_ext.errors import InputError
from tests.helpers import (
    ALL,
    accuracy,
    blob_stream,
    blobs,
    build,
    dataset,
    same_predictions,
    split_benchmark,
    stream,
    trained,
)
from tests.helpers.architectures import BODIES, OPTIMIZERS
from tests.helpers.odd_models import hidden

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 24), *middle, nn.ReLU(), nn.Linear(24, 3))


class Pair(nn.Module):
    def forward(self, x):
        return x, x.square().mean()


TARGETS = {
    "classes": (3, lambda y: y, nn.CrossEntropyLoss()),
    "one-hot": (3, lambda y: torch.eye(3)[y], nn.CrossEntropyLoss()),
    "binary": (1, lambda y: (y[:, None] == 0).float(), nn.BCEWithLogitsLoss()),
    "real": (2, lambda y: torch.stack([y, -y], 1) / 3, nn.MSELoss()),
}


@settings(max_examples=40)
@given(
    st.sampled_from([ONE, ONE, *ALL]),
    st.sampled_from(list(BODIES)),
    st.sampled_from(list(TARGETS)),
    st.sampled_from(list(OPTIMIZERS)),
    st.sampled_from([(9, 4), (33, 16), (65, 10), (129, 200), (4, 1)]),
    st.booleans(),
    st.booleans(),
)
def test_ordinary_set_ups(kind, body, target, optimizer, sizes, has_pair, has_index):
    (outputs, encode, loss), (samples, batch) = TARGETS[target], sizes

    def train(kind, **options):
        torch.manual_seed(0)
        features, shape = BODIES[body]()
        model, (x, y) = nn.Sequential(features, nn.Linear(16, outputs), *[Pair()] * has_pair), blobs(0, samples, shape)
        data = AvalancheDataset([TensorDataset(x, encode(y), *[torch.arange(samples)] * has_index)])
        criterion = (lambda pair, y: loss(pair[0], y) + 0.01 * pair[1]) if has_pair else loss
        arguments = {"criterion": criterion, "train_mb_size": batch, "eval_mb_size": batch, "evaluator": None}
        strategy = kind(model=model, optimizer=OPTIMIZERS[optimizer](model.parameters()), **arguments, **options)
        strategy.train(stream(data, data))
        strategy.eval(stream(data))
        return strategy, x

    try:
        train(Naive)
    except ValueError:  # batch norm on a single row
        return
    except KeyError as error:  # In torch 2.6, Naive loses Adagrad's state. Ours must still train.
        if (optimizer, error.args) != ("adagrad", ("sum",)):
            raise
    strategy, x = train(kind, allow_revisit=True)
    assert strategy.finished_tasks() == [0]
    assert strategy.predict(x, 0).shape == (samples, outputs)


def test_a_stray_last_row_under_batch_norm_adds_no_gradient():
    norms = []

    class Record(SupervisedPlugin):
        def after_backward(self, strategy, **kwargs):
            norms.append(float(strategy.model[0].weight.grad.norm()))

    trained(ONE, blob_stream([0], samples=33), mlp(nn.BatchNorm1d(24)), plugins=[Record()], train_epochs=1)
    assert [norm > 0 for norm in norms] == [True, True, False]


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("kind", [STIL, OSN, STILPlus])
def test_our_passes_keep_to_the_users_batch_size(kind, fixed):
    sizes = set()

    class Sized(nn.BatchNorm1d):
        def forward(self, x):
            outputs = super().forward(x.view(10, 24) if fixed else x)
            sizes.add(len(x))
            return outputs

    strategy = build(kind, mlp(Sized(24, track_running_stats=False)), train_mb_size=10)
    strategy.train(blob_stream(samples=131), drop_last=True)
    assert strategy.finished_tasks() == [0, 1, 2]
    assert 2 <= min(sizes) <= max(sizes) == 10


@pytest.mark.parametrize("kind", ALL)
def test_our_passes_use_the_subclasss_forward_and_criterion(kind):
    class Own(kind):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.head = self.model[-1]

        def forward(self):
            return self.head(self.model[:-1](self.mb_x[:, 1:] * self.mbatch[2]))

        def criterion(self):
            return nn.functional.cross_entropy(self.mb_output, self.mb_y)

    def task(label):
        x, y = blobs(label, shape=(13,))
        return AvalancheDataset([TensorDataset(x, y, torch.ones(64, 1), torch.full((64,), label))])

    right = []

    class Score(SupervisedPlugin):
        def after_eval_iteration(self, strategy, **kwargs):
            right.append(strategy.mb_output.argmax(1) == strategy.mb_y)

    tasks = stream(task(0), task(1))
    trained(Own, tasks, mlp(), criterion=None, plugins=[Score()], train_epochs=8).eval(tasks)
    assert torch.cat(right).float().mean() > 0.95


@pytest.mark.parametrize("kind", [OSN, OSNPlus])
def test_other_plugins_see_only_avalanches_own_pass(kind):
    class Check(SupervisedPlugin):
        def before_backward(self, strategy, **kwargs):
            torch.testing.assert_close(strategy.model.train_classifier(strategy.model.features), strategy.mb_output)

    model, benchmark = FeatureExtractorModel(nn.Sequential(*hidden()), nn.Linear(24, 6)), split_benchmark()
    strategy = trained(kind, benchmark.train_stream, model, plugins=[FeatureDistillationPlugin(0.01), Check()])
    assert accuracy(strategy, benchmark.test_stream[0], 0) > 0.9


class Averaging(SupervisedPlugin):
    def before_training_exp(self, strategy, **kwargs):
        self.seen = []

    def after_update(self, strategy, **kwargs):
        self.seen.append([parameter.detach().clone() for parameter in strategy.model.parameters()])

    def after_training_exp(self, strategy, **kwargs):
        for parameter, values in zip(strategy.model.parameters(), zip(*self.seen, strict=True), strict=True):
            parameter.detach().copy_(torch.stack(values).mean(0))


@pytest.mark.parametrize("kind", ALL)
def test_weights_copied_in_at_a_tasks_end_are_what_is_stored(kind):
    masked = {"density": 0.3, "score_lr": 0.05} if kind is WSN else {}
    strategy = trained(kind, blob_stream((0, 1)), mlp(), plugins=[averaging := Averaging()], train_epochs=8, **masked)
    assert torch.equal(strategy.export(1)[-1].bias, torch.stack([step[-1] for step in averaging.seen]).mean(0))
    assert not masked or (strategy.export(1)[0].weight != 0).float().mean() == pytest.approx(0.3, abs=0.005)


def test_weights_changed_after_the_task_was_read_are_reported():
    class Read(SupervisedPlugin):
        def after_training_exp(self, strategy, **kwargs):
            strategy.predict(torch.randn(2, 12), 0)

    with pytest.warns(UserWarning, match="plugin that changes them first"):
        trained(ONE, blob_stream([0]), mlp(), plugins=[Read(), Averaging()])


def test_an_optimizer_built_on_another_model_trains_this_one_and_a_stale_one_is_named():
    (task,), other = blob_stream([0]), mlp()
    strategy = trained(WSN, [task], mlp(), optimizer=lambda _: torch.optim.Adam(other.parameters(), 0.03))
    assert accuracy(strategy, task, 0) > 0.9
    with pytest.warns(UserWarning, match="optimizer lacks 2.weight, 2.bias"):
        trained(WSN, [task], mlp(), optimizer=lambda p: torch.optim.Adam([*list(p)[:2], *other[2].parameters()]))


def test_a_task_without_a_step_is_reported():
    with pytest.warns(UserWarning, match="Task 0 was not trained for a single step"):
        build(ONE, train_mb_size=100).train(blob_stream([0]), drop_last=True)


def test_projection_refuses_online_streams_and_warns_of_tiny_experiences():
    strategy = build(GPM, mlp(), train_epochs=1)
    with pytest.raises(InputError, match="cannot learn from an online stream"):
        strategy.train(split_online_stream(split_benchmark(task_labels=False).train_stream, 10))
    with pytest.warns(UserWarning, match="Join experiences into larger ones"):
        strategy.train(blob_stream((0, 0), samples=10))


@pytest.mark.parametrize("kind", [STILPlus, OSNPlus])
def test_a_returning_task_stays_within_its_bytes(kind):
    tasks = blob_stream([0]) * 8
    strategy = trained(kind, tasks, mlp(), task_bytes=600, allow_revisit=True, train_epochs=1)
    assert strategy.inference_bytes() <= 600
    assert accuracy(strategy, tasks[0], 0) > 0.9


def test_a_returning_stil_task_replaces_its_own_part():
    first, second = blob_stream((0, 1))
    strategy = trained(STIL, [first, second, second], mlp())
    size = strategy.inference_bytes()
    strategy.train([second] * 5)
    assert strategy.inference_bytes() < size + 50
    assert min(accuracy(strategy, first, 0), accuracy(strategy, second, 1)) > 0.9


SCHEDULERS = {
    "chained": lambda o: schedulers.ChainedScheduler([schedulers.LinearLR(o, 0.1), schedulers.StepLR(o, 4, 0.5)]),
    "sequential": lambda o: schedulers.SequentialLR(
        o, [schedulers.ConstantLR(o), schedulers.ExponentialLR(o, 0.8)], [4]
    ),
    "one cycle": lambda o: schedulers.OneCycleLR(o, 0.05, total_steps=10),
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2, 2),
    "milestones": lambda o: schedulers.MultiStepLR(o, np.array([2, 7]), np.float32(0.5)),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_any_scheduler_and_numpys_numbers_resume_exactly(name, tmp_path):
    def fresh():
        numbers = {"seed": np.int64(3), "density": np.float32(0.5), "train_epochs": np.int32(3)}
        return build(
            WSN,
            optimizer=lambda p: torch.optim.Adam(p, np.float64(0.01)),
            scheduler=lambda o: LRSchedulerPlugin(SCHEDULERS[name](o), reset_scheduler=False, reset_lr=False),
            **numbers,
        )

    *early, last = stream(*(dataset(*blobs(task), np.arange(3)[[task] * 64].tolist()) for task in range(3)))
    whole, resumed = fresh(), fresh()
    whole.train(early)
    whole.save(tmp_path / "state")
    resumed.load(tmp_path / "state")
    for strategy in (whole, resumed):
        strategy.train(last)
    assert same_predictions(whole, resumed, np.arange(3))


def test_another_optimizer_keeps_its_own_rate(tmp_path):
    trained(ONE, blob_stream([0]), optimizer=OPTIMIZERS["sgd"]).save(tmp_path / "state")
    with pytest.warns(UserWarning, match="trained with SGD, so this Adam keeps"):
        (strategy := build(ONE)).load(tmp_path / "state")
    assert strategy.optimizer.param_groups[0]["lr"] == 0.01
