"""Finished tasks as values: threads, `load`, small files and `forget`."""

import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import wandb
from avalanche.core import SupervisedPlugin
from safetensors.torch import load_file
from torch import nn

from avalanche_ext import GPM, ONE, STIL, WSN, OSNPlus, STILPlus, load
from avalanche_ext.errors import InputError, StateFileError
from tests.helpers import (
    ALL,
    EXACT,
    MODELS,
    blob_stream,
    build,
    data_of,
    families,
    growing_stream,
    same_predictions,
    small_model,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")


@pytest.mark.parametrize("head", MODELS)
@pytest.mark.parametrize("kind", ALL)
def test_the_loaded_module_answers_as_predict_does(kind, head, tmp_path):
    strategy, x = trained(kind, growing_stream(), MODELS[head](), train_epochs=1), torch.randn(6, 12)
    strategy.save(tmp_path / "state", inference_only=True)
    for model in (MODELS[head](), strategy.model):
        before = {name: value.clone() for name, value in model.state_dict().items()}
        module = load(tmp_path / "state", model)
        assert module.finished_tasks() == [8, 0, 3]
        assert all(torch.equal(module(x, task=task), strategy.predict(x, task)) for task in (0, 3, 8))
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_one_task_per_row():
    strategy, x, labels = trained(WSN, growing_stream()), torch.randn(5, 12), [8, 0, 8, 3, 0]
    logits = strategy.predict(x, torch.tensor(labels))
    assert torch.equal(logits, strategy.predict(x, labels))
    for row, task in enumerate(labels):
        own = strategy.predict(x[row : row + 1], task)[0]
        torch.testing.assert_close(logits[row, : len(own)], own)
        assert (logits[row, len(own) :] == -1000).all()
    with pytest.raises(InputError, match="2 tasks for 5 rows"):
        strategy.predict(x, [0, 3])
    for wrong in (0.9, "0"):
        with pytest.raises(InputError, match="has not been learnt"):
            strategy.predict(x, wrong)
    with pytest.raises(InputError, match="give the task"):
        strategy.predict(x, None)


@pytest.mark.parametrize("kind", EXACT)
def test_threads_predict_while_a_task_trains(kind):
    tasks, x, stop = blob_stream(range(4)), torch.randn(7, 12), threading.Event()
    strategy = trained(kind, tasks[:2])
    serial = [strategy.predict(x, task) for task in range(2)]

    def serve(task):
        right = []
        while not stop.wait(0.002):
            right.append(torch.equal(strategy.predict(x, task), serial[task]))
        return right

    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(serve, thread % 2) for thread in range(4)]
        try:
            strategy.train(tasks[2:])
        finally:
            stop.set()
    assert all(answer.result() and all(answer.result()) for answer in answers)
    assert same_predictions(strategy, trained(kind, tasks), range(4))


def test_loading_imports_neither_avalanche_nor_wandb(tmp_path):
    strategy, x = trained(OSNPlus, blob_stream(), small_model(heads=False)), torch.randn(3, 12)
    strategy.save(tmp_path / "state", inference_only=True)
    torch.save((small_model(heads=False), x, strategy.predict(x, 1)), tmp_path / "case")
    program = (
        "import sys, torch, avalanche_ext; model, x, logits = torch.load('case', weights_only=False)\n"
        "assert torch.equal(avalanche_ext.load('state', model)(x, task=1), logits)\n"
        "assert not {'avalanche', 'wandb', 'ot', 'sklearn'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def holds(path, row):
    return row.numpy().tobytes() in b"".join(tensor.numpy().tobytes() for tensor in load_file(path).values())


@pytest.mark.parametrize("kind", ALL)
def test_an_inference_file_is_small_holds_no_sample_and_does_not_train_on(kind, tmp_path):
    def model():
        return nn.Sequential(nn.Linear(100, 64), nn.ReLU(), nn.Linear(64, 3))

    tasks = blob_stream(range(5), shape=(100,))
    strategy, sample = trained(kind, tasks[:4], model(), train_epochs=1), data_of(tasks[0])[0][0]
    strategy.save(tmp_path / "whole")
    strategy.save(small := tmp_path / "small", inference_only=True)
    assert small.stat().st_size < 1.2 * strategy.inference_bytes()
    with_sample = [path.name for path in tmp_path.glob("[!.]*") if holds(path, sample)]
    assert with_sample == (["whole.samples"] if kind is STIL else [])
    loaded = build(kind, model())
    loaded.load(small)
    assert same_predictions(strategy, loaded, range(4), (100,))
    with pytest.raises(InputError, match="inference_only=True, so it cannot train"):
        loaded.train(tasks[4])


def test_a_model_that_computes_something_else_is_refused(tmp_path):
    def model(activation):
        return nn.Sequential(nn.Linear(12, 16), activation, nn.Linear(16, 3))

    trained(GPM, blob_stream((7, 1)), model(nn.ReLU())).save(tmp_path / "state")
    for attempt in (build(GPM, model(nn.Tanh())).load, lambda path: load(path, model(nn.LeakyReLU(0.2)))):
        with pytest.raises(StateFileError, match="task 7 gave other logits"):
            attempt(tmp_path / "state")


def test_other_arguments_than_the_files_are_named(tmp_path):
    trained(WSN, blob_stream([0]), density=0.25).save(tmp_path / "state")
    with pytest.warns(UserWarning, match="trained with density=0.25"):
        build(WSN).load(tmp_path / "state")


@pytest.mark.parametrize("head", MODELS)
@pytest.mark.parametrize("kind", ALL)
def test_forgetting_a_task_changes_no_other_and_survives_saving(kind, head, tmp_path):
    tasks, x = growing_stream()[:3], torch.randn(5, 12)
    strategy = trained(kind, tasks, MODELS[head](), train_epochs=1)
    for forgotten in (0, 3):
        kept = {task: strategy.predict(x, task) for task in strategy.finished_tasks() if task != forgotten}
        size = strategy.inference_bytes()
        strategy.forget(task=forgotten)
        assert strategy.finished_tasks() == list(kept)
        assert all(torch.equal(strategy.predict(x, task), logits) for task, logits in kept.items())
        assert strategy.inference_bytes() < size
    strategy.save(tmp_path / "state")
    assert not any(holds(tmp_path / "state", data_of(tasks[index])[0][0]) for index in (0, 2))
    loaded = build(kind, MODELS[head](), train_epochs=1)
    loaded.load(tmp_path / "state")
    for each in (strategy, loaded):
        each.train(tasks[2])
    assert same_predictions(strategy, loaded, (8, 0))


@pytest.mark.parametrize("kind", ALL)
def test_forgetting_the_only_task_leaves_the_initial_weights(kind):
    strategy = build(kind)
    initial = strategy.model.body[0].weight.detach().clone()
    strategy.train(blob_stream([0]))
    strategy.forget(0)
    assert torch.equal(strategy.model.body[0].weight, initial)
    assert strategy.inference_bytes() == 0
    strategy.train(blob_stream([0]))
    assert strategy.finished_tasks() == [0]


def test_forgetting_frees_the_weights_that_only_the_task_used():
    tasks = blob_stream((0, 1))
    strategy = trained(WSN, tasks, density=0.25, score_lr=0.2)
    assert strategy.fullness()["body.0.weight"] > 0.3
    strategy.forget(1)
    alone = trained(WSN, tasks[:1], density=0.25, score_lr=0.2)
    assert (strategy.fullness(), strategy.inference_bytes()) == (alone.fullness(), alone.inference_bytes())


def test_a_change_lives_on_while_a_later_task_builds_on_it():
    strategy = trained(STILPlus, families(1, 1)[:-1])
    size = strategy.inference_bytes()
    strategy.forget(0)
    assert strategy.inference_bytes() > 0.7 * size
    assert strategy.similar_tasks(1) == {"body.0": [], "body.4": []}


def test_forgetting_is_refused_for_an_unknown_task_and_during_training():
    class Forget(SupervisedPlugin):
        def before_training_epoch(self, strategy, **kwargs):
            for task in strategy.finished_tasks():
                strategy.forget(task)

    with pytest.raises(InputError, match="Task 3 has not been learnt"):
        build(ONE).forget(3)
    with pytest.raises(InputError, match="cannot forget while it trains"):
        trained(ONE, blob_stream(), plugins=[Forget()])


def test_a_task_keeps_none_of_the_hooks_with_which_wandb_watched_it():
    strategy = build(STILPlus, model := small_model(heads=False))
    with wandb.init(project="watch") as run:
        run.watch(model, log="parameters", log_freq=1)
        strategy.train(blob_stream([0]))
        run.unwatch(model)
    assert not pickle.loads(pickle.dumps(strategy.export(0)))._forward_hooks
