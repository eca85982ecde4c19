"""What a STIL task learns inside its nearest tasks' subspaces, and what chooses them."""

import pytest
import torch
from torch import nn

from avalanche_ext import GPM, ONE, STIL
from avalanche_ext.methods.stil import detector
from tests.helpers import (
    Headed,
    accuracy,
    blob_stream,
    blobs,
    data_of,
    dataset,
    families,
    same_predictions,
    stream,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")


def plain_model(inputs=12):
    torch.manual_seed(0)
    return Headed(nn.Sequential(nn.Linear(inputs, 32, bias=False), nn.ReLU()), 32)


def first_weight(strategy, task):
    return next(layer for layer in strategy.export(task).modules() if isinstance(layer, nn.Linear)).weight.detach()


def in_blocks(*blocks):
    """Each task's inputs fill four of the twelve coordinates."""
    parts = [blobs(index, 96, (4,)) for index in range(len(blocks))]
    padded = [(nn.functional.pad(x, (4 * at, 8 - 4 * at)), y) for (x, y), at in zip(parts, blocks, strict=True)]
    return stream(*(dataset(x, y, label) for label, (x, y) in enumerate(padded)))


@pytest.mark.parametrize(("top_k", "learns"), [(0, False), (2, True)])
def test_a_task_learns_in_a_full_layer_and_no_earlier_task_reads_it(top_k, learns):
    first, second = blob_stream((0, 1))
    strategy = trained(STIL, [first], plain_model(), energy=1.0, top_k=top_k)
    before = first_weight(strategy, 0)
    strategy.train(second)
    torch.testing.assert_close(first_weight(strategy, 0), before, atol=1e-5, rtol=0)
    assert bool((first_weight(strategy, 1) - before).norm() > 0.5) == learns


@pytest.mark.parametrize(("top_k", "opened"), [(1, [False, True, False]), (3, [True, True, True])])
def test_only_the_nearest_tasks_subspaces_open(top_k, opened):
    *earlier, last = in_blocks(0, 1, 2, 1)
    x, y = data_of(earlier[1])
    strategy = trained(STIL, earlier, plain_model(), energy=1.0, top_k=top_k, transfer_head=False, similarity_loss=0)
    start = first_weight(strategy, 1)
    strategy.train(stream(dataset(x + 0.2 * torch.randn_like(x), (y + 1) % 3, 3)))
    moved = (first_weight(strategy, 3) - start).reshape(32, 3, 4).norm(dim=(0, 2))
    # Task 1's weight includes all that later tasks added to the shared one.
    assert (moved > 0.05).tolist() == opened


def test_the_layer_wise_choice_reaches_the_weights(monkeypatch):
    def distances(self, _, values, layers, wanted):
        return {layer: [1.0 + (task == (layer == "body.0")) for task in wanted] for layer in layers}

    monkeypatch.setattr(detector.SimilarTasks, "distances", distances)
    by_layer, by_task = (trained(STIL, blob_stream(), top_k=1, layer_wise=on) for on in (True, False))
    assert not same_predictions(by_layer, by_task, [2])


def test_eq_9_turns_a_weight_towards_a_similar_tasks_subspace():
    def share_in_chosen(weight):
        first, second = in_blocks(0, 1)
        x, y = data_of(second)
        tasks = [first, second, *stream(dataset(x, (y + 1) % 3, 2))]
        strategy = trained(STIL, tasks, plain_model(), energy=1.0, top_k=1, similarity_loss=weight)
        assert strategy.similar_tasks(2) == {"body.0": [1]}
        rows = first_weight(strategy, 2)
        return float((rows[:, 4:8].norm(dim=1) / rows[:, :8].norm(dim=1)).mean())

    assert share_in_chosen(30) > share_in_chosen(0) + 0.02


def test_eq_9_is_not_used_where_no_task_is_similar():
    strong, off = (trained(STIL, in_blocks(0, 1, 1), plain_model(), similarity_loss=weight) for weight in (30, 0))
    assert strong.similar_tasks(2) == {"body.0": []}
    assert same_predictions(strong, off, [2])


def test_the_printed_rule_decides_which_task_is_inherited_from(monkeypatch):
    def run(similar):
        monkeypatch.setattr(detector, "printed_rule", lambda original, *_: [similar] * len(original))
        first, second, test = families(1, 1)
        strategy = trained(STIL, [first], similarity_rule="printed")
        strategy.train_epochs = 0
        strategy.train(second)
        return strategy.similar_tasks(1)["body.4"], accuracy(strategy, test, 1) > 0.95

    assert [run(True), run(False)] == [([0], True), ([], False)]


def test_a_task_starts_from_a_similar_tasks_own_part():
    first, second, third, _ = families(2, 1, 1)
    strategy = trained(STIL, [first, second], plain_model(), energy=1.0)
    strategy.train_epochs = 0
    strategy.train(third)
    torch.testing.assert_close(first_weight(strategy, 2), first_weight(strategy, 1))
    assert (first_weight(strategy, 2) - first_weight(strategy, 0)).norm() > 0.5


def test_own_parts_are_stored_rounded():
    tasks = blob_stream(range(4), shape=(200,))
    stil, gpm, one = (trained(kind, tasks, plain_model(200)).inference_bytes() for kind in (STIL, GPM, ONE))
    assert gpm < stil < gpm + (one - gpm) / 7


def test_a_stream_without_labels_has_no_own_parts():
    default, closed = (
        trained(STIL, blob_stream((0, 0, 0)), infer_task=False, **options) for options in ({}, {"top_k": 0})
    )
    assert same_predictions(default, closed, [0])


def test_running_statistics_are_refreshed_by_default():
    default, refreshed, stale = (trained(STIL, blob_stream(), refresh_statistics=on) for on in (None, True, False))
    assert same_predictions(default, refreshed, [0, 1])
    assert not same_predictions(default, stale, [0])


def test_among_many_tasks_only_a_shortlist_is_compared_and_it_holds_the_similar_one(monkeypatch):
    compared, distances = [], detector.SimilarTasks.distances

    def noting(self, task, values, layers, wanted):
        compared[:] = wanted
        return distances(self, task, values, layers, wanted)

    monkeypatch.setattr(detector.SimilarTasks, "distances", noting)
    tasks = families(0, 1, 2, 3, 4, 5, 1)[:-1]
    strategy = trained(STIL, tasks, plain_model(), compared_tasks=2, train_epochs=1)
    assert compared == [1, 5] and strategy.similar_tasks(6) == {"body.0": [1]}
    strategy.forget(1)
    assert 1 not in strategy.method._parts.find(detector.SimilarTasks).state["centres"]


@pytest.mark.parametrize(
    ("inputs", "wanted", "kept"), [(12, 60, 60), (21_168, 60, 49), (60_000, 60, 32), (60_000, 8, 8)]
)
def test_fewer_large_inputs_are_kept(inputs, wanted, kept):
    data = dataset(torch.randn(64, inputs), torch.arange(64) % 3, 0)
    strategy = trained(STIL, stream(data), plain_model(inputs), kept_samples=wanted)
    assert len(strategy.method._parts.find(detector.SimilarTasks).kept(0)) == kept
