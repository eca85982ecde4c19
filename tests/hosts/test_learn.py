"""Adding a task from a plain dataset: names, classes of its own, and what the file then holds."""

import io
import sys

import numpy as np
import pytest
import torch
from avalanche.training import plugins
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_ext import ONE, STIL, WSN, STILPlus, load
from avalanche_ext.errors import InputError
from avalanche_ext.experiments import cli
from tests.helpers import ALL, FIXTURES, MODELS, blob_stream, blobs, build, same_predictions, store_of

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")
CLASSES = {"acme": ["refund", "bug"], "zed": [70, 3, 12, -5, 41, 9, 8, 7, 6, 5, 4], "café": ["b", "c", "a"]}


def customer(name, seed=None):
    labels = CLASSES[name]
    x, y = blobs(list(CLASSES).index(name) if seed is None else seed, 88, classes=len(labels), noise=0.2)
    return [(row, labels[index]) for row, index in zip(x, y, strict=True)]


def share_right(served, name, task):
    x, wanted = zip(*customer(name), strict=True)
    logits = served(torch.stack(x), task) if isinstance(served, nn.Module) else served.predict(torch.stack(x), task)
    classes = served.classes(task)
    assert logits.shape[1] == len(classes)
    return np.mean([classes[column] == label for column, label in zip(logits.argmax(1), wanted, strict=True)])


@pytest.mark.parametrize("head", MODELS)
@pytest.mark.parametrize("kind", ALL)
def test_each_customer_is_added_in_a_new_process_with_classes_of_its_own(kind, head, tmp_path):
    def newly_built():
        torch.manual_seed(0)
        return build(kind, MODELS[head](), train_epochs=8)

    path, whole = tmp_path / "state", newly_built()
    for name in CLASSES:
        strategy = newly_built()
        if path.exists():
            strategy.load(path)
        assert strategy.learn(customer(name), task=name) == whole.learn(customer(name), task=name) == name
        strategy.save(path)
    strategy.save(path, inference_only=True)
    module = load(path, MODELS[head]())
    assert module.finished_tasks() == list(CLASSES) and same_predictions(strategy, whole, CLASSES)
    for name, labels in CLASSES.items():
        assert module.classes(name) == sorted(labels) and share_right(module, name, name) > 0.85
        torch.testing.assert_close(module.export(name)(x := torch.randn(4, 12)), module(x, name))


def test_a_name_goes_wherever_a_number_does():
    strategy, x = build(STILPlus, MODELS["plain"]()), torch.randn(3, 12)
    assert [strategy.learn(customer("acme", 0), task) for task in ("acme", 7, None, "7")] == ["acme", 7, 8, "7"]
    mixed = strategy.predict(x, ["acme", 7, "7"])
    for row, task in enumerate((0, 7, 9)):
        torch.testing.assert_close(mixed[row], strategy.predict(x, task)[row])
    assert "acme" in strategy.similar_tasks("7")["0"]
    strategy.forget("acme")
    with pytest.raises(InputError, match=r"Task 'acme' has not been learnt. Finished tasks: \[7, 8, '7'\]"):
        strategy.predict(x, "acme")


def test_a_customer_that_is_trained_further_keeps_its_columns_and_gains_new_ones():
    strategy = build(STIL, MODELS["plain"](), train_epochs=8)
    strategy.learn(customer("acme"), "acme")
    with pytest.warns(UserWarning, match="Task 'acme' is finished"):
        strategy.learn(customer("acme") + customer("café"), "acme")
    assert strategy.classes("acme") == ["bug", "refund", "a", "b", "c"]
    assert min(share_right(strategy, name, "acme") for name in ("acme", "café")) > 0.9


def test_tasks_from_a_stream_and_from_learn_take_turns_and_a_failure_changes_nothing():
    strategy = build(ONE, MODELS["plain"]())
    strategy.learn(customer("acme"), "acme")
    with pytest.raises(FloatingPointError):
        strategy.learn([(torch.nan * x, y) for x, y in customer("zed")], "zed")
    assert strategy.model[-1].out_features == 2
    strategy.train(blob_stream([4], classes=9))
    assert (strategy.finished_tasks(), strategy.classes(4)) == (["acme", 4], list(range(9)))


def test_without_task_labels_all_customers_share_one_list_of_classes():
    strategy = build(STILPlus, MODELS["plain"](), infer_task=True, router_size=200, train_epochs=8)
    for name in ("acme", "café"):
        strategy.learn(customer(name), name)
    assert strategy.classes() == ["bug", "refund", "a", "b", "c"]
    assert min(share_right(strategy, name, None) for name in ("acme", "café")) > 0.95


def test_targets_that_are_no_classes_are_left_as_they_are():
    x = torch.randn(64, 12)
    strategy = build(ONE, nn.Linear(12, 1), criterion=nn.MSELoss(), train_epochs=80)
    strategy.learn(TensorDataset(x, x[:, :1]), "first column")
    assert (strategy.predict(x, "first column") - x[:, :1]).abs().mean() < 0.1


@pytest.mark.parametrize(
    ("data", "task", "message"),
    [
        ([], None, "at least one sample"),
        (torch.randn(4, 12), None, "A sample is"),
        (iter(customer("acme")), None, "cannot be read by index"),
        (customer("acme")[::2], None, r"two classes, and this one has \['refund'\]"),
        ([*customer("acme"), (torch.randn(12), 3)], None, "Sample 88 has the label 3"),
        ([*customer("acme"), (torch.randn(12), float("nan"))], None, "Sample 88 has the label nan"),
        ([*customer("acme"), (torch.randn(12), "")], None, "Sample 88 has the label ''"),
        (customer("acme"), "", "task must be a name"),
        (customer("acme"), 1.5, "task must be a name"),
    ],
)
def test_bad_input_is_refused_by_name(data, task, message):
    with pytest.raises(InputError, match=message):
        build(ONE).learn(data, task)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_one_progress_bar_is_shown_only_on_a_terminal(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stderr", shown := type("Screen", (io.StringIO,), {"isatty": lambda _: is_terminal})())
    model = MODELS["plain"]()
    ONE(model=model, optimizer=torch.optim.Adam(model.parameters()), train_mb_size=8).learn(customer("acme"), "acme")
    assert ("Learning 'acme': 100%" in shown.getvalue()) == is_terminal and capsys.readouterr().out == ""


def inspected(path, capsys):
    assert cli.main(["inspect", str(path)]) == 0
    sentence, _, _, *rows = capsys.readouterr().out.splitlines()
    return sentence, [[cell.strip() for cell in row.split("  ") if cell] for row in rows]


@pytest.mark.parametrize("kind", [STILPlus, WSN])
def test_inspect_says_what_each_task_holds_and_what_forgetting_it_would_free(kind, tmp_path, capsys):
    strategy = build(kind, MODELS["plain"](), train_epochs=8)
    for name in ("acme", "new\x1b[2Jline"):
        strategy.learn(customer("acme"), name)
    strategy.save(tmp_path / "state")
    sentence, rows = inspected(tmp_path / "state", capsys)
    assert sentence == f"{kind.__name__}, with 2 tasks. It can be trained on."
    assert [row[:2] for row in rows] == [["acme", "bug, refund"], ["new [2Jline", "bug, refund"]]
    assert (
        sum(int(row[2].replace(",", "")) for row in rows) == strategy.inference_bytes() == store_of(strategy).nbytes()
    )
    assert rows[1][3:-1] == (["acme"] if kind is STILPlus else ["none"])
    before = strategy.inference_bytes()
    strategy.forget("acme")
    assert int(rows[0][-1].replace(",", "")) == before - strategy.inference_bytes()


@pytest.mark.parametrize("folder", ["state-1", "state-2", "state-3"])
def test_inspect_reads_every_format_and_refuses_other_files(folder, capsys):
    assert [row[:2] for row in inspected(FIXTURES / folder / "OSN.state", capsys)[1]] == [
        ["0", "not named"],
        ["5", "not named"],
    ]
    assert cli.main(["inspect", str(FIXTURES / folder / "logits.safetensors")]) == 2


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize(
    ("convert", "advice"), [(lambda x: x.double().numpy(), "dtype=torch.float32"), (torch.Tensor.tolist, "Python list")]
)
def test_inputs_that_collate_into_the_wrong_type_are_refused_with_the_fix(convert, advice, batch_size):
    strategy = build(STILPlus, MODELS["plain"](), train_mb_size=batch_size)
    with pytest.raises(InputError, match=advice):
        strategy.learn([(convert(x), y) for x, y in customer("acme")], "acme")
    strategy.learn(customer("acme"), "acme")
    assert strategy.finished_tasks() == ["acme"]


def test_a_stored_file_keeps_its_names_and_classes():
    module = load(FIXTURES / "state-3" / "named.state", MODELS["plain"]())
    assert {name: module.classes(name) for name in module.finished_tasks()} == {
        n: sorted(c) for n, c in CLASSES.items()
    }
    assert min(share_right(module, name, name) for name in CLASSES) > 0.85


def test_whole_numbers_for_a_single_output_are_not_renumbered():
    x, y = blobs(0)
    options = {"criterion": lambda out, y: (out[:, 0] - y).square().mean(), "train_epochs": 40}
    strategy = build(ONE, nn.Linear(12, 1), lambda p: torch.optim.Adam(p, 0.3), **options)
    strategy.learn(TensorDataset(x, targets := 10 + 20 * y), "price")
    assert (strategy.predict(x, "price")[:, 0] - targets).abs().mean() < 10  # Renumbered, it would be 29.


@pytest.mark.parametrize("name", ["acme", "zed"])
@pytest.mark.parametrize("undo", ["forget", "load"])
def test_the_head_gets_its_size_back_when_the_task_that_resized_it_goes(name, undo, tmp_path):
    strategy = build(STILPlus, MODELS["plain"]())
    strategy.train(blob_stream([0], classes=9))
    strategy.save(path := tmp_path / "state")
    strategy.learn(customer(name), name)
    strategy.forget(name) if undo == "forget" else strategy.load(path)
    strategy.train(blob_stream([5], classes=9))
    strategy.save(path)
    assert load(path, MODELS["plain"]()).classes(5) == list(range(9))


def test_a_stream_is_refused_where_it_would_overwrite_or_misread_a_task_from_learn():
    strategy, (x, y) = build(ONE, MODELS["plain"]()), blobs(0)
    strategy.learn(customer("acme"), "acme")
    strategy.learn(TensorDataset(x, y + 1), 1)
    with pytest.raises(InputError, match="label 0, which is the number of the task 'acme'"):
        strategy.train(blob_stream([0]))
    with pytest.raises(InputError, match=r"stand for the classes \[1, 2, 3\]"):
        strategy.train(blob_stream([1], first_class=1))


def test_a_collator_gets_the_samples_as_the_dataset_has_them():
    def collate(samples):
        rows, labels = zip(*samples, strict=True)
        return torch.stack(rows), torch.tensor(labels)

    strategy = build(STILPlus, train_epochs=6)
    for name in ("acme", "café"):
        strategy.learn(customer(name), name, collate)
    assert share_right(strategy, "café", "café") > 0.9


def test_a_last_layer_that_other_layers_follow_keeps_its_size_and_its_spare_outputs_are_cut_off():
    strategy, x = build(ONE, nn.Sequential(*MODELS["plain"](), nn.BatchNorm1d(9)), train_epochs=8), torch.randn(5, 12)
    strategy.learn(customer("café"), "café")
    assert strategy.model[-2].out_features == 9 and share_right(strategy, "café", "café") > 0.9
    torch.testing.assert_close(strategy.export("café")(x), strategy.predict(x, "café"))


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"eval_every": 1},
        lambda: {"plugins": [plugins.EWCPlugin(0.1), plugins.SynapticIntelligencePlugin(0.1)]},
        lambda: {"plugins": [plugins.LwFPlugin(0.01)]},
        lambda: {"plugins": [plugins.ReplayPlugin(20)]},
    ],
)
def test_heads_of_many_sizes_work_with_periodic_evaluation_and_avalanches_plugins(options, tmp_path):
    strategy = build(STILPlus, MODELS["plain"](), train_epochs=8, **options())
    for name in CLASSES:
        strategy.learn(customer(name), name)
    strategy.forget("zed")
    strategy.save(tmp_path / "state")
    assert share_right(load(tmp_path / "state", MODELS["plain"]()), "café", "café") > 0.85


@pytest.mark.parametrize("use", ["train", "eval"])
def test_samples_in_place_of_experiences_are_refused_with_the_fix(use):
    with pytest.raises(InputError, match="tuple is no experience.*learn"):
        getattr(build(ONE), use)(customer("acme"))


def contrastive(embeddings, y):
    distances, is_same = torch.cdist(embeddings, embeddings), y[:, None] == y
    return distances.where(is_same, (2 - distances).relu()).mean()


def focal(logits, y):
    losses = nn.functional.cross_entropy(logits, y, reduction="none")
    return ((1 - (-losses).exp()) * losses).mean()


@pytest.mark.parametrize("name", ["acme", "zed"])
@pytest.mark.parametrize("criterion", [contrastive, focal])
def test_only_a_loss_that_reads_labels_as_outputs_resizes_the_head(criterion, name, tmp_path):
    def model():
        return nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 16))

    strategy, width = (
        build(STILPlus, model(), criterion=criterion),
        16 if criterion is contrastive else len(CLASSES[name]),
    )
    strategy.learn(customer(name), name, validation=customer(name), patience=3)
    assert (strategy.evaluate(customer(name))["accuracy"] is None) == (criterion is contrastive)
    strategy.save(tmp_path / "state")
    x = torch.stack([row for row, _ in customer(name)])
    y, outputs = torch.arange(len(x)) % len(CLASSES[name]), load(tmp_path / "state", model())(x, name)
    assert outputs.shape == strategy.export(name)(x).shape == (len(x), width)
    assert (y[torch.cdist(outputs, outputs).fill_diagonal_(torch.inf).argmin(1)] == y).float().mean() > 0.9


def test_labels_in_a_column_are_named_as_the_cause():
    (x, y), strategy = blobs(0), build(STIL)
    for call in (strategy.learn, strategy.evaluate):
        with pytest.raises(InputError, match="Flatten them"):
            call(TensorDataset(x, y[:, None]))
