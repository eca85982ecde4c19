"""Renaming, reordering or respelling labels changes no answer, and a class is never mistaken for its column."""

import copy
import itertools
import random
from functools import cache, partial

import pytest
import torch
import transformers
from avalanche.training.plugins import EvaluationPlugin
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from avalanche_ext import GPM, ONE, STIL, OSNPlus, STILPlus, load
from avalanche_ext.errors import InputError
from avalanche_ext.evaluation import ContinualMetrics
from avalanche_ext.inspection.classes import Classes
from avalanche_ext.inspection.nests import ABSENT_CLASS
from avalanche_ext.parts import Part
from avalanche_ext.streams import from_datasets
from avalanche_ext.streams.scenarios import with_stream_ids
from avalanche_ext.streams.tasks import Images, Task
from tests.helpers import ALL, MODELS, blobs, build, dataset, stream

pytestmark = [
    pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning"),
    pytest.mark.filterwarnings("ignore:Your own loop shows"),
]
X, Y = blobs(0, 1500, classes=6, noise=0.6)
TEST = slice(900, None)
METHODS = {kind.__name__: kind for kind in ALL} | {
    "warm": partial(ONE, warm_start=True),
    "backward": partial(STILPlus, backward_transfer=True),
}


def mlp(outputs=6):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, outputs))


def samples(rows, classes, labels=range(6)):
    return [(x, labels[y]) for x, y in zip(X[rows], Y[rows].tolist(), strict=True) if y in classes]


def teach(strategy, way, data, task):
    if way == "train":
        strategy.train(stream(dataset(torch.stack([x for x, _ in data]), torch.tensor([y for _, y in data]), task)))
    elif way == "learn":
        strategy.learn(data, task)
    else:
        with strategy.learning(data, task, steps=strategy.train_epochs * (len(data) // 16)) as numbered:
            optimizer = torch.optim.Adam(strategy.model.parameters(), strategy.optimizer.param_groups[0]["lr"])
            for _ in range(strategy.train_epochs):
                for x, y in torch.utils.data.DataLoader(numbered, 16, shuffle=True, drop_last=True):
                    optimizer.zero_grad()
                    nn.functional.cross_entropy(strategy.model(x), y).backward()
                    optimizer.step()


def share_right(strategy, data, task):
    classes, columns = strategy.classes(task), strategy.predict(torch.stack([x for x, _ in data]), task).argmax(1)
    return sum(
        str(classes[column]).removesuffix(".0") == str(y).removesuffix(".0")
        for column, (_, y) in zip(columns, data, strict=True)
    ) / len(data)


@cache
def second_tasks_accuracy(method, way, first_labels, second_labels):
    """Where it can inherit a head, the second task is too short to learn by itself, and so shows what has crossed."""
    strategy = build(METHODS[method], mlp(12))
    teach(strategy, way, samples(slice(600), range(5), first_labels), 0)
    if method in ("STILPlus", "warm", "backward"):
        strategy.train_epochs, strategy.optimizer.param_groups[0]["lr"] = 1, 1e-3
    teach(strategy, way, samples(slice(600, 900), range(1, 6), second_labels), 1)
    return share_right(strategy, samples(TEST, range(1, 5), second_labels), 1)


@pytest.mark.parametrize("way", ["train", "learn", "learning"])
@pytest.mark.parametrize("method", METHODS)
def test_other_labels_for_the_same_classes_change_no_answer(method, way):
    numbers = tuple(random.Random(method + way).sample(range(12), 6))
    text = tuple(map(str, numbers))
    usual = second_tasks_accuracy(method, way, tuple(range(6)), tuple(range(6)))
    spellings = [(numbers, numbers)] if way == "train" else [(numbers, text), (tuple("fbdace"),) * 2]
    found = [second_tasks_accuracy(method, way, first, second) for first, second in spellings]
    assert usual > 0.9 and found == pytest.approx([usual] * len(found), abs=0.05)


class Watching(Part):
    def __init__(self, see):
        self.see = see

    def begin(self, task):
        self.see(task)


@pytest.mark.parametrize("head", MODELS)
@pytest.mark.parametrize("method", ["STIL", "STILPlus", "OSNPlus", "warm"])
def test_an_inherited_head_gives_each_label_its_parents_logit(method, head):
    def see(task):
        starts.append(task.trial().outputs([X[:9], Y[:9] * 0]))

    starts, first, second = (
        [],
        samples(slice(600), range(6), "abcdef"),
        samples(slice(600, 1200), range(1, 6), "abcdef"),
    )
    options = {"similarity_threshold": 9} if method == "STIL" else {"density": 1} if method == "OSNPlus" else {}
    strategy = build(METHODS[method], MODELS[head](), extra_parts=[Watching(see)], **options)
    strategy.learn(first)
    parent = strategy.predict(X[:9], 0)
    strategy.learn(second)
    torch.testing.assert_close(starts[1][:, :5], parent[:, 1:])


LABELS = st.lists(st.one_of(st.integers(-2, 9), st.sampled_from("012abc")), min_size=2, unique_by=str).map(tuple)


@given(LABELS, LABELS)
def test_logits_and_targets_follow_their_labels(own, other):
    own_text, other_text = list(map(str, own)), list(map(str, other))
    columns = torch.arange(len(other))
    moved = Classes(own).logits_from(Classes(other), columns[None].float(), len(own))
    assert moved[0].tolist() == [other_text.index(label) if label in other_text else ABSENT_CLASS for label in own_text]
    targets = Classes(own).targets_from(Classes(other), columns, len(own))
    assert targets.tolist() == [own_text.index(label) if label in own_text else -1 for label in other_text]


@pytest.mark.parametrize("classes", [range(6), range(3, 6)], ids=["with the old labels", "alone"])
@pytest.mark.parametrize("way", ["learn", "learning"])
@pytest.mark.parametrize("kind", ALL)
def test_new_labels_are_learnt_as_well_as_by_a_new_task(kind, way, classes):
    old, new = (samples(TEST, each, "uvwabc") for each in (range(3), range(3, 6)))
    further, anew = (build(kind, mlp(), allow_revisit=True) for _ in range(2))
    further.learn(samples(slice(300), range(3), "uvwabc"), 0)
    for strategy, taught in ((further, classes), (anew, range(6))):
        teach(strategy, way, samples(slice(300, 600), taught, "uvwabc"), 0)
    assert share_right(further, new, 0) > share_right(anew, new, 0) - 0.05
    if len(classes) == 6 or kind in (STIL, GPM):
        assert share_right(further, old, 0) > share_right(anew, old, 0) - 0.1


NAMES = ["entailment", "neutral", "contradiction"]
IDS = torch.randint(10, 20, (96, 4), generator=torch.Generator().manual_seed(0))
IDS[:, :2] = 1 + torch.arange(96)[:, None] % 4


@cache
def trained_classifier():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=20, initializer_range=0.2, id2label=dict(enumerate(NAMES)), **sizes)
    model, x = transformers.BertForSequenceClassification(config), IDS[IDS[:, 0] < 4]
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        model(x, labels=x[:, 0] - 1).loss.backward()
        optimizer.step()
    return model


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (NAMES, NAMES),
        ([None, *NAMES[1:]], NAMES),
        ([0, 1, 2], [0, 1, 2]),
        ([0, None, 2], [0, 1, 2]),
        (["0", "1", "2"], ["0", "1", "2"]),
        ([*NAMES, "ambiguous"], [*NAMES, "ambiguous"]),
    ],
)
@pytest.mark.parametrize("kind", [STIL, STILPlus, OSNPlus])
def test_a_trained_head_keeps_its_rows_and_its_names(kind, labels, classes, tmp_path):
    data = [{"input_ids": x, "labels": y} for at, y in enumerate(labels) if y is not None for x in IDS[at::4]]
    optimizer = partial(torch.optim.AdamW, lr=2e-5)
    strategy = build(kind, copy.deepcopy(trained_classifier()), optimizer, pretrained=True, train_epochs=1)
    strategy.learn([{"input_ids": x, "labels": "ab"[at % 2]} for at, x in enumerate(IDS)], "other")
    strategy.learn(data, "nli")
    strategy.save(tmp_path / "state")
    module, x = load(tmp_path / "state", trained_classifier()), IDS[IDS[:, 0] <= len(classes)]
    assert module.classes("nli") == classes and module.classes("other") == ["a", "b"]
    assert (module({"input_ids": x}, "nli").argmax(1) == x[:, 0] - 1).float().mean() > 0.9
    for served in (strategy, module):
        assert list(served.export("nli").config.id2label.values()) == [*NAMES, *classes[3:]]


@pytest.mark.parametrize("spellings", itertools.permutations([NAMES, range(3), "012"], 2))
def test_a_models_classes_stay_three_under_their_names_and_their_numbers(spellings):
    model, optimizer = copy.deepcopy(trained_classifier()), partial(torch.optim.SGD, lr=0)
    strategy = build(ONE, model, optimizer, train_epochs=1, allow_revisit=True)
    for labels, count in zip(spellings, (3, 1), strict=True):
        strategy.learn([{"input_ids": x, "labels": labels[at]} for at in range(count) for x in IDS[at::4]], "nli")
    assert strategy.classes("nli") == list(spellings[0])
    assert list(strategy.export("nli").config.id2label.values()) == NAMES


@pytest.mark.parametrize("labels", [(3, 7), ("3", "7")])
def test_whole_numbers_take_their_own_rows_of_a_head_without_names(labels):
    model = mlp(10)
    expected = model(X[:5])[:, [3, 7]].detach()
    strategy = build(ONE, model, partial(torch.optim.SGD, lr=0))
    strategy.learn(samples(slice(100), range(2), labels))
    torch.testing.assert_close(strategy.predict(X[:5], 0), expected)


@pytest.mark.parametrize(
    ("criterion", "labels", "classes"),
    [
        (nn.CrossEntropyLoss(ignore_index=0), (0, 1, 2), [0, 1, 2]),
        (nn.CrossEntropyLoss(ignore_index=1), (1, 5, 9), [5, 1, 9]),
        (nn.CrossEntropyLoss(ignore_index=0), ("0", "a", "b"), [0, "a", "b"]),
        (nn.CrossEntropyLoss(ignore_index=255), (255, 5, 9), [5, 9]),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 0, 1, 1])), (1, 2, 3), [0, 1, 2, 3]),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 0, 1, 1])), "123", [0, 1, 2, 3]),
    ],
)
def test_the_criterions_arguments_name_labels(criterion, labels, classes):
    """The criterion leaves the first label out."""
    strategy = build(STILPlus, mlp(), criterion=criterion)
    strategy.learn(samples(slice(600), range(3), labels))
    assert strategy.classes(0) == classes and share_right(strategy, samples(TEST, (1, 2), labels), 0) > 0.95
    assert share_right(strategy, samples(TEST, (0,), labels), 0) < 0.05


@pytest.mark.parametrize("infer_task", [False, True])
@pytest.mark.parametrize("head", MODELS)
@pytest.mark.parametrize("spelling", [int, str])
def test_eval_scores_a_task_whose_labels_were_renumbered(spelling, head, infer_task):
    ids, metrics = [12, 3, 7, 1], ContinualMetrics()
    options = {"infer_task": infer_task, "router_size": 50, "evaluator": EvaluationPlugin(metrics)}
    strategy = build(STILPlus, MODELS[head](), **options)
    strategy.learn(samples(slice(600), range(3), list(map(spelling, ids))))
    test = samples(TEST, range(4), ids)  # The task has never seen the last class.
    strategy.eval(from_datasets([test], [test]).test_stream)
    assert metrics.rows[-1][0] == pytest.approx(share_right(strategy, test, None if infer_task else 0))
    assert metrics.rows[-1][0] > 0.7


def test_under_the_router_a_stream_cannot_rename_the_classes_of_learn():
    strategy = build(STILPlus, mlp(), infer_task=True, router_size=50)
    strategy.learn(samples(slice(100), range(2), ["even", "odd"]))
    with pytest.raises(InputError, match=r"stand for the classes \['even', 'odd'\]"):
        teach(strategy, "train", samples(slice(100), range(6)), 0)


def test_a_stream_adds_its_classes_to_a_task_of_learn_that_has_the_same_numbers():
    strategy = build(ONE, mlp(), allow_revisit=True)
    strategy.learn(samples(slice(300), range(3)), 0)
    teach(strategy, "train", samples(slice(600), range(6)), 0)
    assert share_right(strategy, samples(TEST, range(6)), 0) > 0.9


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_router_takes_soft_labels_for_classes(smoothing):
    parts = [(X[:600][Y[:600] // 3 == task], Y[:600][Y[:600] // 3 == task]) for task in range(2)]
    soft = [dataset(x, (1 - smoothing) * torch.eye(6)[y] + smoothing / 6, targets=False) for x, y in parts]
    strategy = build(STILPlus, mlp(), infer_task=True, router_size=100)
    strategy.train(stream(*soft))
    torch.testing.assert_close(strategy.predict(X[TEST]).exp().sum(1), torch.ones(600))
    assert share_right(strategy, samples(TEST, range(6)), None) > 0.9


@pytest.mark.parametrize("row", [0, 5])
@pytest.mark.parametrize("missing", [None, float("nan"), " "])
@pytest.mark.parametrize("labels", ["ab", (0, 1), (0.0, 1.0)])
def test_a_missing_label_is_named_in_any_row(labels, missing, row):
    data = samples(slice(60), range(2), labels)
    data[row] = X[0], missing
    with pytest.raises(InputError, match=f"Sample {row} has the label"):
        build(ONE, mlp()).learn(data)


def test_floats_are_classes_only_if_they_are_whole():
    strategy = build(ONE, mlp())
    assert strategy.classes(strategy.learn(samples(slice(60), range(2), (1.0, 4.0)))) == [1, 4]
    with pytest.raises(InputError, match="label 0.5, which is no class"):
        strategy.learn(samples(slice(60), range(2), (1.0, 0.5)))


@pytest.mark.parametrize("labels", [(0, 1), (0.0, 1.0), "01", ("0", "1.0")])
def test_under_cross_entropy_a_head_with_one_output_is_widened_however_the_labels_are_spelt(labels):
    strategy = build(ONE, mlp(1))
    strategy.learn(samples(slice(300), range(2), labels))
    assert share_right(strategy, samples(TEST, range(2), labels), 0) > 0.95


def test_a_model_that_scores_choices_keeps_its_one_output():
    y, x = torch.arange(200) % 2 * 2, torch.randn(200, 4, 12)
    x[torch.arange(200), y, 0] += 5
    strategy = build(ONE, nn.Sequential(*mlp(1), nn.Flatten()))
    strategy.learn(list(zip(x, y, strict=True)))
    logits = strategy.predict(x, 0)
    assert logits.shape[1] == 4 and (logits.argmax(1) == y).float().mean() > 0.95


@pytest.mark.parametrize(
    ("names", "are_new", "second"),
    [
        (("01", "01"), True, [2, 3]),
        (("12", "123"), True, [2, 3, 4]),
        (("ab", "ab"), True, [2, 3]),
        (("ab", "bc"), True, [1, 2]),
        (("ab", "ba"), False, [1, 0]),
    ],
)
def test_class_names_that_only_count_or_repeat_are_each_tasks_own_where_classes_are_new(names, are_new, second):
    parts = [Images(torch.zeros(len(own), 1), torch.arange(len(own))) for own in names]
    for part, own in zip(parts, names, strict=True):
        part.classes = list(own)
    assert with_stream_ids([Task(part, part) for part in parts], are_new)[1].train.y.tolist() == second
