"""Whatever fails, and wherever, a task is wholly stored or wholly undone, and the error says which."""

import contextlib
import random
from functools import cache

import pytest
import torch
from avalanche import training
from avalanche.core import SupervisedPlugin
from avalanche.training import plugins
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_ext import STIL, STILPlus
from avalanche_ext.core.seeding import seed_globals
from avalanche_ext.engine.attempt import Attempt, Stage
from avalanche_ext.errors import InputError
from avalanche_ext.parts import Part
from avalanche_ext.plugins import STILPlusPlugin
from tests.helpers import ALL, MODELS, blobs, build, dataset, on_host, stream

pytestmark = [
    pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning"),
    pytest.mark.filterwarnings("ignore:Your own loop shows"),
]
TASKS, X = [blobs(seed, 32) for seed in range(3)], blobs(9, 5)[0]
HOOKS = [name for name in dir(SupervisedPlugin) if name.startswith(("before", "after")) and "eval" not in name]
PHASES = ["choose_start", "begin", "before_backward", "constrain_step", "finish", "encode", "after_storing", "release"]
STORED_AT = ("after_training_exp", "after_training")
ROUTED = {"infer_task": True, "router_size": 16}


class Fault:
    at, error = None, OSError

    def strike(self, place):
        if self.at == place:
            self.at = None
            raise self.error


def striking(base, names, prefix=""):
    hooks = {name: lambda self, *_, name=name, **__: self.strike(prefix + name) for name in names}
    return type(f"Failing{base.__name__}", (Fault, base), hooks)


FailingPlugin, FailingPart = striking(SupervisedPlugin, HOOKS), striking(Part, PHASES, "part.")


class Learner:
    def __init__(self, kind, way, routed):
        self.way, self.routed, self.faults = way, routed, (FailingPlugin(), FailingPart())
        options = {"extra_parts": self.faults[1:], **(ROUTED if routed else {})}
        torch.manual_seed(0)
        if way == "plugin":
            self.strategy = on_host(training.Naive, self.faults[0], kind.plugin_type(**options), train_epochs=1)
            self.method = self.strategy.plugins[1]
        else:
            self.method = self.strategy = build(
                kind, MODELS["plain"](), plugins=self.faults[:1], train_epochs=1, **options
            )

    def teach(self, task):
        seed_globals(torch.device("cpu"), task)
        if self.way in ("train", "plugin"):
            self.strategy.train(stream(dataset(*TASKS[task], 0 if self.routed else task)))
        elif self.way == "learn":
            self.strategy.learn(TensorDataset(*TASKS[task]))
        else:
            with self.strategy.learning(TensorDataset(*TASKS[task]), steps=1):
                optimizer = torch.optim.SGD(self.strategy.model.parameters(), 0.1)
                nn.functional.cross_entropy(self.strategy.model(TASKS[task][0]), TASKS[task][1]).backward()
                optimizer.step()
                self.faults[0].strike("the user's loop")
        return self.logits()

    def logits(self):
        return [self.method.predict(X, task).tolist() for task in self.method.finished_tasks()]


@cache
def undisturbed(*settings):
    learner = Learner(*settings)
    return [[], *(learner.teach(task) for task in range(3))]


def cases():
    """Each way meets each of its places. The strategies, and the other settings, take turns."""
    draws, in_parts = random.Random(0), [f"part.{phase}" for phase in PHASES]
    for way in ("train", "learn", "plugin", "learning"):
        places = ["the user's loop", *in_parts] if way == "learning" else [*HOOKS, *in_parts, *STORED_AT * 3]
        kinds = draws.sample(ALL, len(ALL))
        for at, place in enumerate(places):
            yield way, place, kinds[at % len(ALL)], draws.random() < 0.5, draws.choice([OSError, KeyboardInterrupt])


@pytest.mark.parametrize(("way", "place", "kind", "routed", "error"), list(cases()))
def test_a_fault_anywhere_leaves_the_task_whole_or_gone(way, place, kind, routed, error):
    expected, learner = undisturbed(kind, way, routed), Learner(kind, way, routed)
    learner.teach(0)
    for fault in learner.faults[place.startswith("part.") :][:1]:
        fault.at, fault.error = place, error
    with pytest.raises(error) as raised:
        learner.teach(1)
    is_stored, (note,) = place in (*STORED_AT, "part.release"), raised.value.__notes__
    assert learner.logits() == expected[1 + is_stored] and ("Task 1 was stored" in note) == is_stored
    if not is_stored:
        learner.teach(1)
    elif routed or way in ("learn", "learning"):
        for task in (0, 1):
            with pytest.raises(InputError, match=f"stored as task {task} before the error"):
                learner.teach(task)
    assert learner.teach(2) == expected[3]


@pytest.mark.parametrize("place", ["after_update", "after_training_exp"])
def test_the_first_call_of_avalanches_own_strategy_is_guarded_too(place):
    learner = Learner(STIL, "plugin", routed=False)
    learner.faults[0].at = place
    with pytest.raises(OSError, match="was stored" if place in STORED_AT else "was undone"):
        learner.teach(0)
    assert learner.logits() == undisturbed(STIL, "plugin", False)[place in STORED_AT]


def test_after_an_error_the_same_inputs_make_another_task_under_other_labels_and_after_forget():
    strategy, (x, y) = build(STILPlus, MODELS["plain"](), plugins=[fault := FailingPlugin()]), TASKS[0]
    for labels in (y, (y + 1) % 3):
        fault.at = "after_training_exp"
        with pytest.raises(OSError):
            strategy.learn(TensorDataset(x, labels))
    strategy.forget(0)
    strategy.learn(TensorDataset(x, y))
    assert strategy.finished_tasks() == [1, 2]


def test_the_plugins_after_a_failing_one_still_see_the_stored_task():
    replay, fault = plugins.ReplayPlugin(30), FailingPlugin()
    strategy, fault.at = on_host(training.Naive, STILPlusPlugin(), fault, replay), "after_training_exp"
    with pytest.raises(OSError):
        strategy.train(stream(dataset(*TASKS[0], 0)))
    assert (len(replay.storage_policy.buffer), strategy.clock.train_exp_counter) == (30, 1)


def test_a_failure_to_store_is_not_lost_on_a_plugin_that_hides_it():
    class Hiding(SupervisedPlugin):
        def after_training_exp(self, strategy, **kwargs):
            with contextlib.suppress(OSError):
                strategy.finished_tasks()

    replay, fault = plugins.ReplayPlugin(30), FailingPart()
    strategy, fault.at = build(STIL, plugins=[Hiding(), replay], extra_parts=[fault]), "part.encode"
    with pytest.raises(RuntimeError, match="was undone"):
        strategy.train(stream(dataset(*TASKS[0], 0)))
    assert not strategy.finished_tasks() and not len(replay.storage_policy.buffer)


@pytest.mark.parametrize("end", [Stage.COMMITTED, Stage.UNDONE])
def test_an_attempt_ends_once(end):
    attempt = Attempt(0, stage=Stage.ENDING)
    attempt.move_to(end)
    with pytest.raises(AssertionError):
        attempt.undo()
