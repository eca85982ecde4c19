"""Avalanche's `save_checkpoint`, and other pickles of a strategy."""

import copy
import io
import pickle
import pickletools
import zipfile

import pytest
import torch
from avalanche.checkpointing import maybe_load_checkpoint, save_checkpoint
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from safetensors.torch import load_file

import avalanche_ext
from avalanche_ext import STIL, STILPlus
from avalanche_ext.parts import FlatMinima, Part
from avalanche_ext.plugins import OSNPlugin
from tests.helpers import (
    ALL,
    FIXTURES,
    MODELS,
    blob_stream,
    build,
    growing_stream,
    same_predictions,
    scheduled,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")
ARGUMENTS = {
    "STIL-patience": {"patience": 3, "energy": [0.9, 0.95], "similarity_rule": "printed", "centred": False},
    "GPM": {"energy": 0.9, "centred": True, "infer_task": None},
    "STILPlus-back": {"backward_transfer": True},
    "STILPlus-routed": {"infer_task": True, "router_size": 16},
    "OSNPlugin": {"density": 0.3, "centred": False, "infer_task": False},
    "OSN": {"density": 0.5, "shared_fraction": 0.1},
}


def on_naive():
    model = MODELS["plain"]()
    optimizer, criterion = torch.optim.Adam(model.parameters()), torch.nn.CrossEntropyLoss()
    sizes = {"train_mb_size": 16, "eval_mb_size": 64}
    return Naive(model=model, optimizer=optimizer, criterion=criterion, evaluator=None, plugins=[OSNPlugin()], **sizes)


@pytest.mark.parametrize("head", MODELS)
@pytest.mark.parametrize("kind", ALL)
def test_a_checkpoint_trains_on_and_forgets_exactly_as_the_original(kind, head, tmp_path):
    experiences, original = growing_stream(), scheduled(kind, MODELS[head]())
    original.train(experiences[:2])
    save_checkpoint(original, tmp_path / "checkpoint")
    loaded, done = maybe_load_checkpoint(build(kind), tmp_path / "checkpoint")
    assert done == 2 and same_predictions(original, loaded, (3, 8))
    for strategy in (original, loaded):
        strategy.forget(8)
        strategy.train(experiences[done:])
    assert same_predictions(original, loaded, (0, 3))


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/*.checkpoint")), ids=lambda p: f"{p.parent.name}/{p.stem}")
def test_checkpoints_of_every_release_keep_their_logits_and_arguments_and_train_on(path):
    fresh = on_naive() if path.stem == "OSNPlugin" else build(getattr(avalanche_ext, path.stem.partition("-")[0]))
    (strategy, done), expected = maybe_load_checkpoint(fresh, path), load_file(path.with_name("logits.safetensors"))
    method, *others = strategy.plugins
    assert done == len(method.finished_tasks()) == 2
    assert [type(plugin).__name__ for plugin in others] == ["EvaluationPlugin", "PeriodicEval", "Clock"]
    assert {name: getattr(method, name) for name in ARGUMENTS[path.stem]} == ARGUMENTS[path.stem]
    for task in method.finished_tasks():
        torch.testing.assert_close(method.predict(expected["x"], task), expected[f"{path.stem} {task}"])
    strategy.train(blob_stream([2]))
    assert method.finished_tasks()[2:] == [2]


@pytest.mark.parametrize("make", [on_naive, lambda: build(STILPlus, infer_task=True, extra_parts=[FlatMinima()])])
def test_a_checkpoint_names_no_file_that_might_move(make):
    strategy, file = make(), io.BytesIO()
    strategy.train(blob_stream((0, 1)))
    save_checkpoint(strategy, file)
    codes = pickletools.genops(zipfile.ZipFile(file).read("archive/data.pkl"))
    named = {name for code, name, _ in codes if code.name == "GLOBAL" and name.startswith("avalanche_ext")}
    pinned = {"pickling _blank_public"}
    assert named and named <= {f"avalanche_ext.compat.{name}" for name in pinned}


def test_a_checkpoint_from_a_plugin_at_the_end_of_a_task_has_that_task(tmp_path):
    first, second = blob_stream((0, 1))
    original = trained(STIL, [first], plugins=[Checkpointing(tmp_path / "checkpoint")])
    loaded, _ = maybe_load_checkpoint(build(STIL), tmp_path / "checkpoint")
    assert same_predictions(original, loaded, [0])
    loaded.train(second)
    assert loaded.finished_tasks() == [0, 1]


class Checkpointing(SupervisedPlugin):
    def __init__(self, path):
        self.path = path

    def after_training_exp(self, strategy, **kwargs):
        save_checkpoint(strategy, self.path)


class Counting(Part):
    def __init__(self):
        self.state = {"tasks": []}

    def after_storing(self, task):
        self.state["tasks"].append(task.label)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda strategy: pickle.loads(pickle.dumps(strategy))])
def test_a_users_own_part_keeps_its_state_and_can_start_afresh(duplicate):
    twin = duplicate(trained(STILPlus, blob_stream([4]), extra_parts=[Counting()]))
    (part,) = twin.method.extra_parts
    assert part.state == {"tasks": [4]}
    twin.forget(4)
    assert part.state == {"tasks": []}


def test_only_an_unpickler_finds_the_removed_modules():
    with pytest.raises(ImportError):
        from avalanche_ext.parts.own_parts import Anything  # noqa: F401
    assert pickle.loads(b"cavalanche_ext.parts.starts\nBestStart\n.").__name__ == "BestStart"
