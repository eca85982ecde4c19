"""Avalanche's benchmarks work as they come: where a stream has no task labels, a strategy routes by itself."""

import warnings

import pytest
import torch
from avalanche.benchmarks import benchmark_with_validation_stream, ni_benchmark
from avalanche.benchmarks.scenarios import CLStream, DatasetExperience, benchmark_from_datasets
from avalanche.benchmarks.scenarios.supervised import class_incremental_benchmark
from avalanche.checkpointing import maybe_load_checkpoint, save_checkpoint
from avalanche.core import SupervisedPlugin
from avalanche.training import EWC, LwF, Naive, Replay
from torch.utils.data import TensorDataset

from avalanche_ext import GPM, OSN, STIL
from avalanche_ext.errors import InputError
from avalanche_ext.plugins import OSNPlugin, STILPlugin
from tests.helpers import ALL, MODELS, blob_stream, blobs, build, dataset, on_host, split_benchmark, trained

pytestmark = pytest.mark.filterwarnings("ignore:This stream has no task labels", "ignore:stream generator")

X, Y = blobs(0, 360, classes=6)
DATA, SMALL = TensorDataset(X, Y), {"router_size": 100}


def classic(**options):
    return split_benchmark(**{"task_labels": False, **options})


def by_pairs(label=None):
    return [dataset(X[pair == Y // 2], Y[pair == Y // 2], label) for pair in range(3)]


WITHOUT_LABELS = {
    "nc_benchmark": lambda: classic().train_stream,
    "slices": lambda: [classic().train_stream[at : at + 1][0] for at in range(3)],
    "ni_benchmark": lambda: ni_benchmark(DATA, DATA, 3, seed=0).train_stream,
    "validation": lambda: benchmark_with_validation_stream(classic(), 0.2, shuffle=True, seed=0).train_stream,
    "class_incremental": lambda: class_incremental_benchmark({"train": dataset(X, Y)}, num_experiences=3).train_stream,
    "datasets": lambda: benchmark_from_datasets(train=by_pairs()).train_stream,
    "all label 0": lambda: benchmark_from_datasets(train=by_pairs(0)).train_stream,
    "generator": lambda: CLStream("train", (DatasetExperience(dataset=part) for part in by_pairs())),
}
WITH_LABELS = {
    "nc_benchmark": lambda: classic(task_labels=True).train_stream,
    "slices": lambda: [classic(task_labels=True).train_stream[at : at + 1][0] for at in range(3)],
    "validation": lambda: benchmark_with_validation_stream(classic(task_labels=True), 0.2).train_stream,
    "0 comes twice": lambda: blob_stream((0, 0, 1)),
    "one experience": lambda: blob_stream([0]),
    "generator": lambda: CLStream("train", (experience for experience in blob_stream())),
}


def routed_accuracy(method):
    return float((method.predict(X).argmax(1) == Y).float().mean())


@pytest.mark.parametrize("name", WITHOUT_LABELS)
@pytest.mark.parametrize("kind", [STIL, OSN])
def test_any_stream_without_labels_is_routed_and_announced_once(kind, name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        strategy = trained(kind, WITHOUT_LABELS[name](), MODELS["plain"](), **SMALL)
    assert sum("avalanche_ext's addition" in str(warning.message) for warning in caught) == 1
    assert strategy.finished_tasks() == [0, 1, 2]
    assert routed_accuracy(strategy) > 0.95


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("kind", [kind for kind in ALL if kind.needs_task_labels])
def test_it_is_the_same_as_infer_task(kind, model):
    def predictions(**options):
        torch.manual_seed(0)
        return trained(kind, classic().train_stream, MODELS[model](), train_epochs=1, **SMALL, **options).predict(X)

    assert torch.equal(predictions(), predictions(infer_task=True))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("host", "options"),
    [
        (Naive, {}),
        (Replay, {"mem_size": 30}),
        (LwF, {"alpha": 1, "temperature": 2}),
        (EWC, {"ewc_lambda": 1}),
    ],
)
@pytest.mark.parametrize("plugin", [STILPlugin, OSNPlugin])
def test_plugins_route_too(plugin, host, options, model):
    method = plugin(**SMALL)
    on_host(host, method, model=MODELS[model](), **options).train(list(classic().train_stream)[::-1])
    assert routed_accuracy(method) > 0.95


@pytest.mark.filterwarnings("ignore:Task 0 is finished")
@pytest.mark.parametrize("name", WITH_LABELS)
def test_other_streams_get_no_router(name):
    strategy = trained(STIL, WITH_LABELS[name](), MODELS["plain"]())
    needs_router = strategy.predict if len(strategy.finished_tasks()) > 1 else strategy.task_probabilities
    with pytest.raises(InputError, match="give the task"):
        needs_router(X)


@pytest.mark.filterwarnings("ignore:Without task labels")
@pytest.mark.parametrize(
    ("kind", "options"), [(GPM, {}), (STIL, {"infer_task": False}), (OSN, {"allow_revisit": True})]
)
def test_gpm_and_those_who_ask_for_it_keep_one_network(kind, options):
    assert trained(kind, classic().train_stream, MODELS["plain"](), **options).finished_tasks() == [0]


def test_a_file_and_a_checkpoint_go_on_routing(tmp_path):
    *early, last = classic().train_stream
    whole, loaded = trained(STIL, early, MODELS["plain"](), **SMALL), build(STIL, MODELS["plain"](), **SMALL)
    whole.save(tmp_path / "state")
    save_checkpoint(whole, tmp_path / "checkpoint")
    loaded.load(tmp_path / "state")
    resumed, _ = maybe_load_checkpoint(build(STIL, MODELS["plain"]()), tmp_path / "checkpoint")
    for strategy in (whole, loaded, resumed):
        strategy.train(last)
        assert torch.equal(strategy.predict(X), whole.predict(X))


def test_a_first_task_that_is_undone_or_forgotten_decides_nothing():
    class FailsOnce(SupervisedPlugin):
        def after_update(self, strategy, **kwargs):
            strategy.plugins.remove(self)
            raise KeyboardInterrupt

    strategy = build(OSN, MODELS["plain"](), plugins=[FailsOnce()], **SMALL)
    with pytest.raises(KeyboardInterrupt):
        strategy.train(classic().train_stream[0])
    strategy.train(blob_stream([4]))
    assert strategy.finished_tasks() == [4]
    strategy.forget(4)
    strategy.train(classic().train_stream)
    assert routed_accuracy(strategy) > 0.95
    for task in strategy.finished_tasks():
        strategy.forget(task)
    strategy.train(blob_stream([7, 2]))
    assert strategy.finished_tasks() == [7, 2]


def test_a_task_label_is_not_silently_ignored():
    strategy = trained(STIL, classic().train_stream, MODELS["plain"](), **SMALL)
    with pytest.raises(InputError, match="task label 5.*infer_task=True.*infer_task=False"):
        strategy.train(blob_stream([5]))
    assert strategy.finished_tasks() == [0, 1, 2]
