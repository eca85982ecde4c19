"""`forget` and rollback are all or nothing, and cover what Avalanche's plugins hold of the task."""

import dill
import pytest
import torch
from avalanche import training
from avalanche.benchmarks import nc_benchmark
from avalanche.core import SupervisedPlugin
from avalanche.training import plugins, storage_policy
from torch.utils.data import TensorDataset

from avalanche_ext import OSN, STIL, WSN
from avalanche_ext.engine import engine
from avalanche_ext.errors import DivergedError
from avalanche_ext.plugins import STILPlugin, STILPlusPlugin
from tests.helpers import accuracy, blob_stream, blobs, dataset, on_host, same_predictions, stream, trained

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")
BUFFERS = {
    "by experience": storage_policy.ExperienceBalancedBuffer,
    "by class": storage_policy.ClassBalancedBuffer,
    "reservoir": storage_policy.ReservoirSamplingBuffer,
}
ROUTED = {"infer_task": True, "router_size": 32}


def tasks(labels):
    """Task i has the classes 3i to 3i + 2."""
    return stream(*(dataset(*blobs(index, first_class=3 * index), label) for index, label in enumerate(labels)))


def classes_in(data):
    return {int(data[index][1]) for index in range(len(data))}


@pytest.mark.parametrize("options", [{}, ROUTED], ids=["labels", "no labels"])
@pytest.mark.parametrize("buffer", BUFFERS)
def test_forget_takes_a_tasks_samples_out_of_a_replay_buffer(buffer, options):
    replay = plugins.ReplayPlugin(60, storage_policy=BUFFERS[buffer](60))
    *early, last = tasks((0, 0, 0) if options else (0, 1, 2))
    strategy = on_host(training.Naive, method := STILPlusPlugin(**options), replay)
    strategy.train(early)
    assert classes_in(replay.storage_policy.buffer) == set(range(6))
    method.forget(0)
    assert classes_in(replay.storage_policy.buffer) == {3, 4, 5}
    strategy.train(last)
    assert method.finished_tasks() == [1, 2] and classes_in(replay.storage_policy.buffer) == set(range(3, 9))


def test_forget_reaches_cumulative_data_and_the_memories_of_gem_agem_ewc_and_lwf():
    gem, agem, ewc, lwf = (
        plugins.GEMPlugin(16, 0),
        plugins.AGEMPlugin(16, 8),
        plugins.EWCPlugin(0.1),
        plugins.LwFPlugin(),
    )
    gem.solve_quadprog = lambda gradient: gradient  # Avalanche's needs a solver that may not be installed.
    data = TensorDataset(*blobs(0, 180, classes=9))
    *early, last = nc_benchmark(data, data, 3, task_labels=True, shuffle=False).train_stream
    strategy = on_host(training.Cumulative, method := STILPlusPlugin(), gem, agem, ewc, lwf, train_epochs=1)
    strategy.train(early)
    method.forget(1)
    assert classes_in(strategy.dataset) == {0, 1, 2} == classes_in(*agem.buffers)
    assert set(torch.cat(list(gem.memory_y.values())).tolist()) == {0, 1, 2}
    assert ewc.saved_params[0] and not ewc.saved_params[1] and lwf.lwf.prev_model is None
    strategy.train(last)
    assert method.finished_tasks() == [0, 2]


@pytest.mark.parametrize("forgotten", [0, 2])
@pytest.mark.parametrize("keeper", [*BUFFERS, "cumulative"])
def test_a_checkpoint_holds_no_sample_of_a_forgotten_task(keeper, forgotten):
    data = [blobs(index) for index in range(4)]  # The same classes, so that a buffer by class mixes the tasks too.
    *early, last = stream(*(dataset(x, y, label) for label, (x, y) in enumerate(data)))
    others = [plugins.ReplayPlugin(60, storage_policy=BUFFERS[keeper](60))] if keeper in BUFFERS else []
    host = training.Naive if others else training.Cumulative
    strategy = on_host(host, method := STILPlusPlugin(), *others, train_epochs=1)

    def held():
        return list(others[0].storage_policy.buffer if others else strategy.dataset)

    strategy.train(early)
    expected = [sample for sample in held() if sample[-1] != forgotten]
    method.forget(forgotten)
    torch.testing.assert_close(held(), expected, rtol=0, atol=0)
    checkpoint = dill.dumps(strategy)
    assert [x[0].numpy().tobytes() in checkpoint for x, _ in data[:3]] == [task != forgotten for task in range(3)]
    strategy.train(last)


@pytest.mark.parametrize("keeper", [*BUFFERS, "cumulative", "agem"])
def test_no_label_or_other_attribute_of_a_forgotten_tasks_samples_is_held(keeper):
    data = [dataset(*blobs(task), task) for task in range(3)]
    notes = [own.update_data_attribute("note", [f"of task {task}"] * len(own)) for task, own in enumerate(data)]
    others = [plugins.ReplayPlugin(60, storage_policy=BUFFERS[keeper](60))] if keeper in BUFFERS else []
    others += [plugins.AGEMPlugin(16, 8)] if keeper == "agem" else []
    host = training.Naive if others else training.Cumulative
    strategy = on_host(host, method := STILPlusPlugin(), *others, train_epochs=1)
    strategy.train(stream(*notes))
    method.forget(1)
    held = dill.dumps(others[0].buffers if keeper == "agem" else strategy)  # A-GEM's loader cannot be pickled.
    assert [f"of task {task}".encode() in held for task in range(3)] == [True, False, True]


def test_a_forget_that_fails_changes_nothing(monkeypatch):
    *early, last = blob_stream()
    strategy, untouched = (trained(WSN, early, plugins=[plugins.ReplayPlugin(20)]) for _ in range(2))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine, "show_latest_task", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        strategy.forget(0)
    torch.testing.assert_close(strategy.model.state_dict(), untouched.model.state_dict(), rtol=0, atol=0)
    for each in (strategy, untouched):
        each.train(last)
    assert same_predictions(strategy, untouched, range(3))


@pytest.mark.parametrize(
    "other",
    [lambda: plugins.ReplayPlugin(30), lambda: plugins.EWCPlugin(1), lambda: plugins.SynapticIntelligencePlugin(1)],
)
def test_a_diverged_task_leaves_nothing_in_another_plugin(other):
    first, second, _ = tasks((0, 1, 2))
    x, y = blobs(1, first_class=3)
    x[::2, 0] = torch.nan
    results = []
    for fails in (True, False):
        strategy = on_host(training.Naive, method := STILPlugin(), other())
        strategy.train(first)
        if fails:
            with pytest.raises(DivergedError):
                strategy.train(stream(dataset(x, y, 1)))
        torch.manual_seed(1)
        strategy.train(second)
        results.append(method)
    assert same_predictions(*results, (0, 1))


class Softening(SupervisedPlugin):
    def before_forward(self, strategy, **kwargs):
        strategy.mbatch[1] = 0.9 * torch.eye(3)[strategy.mb_y] + 0.1 / 3


@pytest.mark.parametrize(("kind", "options"), [(OSN, {}), (STIL, {"patience": 1})])
def test_a_criterion_that_takes_only_a_plugins_soft_labels_serves_our_own_passes_too(kind, options):
    def criterion(logits, y):
        return -(y * logits.log_softmax(1)).sum(1).mean()

    experiences = blob_stream((0, 1), samples=80)
    strategy = trained(kind, experiences, criterion=criterion, plugins=[Softening()], **options)
    assert accuracy(strategy, experiences[1], 1) > 0.9
