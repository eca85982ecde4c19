"""save, load, export, checkpoints, and failures in the middle of a task."""

import subprocess
import sys

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.models import MTSimpleMLP, SimpleMLP
from safetensors.torch import load_file
from torch import nn

from avalanche_ext import STIL, WSN, STILPlus, load, models
from avalanche_ext.engine import checks
from avalanche_ext.errors import DivergedError, StateFileError
from avalanche_ext.store import file as storage
from tests.helpers import (
    ALL,
    FIXTURES,
    MODELS,
    RIVALS,
    Headed,
    accuracy,
    blob_stream,
    blobs,
    build,
    data_of,
    dataset,
    growing_stream,
    same_predictions,
    scheduled,
    small_model,
    stream,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")


@pytest.mark.parametrize("head", MODELS)
@pytest.mark.parametrize("kind", ALL)
def test_a_loaded_strategy_predicts_and_trains_on_exactly(kind, head, tmp_path):
    experiences = growing_stream()
    original = scheduled(kind, MODELS[head]())
    original.train(experiences[:2])
    original.save(tmp_path / "state")
    loaded = scheduled(kind, MODELS[head](), seed=99)
    loaded.load(tmp_path / "state")
    assert same_predictions(original, loaded, (3, 8))
    assert (loaded.inference_bytes(), loaded.training_bytes()) == (
        original.inference_bytes(),
        original.training_bytes(),
    )
    for strategy in (original, loaded):
        strategy.train(experiences[2:])
    assert same_predictions(original, loaded, (3, 0, 8))


def test_loading_an_earlier_state_goes_back_to_it(tmp_path):
    experiences = blob_stream()
    strategy = trained(STILPlus, experiences[:1])
    strategy.save(tmp_path / "state")
    strategy.train(experiences[1:])
    strategy.load(tmp_path / "state")
    strategy.train(experiences[1:])
    assert same_predictions(strategy, trained(STILPlus, experiences), range(3))


def test_saving_from_a_plugin_keeps_the_finished_tasks(tmp_path):
    class Save(SupervisedPlugin):
        def after_training_epoch(self, strategy, **kwargs):
            if strategy.clock.train_exp_counter == 1:
                strategy.save(tmp_path / "during")

        def after_training_exp(self, strategy, **kwargs):
            strategy.save(tmp_path / f"after {strategy.clock.train_exp_counter}")

    experiences = blob_stream((0, 1))
    original = trained(STIL, experiences, plugins=[Save()])
    for name in ("during", "after 0"):
        loaded = build(STIL)
        loaded.load(tmp_path / name)
        loaded.train(experiences[1])
        assert same_predictions(original, loaded, (0, 1))


@pytest.mark.parametrize(
    ("kind", "folder"),
    [(kind, f"state-{number}") for kind in ALL if kind not in RIVALS for number in (1, 2, 3, 4)]
    + [(kind, "state-4-rivals") for kind in RIVALS],
)
def test_files_of_every_format_keep_their_logits_and_train_on(kind, folder):
    expected, strategy = load_file(FIXTURES / folder / "logits.safetensors"), build(kind)
    strategy.load(path := FIXTURES / folder / f"{kind.__name__}.state")
    assert torch.equal(load(path, small_model())(expected["x"], 5), strategy.predict(expected["x"], 5))
    for task in (0, 5):
        torch.testing.assert_close(strategy.predict(expected["x"], task), expected[f"{kind.__name__} {task}"])
    strategy.train(blob_stream([2])[0])
    assert strategy.finished_tasks() == [0, 5, 2]


def test_a_file_of_format_4_keeps_its_side_file_its_labels_and_a_forgotten_number():
    expected, strategy = load_file(FIXTURES / "state-4" / "named-logits.safetensors"), build(STIL, small_model(False))
    strategy.load(FIXTURES / "state-4" / "named.state")
    torch.testing.assert_close(strategy.predict(expected["x"], "pets"), expected["pets"])
    assert strategy.classes("pets") == ["cat", "dog", "eel"]
    strategy.learn([(x, ["ant", "cat", "eel"][y]) for x, y in zip(*blobs(2), strict=True)])
    assert strategy.finished_tasks() == ["pets", 2]


@pytest.mark.filterwarnings("ignore:.*keeps its own arguments")
def test_a_file_of_format_3_without_task_labels_goes_on_as_one_network_whose_head_is_protected():
    strategy = build(STIL, nn.Sequential(nn.Linear(60, 80), nn.ReLU(), nn.Linear(80, 3)), train_epochs=30)
    strategy.load(FIXTURES / "state-3" / "unlabelled.state")
    experiences = stream(*(dataset(*blobs(seed, 15, (60,))) for seed in range(3)))
    old = torch.cat([data_of(experience)[0] for experience in experiences[:2]])
    before, head = strategy.predict(old, 0), strategy.model[2].weight.detach().clone()
    strategy.train(experiences[2])
    torch.testing.assert_close(strategy.predict(old, 0), before, atol=1e-3, rtol=0)
    assert strategy.finished_tasks() == [0] and accuracy(strategy, experiences[2], 0) > 0.9
    assert (strategy.model[2].weight - head).norm() > 0.1


@pytest.fixture
def saved(tmp_path):
    trained(STILPlus, blob_stream((0, 1))).save(tmp_path / "state")
    return tmp_path / "state"


def assert_refused(path, reason, kind=STILPlus, model=small_model):
    def make():
        torch.manual_seed(1)
        return trained(kind, blob_stream([4]), model())

    strategy, untouched = make(), make()
    with pytest.raises(StateFileError, match=f"Cannot load .*{path.name}: .*{reason}"):
        strategy.load(path)
    assert list(strategy.model.state_dict()) == list(untouched.model.state_dict())
    for each in (strategy, untouched):
        each.train(blob_stream([6])[0])
    assert same_predictions(strategy, untouched, (4, 6))


def test_any_cut_or_altered_byte_is_refused(saved):
    content, strategy = saved.read_bytes(), build(STILPlus)
    for at in [*range(200), *range(200, len(content), 97)]:
        for damaged in (content[:at], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]):
            saved.write_bytes(damaged)
            with pytest.raises(StateFileError, match="cut|damaged|newer"):
                strategy.load(saved)
    assert strategy.finished_tasks() == []


def test_wrong_files_are_refused_by_name(saved, monkeypatch):
    assert_refused(saved, "holds a STILPlus, not a WSN", kind=WSN)
    assert_refused(saved, r"body.0.weight is \(32, 12\).* there and \(40, 12\)", model=lambda: small_model(hidden=40))
    assert_refused(saved, "this model lacks body.0.weight", model=lambda: Headed(nn.Linear(12, 24), 24))
    assert_refused(saved.with_name("absent"), "No such file")
    torch.save({"a": 1}, saved.with_name("pickle"))
    assert_refused(saved.with_name("pickle"), r"not written by save\(\)")
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT", 99)
        trained(STILPlus, blob_stream([0])).save(saved)
    assert_refused(saved, "newer format 99")


def _in_changes(field, value):
    def edit(tree):
        for node in tree["finished"]["store"]["nodes"]:
            if node[0] == "Rounded":
                node[field] = value(node[field])

    return edit


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (_in_changes(2, lambda shape: [10**12, shape[1]]), "too short for a weight"),
        (_in_changes(2, lambda shape: [shape[0] + 1, shape[1]]), "there and"),
        (lambda tree: tree["finished"]["history"][0].update(classes=[10**12]), "more classes"),
        (_in_changes(1, lambda _: {"node": 10**6}), "inconsistent"),
        (_in_changes(4, lambda _: b"12345678"), "coded block"),
        (lambda tree: tree["training"].pop("plan"), "inconsistent"),
    ],
)
def test_a_file_with_a_good_checksum_is_still_checked(saved, edit, reason):
    _, tree = storage.load_tree(saved, torch.device("cpu"))
    edit(tree)
    storage.write_encoded(storage.encoded(tree), saved)
    assert_refused(saved, reason)


def test_a_process_killed_while_saving_leaves_the_old_file(saved):
    before = saved.read_bytes()
    program = (
        "import os, sys, pathlib; from avalanche_ext.store import file as storage; os.fsync = lambda _: os._exit(9);"
        "storage.write_encoded(storage.encoded({}), pathlib.Path(sys.argv[1]))"
    )
    assert subprocess.run([sys.executable, "-c", program, saved]).returncode == 9
    assert saved.read_bytes() == before
    whole = {saved, saved.with_name(".avalanche-ext.lock")}
    assert len(set(saved.parent.iterdir()) - whole) == 1
    trained(WSN, blob_stream([0])).save(saved)
    assert set(saved.parent.iterdir()) - whole == set()


def test_saving_follows_a_link_and_a_tilde_and_keeps_the_files_permissions(saved, monkeypatch):
    monkeypatch.setenv("HOME", str(saved.parent))
    saved.chmod(0o600)
    saved.with_name("link").symlink_to(saved)
    trained(WSN, blob_stream([3])).save("~/link")
    assert saved.with_name("link").is_symlink() and saved.stat().st_mode & 0o777 == 0o600
    assert load("~/state", small_model()).finished_tasks() == [3]


class Fail(SupervisedPlugin):
    error = None

    def after_backward(self, strategy, **kwargs):
        if self.error and strategy.clock.train_exp_iterations == 10:
            raise self.error

    def before_backward(self, strategy, **kwargs):
        if self.error is DivergedError:
            strategy.loss *= torch.nan


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError, DivergedError])
@pytest.mark.parametrize("kind", ALL)
def test_a_failed_task_loses_nothing_and_can_be_trained_again(kind, error):
    experiences, fail = blob_stream((0, 1)), Fail()
    strategy, reference = scheduled(kind, plugins=[fail]), scheduled(kind)
    for task, experience in enumerate(experiences):
        fail.error = error
        with pytest.raises(error):
            strategy.train(experience)
        assert same_predictions(strategy, reference, range(task))
        fail.error = None
        strategy.train(experience)
        reference.train(experience)
    assert same_predictions(strategy, reference, (0, 1))


def test_a_failure_while_storing_is_undone_too(monkeypatch):
    experiences = blob_stream((0, 1))
    strategy = trained(WSN, experiences[:1])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(checks, "check_earlier_tasks", lambda *_: 1 / 0)
        strategy.train(experiences[1])
    assert strategy.finished_tasks() == [0]
    strategy.train(experiences[1])
    assert same_predictions(strategy, trained(WSN, experiences), (0, 1))


class Branching(Headed):
    def forward_single_task(self, x, task_label):
        return super().forward_single_task(x.flatten(1) if x.dim() > 2 else x, task_label)


def test_exports_run_without_this_package_or_avalanche(tmp_path):
    cases = [(kind, MODELS[head](), (12,)) for kind in ALL for head in MODELS]
    cases += [(WSN, model, (12,)) for model in (MTSimpleMLP(12, 8), SimpleMLP(9, 12, 8))]
    for backbone in (models.alexnet, models.reduced_resnet18):
        network = backbone((3, 32, 32), 5, 0.1)
        cases.append((STILPlus, models.MultiHead(network[:-1], network[-1].in_features, 5), (3, 32, 32)))
    exported = []
    for kind, model, shape in cases:
        experiences = stream(*(dataset(*blobs(task, 16, shape, first_class=2 - task), task) for task in (0, 1)))
        strategy, x = trained(kind, experiences, model, train_epochs=1), torch.randn(7, *shape)
        exported.append((strategy.export(task=0), x, strategy.predict(x, 0)))
    torch.save(exported, tmp_path / "exported")
    program = (
        "import sys, torch; sys.modules.update(avalanche=None, avalanche_ext=None)\n"
        "for module, x, logits in torch.load('exported', weights_only=False):\n"
        "    assert not module.training; torch.testing.assert_close(module(x), logits)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_a_forward_pass_with_branches_is_exported_and_the_export_is_a_copy():
    strategy, x = trained(WSN, blob_stream((0, 1)), Branching(nn.Linear(12, 24), 24)), torch.randn(5, 12)
    module, logits = strategy.export(0), strategy.predict(x, 0)
    torch.testing.assert_close(module(x), logits)
    for parameter in module.parameters():
        parameter.data.zero_()
    assert torch.equal(strategy.predict(x, 0), logits)
