"""Every batch reaches its own task, and the methods' own passes see the batches that the user's model expects."""

import warnings

import pytest
import torch
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive, Replay
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from avalanche_ext import ONE, OSN, STIL, STILPlus
from avalanche_ext.errors import InputError
from avalanche_ext.models import MultiHead
from avalanche_ext.plugins import STILPlusPlugin
from avalanche_ext.streams import from_datasets
from tests.helpers import blob_stream, blobs, build, dataset, on_host, stream, trained

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")
X, Y = blobs(0)
TARGETS = [Y, (Y + 1) % 3]  # The tasks differ only in their labels, so a mistaken task shows.


class ByKeyword(nn.Sequential):
    def forward(self, x):
        return super().forward(x)


def mlp(inputs=12):
    torch.manual_seed(0)
    return ByKeyword(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, 3))


def as_dicts(y):
    return [{"x": row, "labels": int(label)} for row, label in zip(X, y, strict=True)]


def only_known_keys(samples):
    return default_collate([{key: sample[key] for key in ("x", "labels")} for sample in samples])


def with_lengths(samples):
    x, y, _ = default_collate(samples)
    return x, y, torch.full_like(y, 12)


@pytest.mark.parametrize("on_naive", [False, True])
@pytest.mark.parametrize(
    ("samples", "collator"), [(as_dicts, only_known_keys), (lambda y: TensorDataset(X, y), with_lengths)]
)
def test_a_collator_that_drops_the_task_labels_changes_no_task(samples, collator, on_naive):
    tasks = list(map(samples, TARGETS))
    benchmark, method = from_datasets(tasks, tasks, collator), STILPlusPlugin()
    strategy = (
        on_host(Naive, method, model=mlp(), train_epochs=8) if on_naive else build(STILPlus, mlp(), train_epochs=8)
    )
    strategy.train(benchmark.train_stream)
    method = method if on_naive else strategy
    assert [float((method.predict(X, task).argmax(1) == y).float().mean()) for task, y in enumerate(TARGETS)] == [1, 1]


def test_replay_through_a_collator_that_drops_the_task_labels_is_refused():
    def task(label):
        labels = DataAttribute([label] * len(X), "targets_task_labels", use_in_getitem=True)
        return AvalancheDataset([as_dicts(Y)], data_attributes=[labels], collate_fn=only_known_keys)

    strategy = on_host(Replay, method := STILPlusPlugin(), model=mlp(), mem_size=20)
    with pytest.raises(InputError, match=r"mixes the tasks \[0, 1\], and the collator drops"):
        strategy.train(stream(task(0), task(1)))
    assert method.finished_tasks() == [0]


@pytest.mark.parametrize(("kind", "labels"), [(STILPlus, (0, 1)), (STIL, (0,))])
def test_training_a_finished_task_again_is_announced_unless_it_is_meant(kind, labels):
    with pytest.warns(UserWarning, match="Task 0 is finished, and is now trained further"):
        trained(kind, blob_stream(labels)).train(blob_stream([0]))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Task 0 is finished")
        assert trained(kind, blob_stream((0, 1, 0)), allow_revisit=True).finished_tasks() == [1, 0]
        assert trained(STIL, blob_stream((0, 0)), infer_task=False).finished_tasks() == [0]


@pytest.mark.parametrize("kind", [STIL, OSN, STILPlus])
def test_a_collator_may_take_only_the_users_batch_size(kind):
    def of_sixteen(samples):
        x, y, task = default_collate(samples)
        return x.view(16, 12), y, task

    tasks = [TensorDataset(X, y) for y in TARGETS]
    strategy = trained(kind, from_datasets(tasks, tasks, of_sixteen).train_stream, mlp(), train_epochs=8)
    assert (strategy.predict(X, 1).argmax(1) == TARGETS[1]).float().mean() > 0.9


class Cropping(SupervisedPlugin):
    def before_forward(self, strategy, **kwargs):
        strategy.mbatch[0] = strategy.mb_x[:, 2:]

    before_eval_forward = before_forward


class CountingEvaluations(SupervisedPlugin):
    def __init__(self):
        self.seen = []

    def before_eval_iteration(self, strategy, **kwargs):
        self.seen.append(len(strategy.mb_x))


@pytest.mark.parametrize("kind", [STIL, OSN, STILPlus])
def test_a_plugin_that_prepares_batches_gives_what_prepared_data_gives(kind):
    whole = stream(*(dataset(*blobs(task), task) for task in range(2)))
    cropped = stream(*(dataset(x[:, 2:], y, task) for task, (x, y) in enumerate(map(blobs, range(2)))))
    by_plugin = trained(kind, whole, mlp(10), plugins=[Cropping(), counting := CountingEvaluations()])
    by_data = trained(kind, cropped, mlp(10))
    x = torch.randn(9, 10)
    torch.testing.assert_close(*([each.predict(x, task) for task in (0, 1)] for each in (by_plugin, by_data)))
    assert counting.seen == []


def test_a_plugin_that_prepares_only_training_batches_is_told_what_to_do():
    class OnlyInTraining(SupervisedPlugin):
        before_forward = Cropping.before_forward

    with pytest.raises(RuntimeError, match="do the same in before_eval_forward"):
        trained(ONE, blob_stream([0]), mlp(10), plugins=[OnlyInTraining()])


@pytest.mark.parametrize("kind", [ONE, STILPlus])
def test_an_earlier_network_with_a_smaller_vocabulary_is_not_given_the_new_tokens(kind):
    model = nn.Sequential(nn.EmbeddingBag(30, 8), nn.Linear(8, 3))
    (x, y), strategy = blobs(0, shape="tokens"), build(kind, model)
    strategy.train(stream(dataset(x, y, 0)))
    before, model[0] = strategy.predict(x, 0), nn.EmbeddingBag(60, 8)
    strategy.train(stream(dataset(x + 30, y, 1)))
    assert torch.equal(strategy.predict(x, 0), before) and strategy.finished_tasks() == [0, 1]


def test_from_datasets_grows_heads_on_one_of_avalanches_strategies():
    tasks = [TensorDataset(X, y) for y in TARGETS]
    strategy = on_host(Naive, method := STILPlusPlugin(), model=MultiHead(nn.Linear(12, 8), 8, 3), train_epochs=10)
    strategy.train(from_datasets(tasks, tasks).train_stream)
    assert (method.predict(X, 1).argmax(1) == TARGETS[1]).float().mean() > 0.9


class Endless(IterableDataset):
    def __iter__(self):
        return iter([(X[0], 0)])


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (lambda: from_datasets([Endless()], [Endless()]), "Endless cannot be read by index"),
        (
            lambda: trained(ONE, from_datasets(*[[[(row, "cat") for row in X]]] * 2).train_stream, mlp()),
            "such as 'cat'",
        ),
        (lambda: trained(ONE, stream(dataset(X[:0], Y[:0], 0)), infer_task=True), "is empty"),
        (lambda: trained(ONE, stream(dataset(X, Y + 10**9, 0))), "a head grows a row for every id"),
        (lambda: trained(ONE, stream(dataset(X, Y + 1, 0)), mlp()), "class 3, but .* only for the classes 0 to 2"),
        (lambda: trained(OSN, stream(dataset(X, Y - 1, 0, targets=False)), mlp()), "class -1, but"),
        (lambda: trained(ONE, blob_stream([0]), infer_task=True, router_size=8).predict(X[:0]), "no rows"),
    ],
)
def test_data_that_cannot_work_is_refused_by_name(train, message):
    with pytest.raises(InputError, match=message):
        train()


class CountingSteps(SupervisedPlugin):
    count = 0

    def after_update(self, strategy, **kwargs):
        self.count += 1


def test_a_class_that_the_head_lacks_is_refused_before_the_first_step():
    y = Y.clone()
    y[-1] = 7
    strategy = build(ONE, mlp(), plugins=[steps := CountingSteps()])
    with pytest.raises(InputError, match="class 7"):
        strategy.train(stream(dataset(X, y, 0)), shuffle=False)
    assert steps.count == 0
