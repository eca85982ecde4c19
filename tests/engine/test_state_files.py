"""A save loses nothing, and a file holds no sample and nothing of a forgotten task."""

import copy
import io
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from avalanche import training
from avalanche.checkpointing import save_checkpoint
from avalanche.training import plugins

from avalanche_ext import ONE, STIL, STILPlus, load
from avalanche_ext.core import palette
from avalanche_ext.core.tree import map_leaves
from avalanche_ext.errors import InputError
from avalanche_ext.experiments import cli
from avalanche_ext.plugins import STILPlusPlugin
from avalanche_ext.store.file import load_tree
from tests.helpers import ALL, MODELS, blob_stream, blobs, build, on_host, same_predictions, small_model, trained

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")
KEEPING = [STIL, partial(STILPlus, backward_transfer=True)]


def loaded(kind, path, model=None):
    (strategy := build(kind, model)).load(path)
    return strategy


@pytest.mark.parametrize("has_loaded", [True, False])
def test_a_second_writer_is_refused_unless_it_overwrites_on_purpose(has_loaded, tmp_path):
    tasks, path, link = blob_stream(), tmp_path / "state", tmp_path / "link"
    (late := trained(STIL, tasks[:1])).save(path)
    link.symlink_to(path)
    early, late = loaded(STIL, path), loaded(STIL, link) if has_loaded else late
    early.train(tasks[1])
    early.save(path)
    late.train(tasks[2])
    with pytest.raises(InputError, match="has changed since.*overwrite=True"):
        late.save(link)
    loaded(STIL, path).train(tasks[2])
    assert load(path, small_model()).finished_tasks() == [0, 1]
    late.save(link, overwrite=True)
    late.save(path)
    assert load(path, small_model()).finished_tasks() == [0, 2]


@pytest.mark.parametrize("kind", [*ALL, KEEPING[1]])
def test_no_sample_is_in_the_file_that_is_served(kind, tmp_path):
    def holds_a_sample(path):
        found = []
        map_leaves(load_tree(path, torch.device("cpu"))[1], found.append)
        values = torch.cat([leaf.flatten().float() for leaf in found if isinstance(leaf, torch.Tensor)])
        return bool(torch.isin(x, values).all(1).any())

    x = blobs(100, 600)[0]
    assert palette.pack(x) is x
    trained(kind, blob_stream([0], samples=600), train_epochs=1).save(tmp_path / "state")
    assert not holds_a_sample(tmp_path / "state")
    assert list(map(holds_a_sample, tmp_path.glob("*.samples"))) == [True] * (kind in KEEPING)


@pytest.mark.parametrize("kind", KEEPING)
def test_without_its_own_side_file_a_file_serves_but_does_not_train_or_save(kind, tmp_path):
    first, second, third = blob_stream()
    (original := trained(kind, [first])).save(tmp_path / "state")
    trained(kind, [second]).save(tmp_path / "other")
    shutil.copy(tmp_path / "other.samples", tmp_path / "state.samples")
    for strategy in (alone := loaded(kind, tmp_path / "state"), copy.deepcopy(alone)):
        assert same_predictions(strategy, original, [0])
        for action in (partial(strategy.train, third), partial(strategy.save, tmp_path / "state")):
            with pytest.raises(InputError, match="state.samples were missing"):
                action()
    alone.save(tmp_path / "state", inference_only=True)
    assert not (tmp_path / "state.samples").exists()


@pytest.mark.parametrize("second_kill", range(4))
@pytest.mark.parametrize("kill", range(3))
def test_a_save_that_is_killed_at_any_point_leaves_a_file_that_trains_on(kill, second_kill, tmp_path, monkeypatch):
    def replace(source, target, real=Path.replace):
        if not next(allowed):
            raise KeyboardInterrupt
        return real(source, target)

    *tasks, last = blob_stream(range(4), samples=16)
    (strategy := trained(STIL, tasks[:1], train_epochs=1)).save(path := tmp_path / "state")
    for task, count in zip(tasks[1:], (kill, second_kill), strict=True):
        strategy.train(task)
        allowed = iter([True] * count + [False])
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace)
            try:
                strategy.save(path)
            except KeyboardInterrupt:
                loaded(STIL, path).train(last)
    assert 0 in loaded(STIL, path).finished_tasks()


@pytest.mark.parametrize("infer_task", [False, True])
@pytest.mark.parametrize("head", MODELS)
def test_a_file_without_tasks_holds_nothing_and_hands_out_no_old_number(head, infer_task, tmp_path):
    kind, data = partial(STIL, infer_task=infer_task, router_size=16), list(zip(*blobs(0), strict=True))
    strategy, path = build(kind, MODELS[head]()), tmp_path / "state"
    strategy.learn(data)
    strategy.save(path)
    strategy.forget(0)
    strategy.save(path)
    assert not list(tmp_path.glob("*.samples")) and cli.main(["inspect", str(path)]) == 0
    assert load(path, MODELS[head]()).finished_tasks() == []
    assert loaded(kind, path, MODELS[head]()).learn(data) == copy.deepcopy(strategy).learn(data) == 1


@pytest.mark.parametrize("forgotten", ["acme", "zorro"])
def test_under_the_router_a_forgotten_tasks_names_are_in_no_file(forgotten):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9, **sizes))
    strategy, file = build(STILPlus, model, infer_task=True, router_size=16, train_epochs=1), io.BytesIO()
    for name in ("acme", "zorro"):
        labels = [f"{name}-secret", "common"]
        strategy.learn([{"input_ids": torch.randint(9, (4,)), "labels": labels[at % 2]} for at in range(16)], name)
    strategy.forget(forgotten)
    save_checkpoint(strategy, file)
    assert "common" in strategy.classes() and b"-secret" in file.getvalue()
    assert forgotten.encode() not in file.getvalue()


@pytest.mark.parametrize("forgotten", [0, 1])
@pytest.mark.parametrize(
    "penalty",
    [
        partial(plugins.EWCPlugin, 1),
        partial(plugins.EWCPlugin, 1, "online", 0.9),
        plugins.MASPlugin,
        partial(plugins.SynapticIntelligencePlugin, 1),
    ],
)
def test_a_penalty_goes_on_without_the_forgotten_head(penalty, forgotten):
    *early, last = blob_stream()
    strategy = on_host(training.Naive, method := STILPlusPlugin(), penalty(), model=small_model(), train_epochs=1)
    strategy.train(early)
    method.forget(forgotten)
    strategy.train(last)
    assert method.finished_tasks() == [1 - forgotten, 2]


def test_a_newer_release_s_file_is_not_replaced(tmp_path):
    strategy, path = trained(ONE, blob_stream((0,))), tmp_path / "state"
    copy.deepcopy(strategy).save(path)
    path.write_bytes(newer := path.read_bytes().replace(b'"format":"4"', b'"format":"9"'))
    strategy.train(blob_stream((1,)))
    with pytest.raises(InputError, match="newer release"):
        strategy.save(path)
    assert path.read_bytes() == newer
    strategy.save(path, overwrite=True)


def test_a_file_that_was_never_loaded_keeps_its_named_tasks(tmp_path):
    def saved(*tasks, **options):
        strategy = build(ONE, small_model(heads=False), train_epochs=1)
        for task in tasks:
            strategy.learn(list(zip(*blobs(0), strict=True)), task)
        strategy.save(tmp_path / "state", **options)

    saved(0, 1)
    saved("a")
    saved("b", "a")
    before = (tmp_path / "state").read_bytes()
    with pytest.raises(InputError, match="holds the task 'a', which this strategy lacks"):
        saved("b", "c")
    assert (tmp_path / "state").read_bytes() == before
    saved("c", overwrite=True)
