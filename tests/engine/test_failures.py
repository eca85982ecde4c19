"""No error is swallowed, whatever is saved can be loaded, and a wrong guess about the data does no harm."""

import warnings

import pytest
import torch
from avalanche.models import IncrementalClassifier
from torch import nn

from avalanche_ext import ONE, OSN, STIL, WSN, STILPlus, load
from avalanche_ext.errors import InputError, StateFileError, UnsafeModelError
from avalanche_ext.store import file as storage
from tests.helpers import blob_stream, blobs, build, dataset, same_predictions, store_of, stream, trained

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")


class Hungry(nn.Identity):
    """Runs out of memory at one call. All copies of the model count together."""

    calls_left = None

    def forward(self, x):
        if Hungry.calls_left is not None:
            Hungry.calls_left -= 1
            if Hungry.calls_left == 0:
                raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return x


def mlp(middle=nn.Identity, classes=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 16), middle(), nn.ReLU(), nn.Linear(16, classes))


@pytest.mark.parametrize("kind", [STIL, OSN, STILPlus])
def test_running_out_of_memory_at_any_call_is_raised_and_a_retry_gives_the_same_tasks(kind, monkeypatch):
    first, second = blob_stream((0, 1), samples=16)
    reference, kept = trained(kind, [first, second], mlp(Hungry), train_epochs=1), []
    for call in range(1, 100):
        strategy = trained(kind, [first], mlp(Hungry), train_epochs=1)
        monkeypatch.setattr(Hungry, "calls_left", call)
        try:
            strategy.train(second)
        except RuntimeError as error:
            assert "allocate memory" in str(error)
        else:
            break
        kept.append(1 in strategy.finished_tasks())
        if not kept[-1]:
            strategy.train(second)
        assert same_predictions(strategy, reference, (0, 1))
    assert Hungry.calls_left == 1  # It ended only once the failure lay past the last call.
    assert not kept[0] and kept[-3:] == [True] * 3  # A failure in the last checks does not cost the trained task.


def test_running_out_of_memory_while_loading_does_not_blame_the_file(tmp_path, monkeypatch):
    trained(ONE, blob_stream([0]), mlp(Hungry)).save(tmp_path / "state")
    monkeypatch.setattr(Hungry, "calls_left", 1)
    with pytest.raises(RuntimeError, match="allocate memory"):
        load(tmp_path / "state", mlp(Hungry))


class Noisy(nn.Identity):
    def forward(self, x):
        return x + 0.01 * torch.randn_like(x)


def test_a_self_check_that_cannot_run_says_so_once():
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        trained(ONE, blob_stream(), mlp(Noisy))
    assert [str(each.message) for each in said if "unnoticed" in str(each.message)] == [
        "A later change of task 0 would go unnoticed, because it gives other logits each time, also in evaluation mode."
    ]


@pytest.mark.parametrize("forgotten", [0, 1])
def test_a_growing_head_loads_and_trains_on_after_its_widest_task_is_forgotten(forgotten, tmp_path):
    def model():
        return nn.Sequential(*mlp()[:-1], IncrementalClassifier(16))

    tasks = stream(*(dataset(*blobs(task, first_class=900 * (task == forgotten)), task) for task in range(3)))
    strategy, loaded = trained(STILPlus, tasks[:2], model()), build(STILPlus, model())
    strategy.forget(forgotten)
    strategy.save(tmp_path / "state")
    loaded.load(tmp_path / "state")
    for each in (strategy, loaded):
        each.train(tasks[2])
    assert same_predictions(strategy, loaded, (1 - forgotten, 2))


@pytest.mark.parametrize("kind", [ONE, STIL, WSN, STILPlus])
def test_a_file_opens_with_the_head_as_it_first_was_and_as_it_last_was(kind, tmp_path):
    strategy, x = trained(kind, blob_stream([0]), mlp()), torch.randn(4, 12)
    strategy.model[-1] = nn.Linear(16, 5)
    strategy.train(wider := blob_stream([1], classes=5))
    strategy.save(tmp_path / "state")
    for classes in (3, 5):
        module = load(tmp_path / "state", mlp(classes=classes))
        assert all(torch.equal(module(x, task), strategy.predict(x, task)) for task in (0, 1))
    with pytest.raises(StateFileError, match="there and"):
        load(tmp_path / "state", mlp(classes=4))
    (narrow := build(kind, mlp(), allow_revisit=True)).load(tmp_path / "state")
    with pytest.raises(UnsafeModelError, match=r"larger 3.weight .* \(5, 16\)"):
        narrow.train(wider)


def test_a_file_that_could_not_be_loaded_is_not_saved_over_a_good_one(tmp_path):
    strategy = trained(ONE, blob_stream([0]), mlp())
    strategy.save(path := tmp_path / "state")
    strategy.model[-1] = nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 3))
    with pytest.warns(UserWarning, match="no longer has 3.weight"):
        strategy.train(blob_stream([1]))
    with pytest.raises(InputError, match="Nothing was saved"):
        strategy.save(path)
    assert load(path, mlp()).finished_tasks() == [0]


def test_forgetting_in_a_file_for_inference_erases_the_weights_that_only_that_task_used(tmp_path):
    trained(WSN, blob_stream((0, 1)), mlp(), density=0.3, score_lr=0.1).save(tmp_path / "state", inference_only=True)
    (strategy := build(WSN, mlp())).load(tmp_path / "state")
    masks = [store_of(strategy).masks.of(task, "0.weight") for task in (0, 1)]
    strategy.forget(0)
    only_first = store_of(strategy).shared["0.weight"][masks[0] & ~masks[1]]
    assert len(only_first) > 5 and not only_first.any()


@pytest.mark.parametrize(
    "edit",
    [
        lambda tree: tree["router"]["features"].update(size=10**10),
        lambda tree: tree["router"]["columns"][0].update(outputs=10**10),
        lambda tree: tree["tasks"][0]["inputs"]["tensor"].__setitem__(0, [10**10, 12]),
    ],
)
def test_nothing_is_allocated_for_a_size_that_a_file_only_declares(edit, tmp_path):
    strategy, x = trained(ONE, blob_stream([0]), mlp(), infer_task=True, router_size=16), torch.randn(3, 12)
    strategy.save(path := tmp_path / "state")
    _, tree = storage.load_tree(path, torch.device("cpu"))
    edit(tree["finished"])
    storage.write_encoded(storage.encoded(tree), path)
    try:
        assert torch.equal(load(path, mlp())(x), strategy.predict(x))
    except StateFileError as error:
        assert "declares other sizes" in str(error)


@pytest.mark.parametrize(("frozen", "expected"), [(True, "random"), (False, "pretrained")])
def test_a_structured_table_counts_as_pretrained_only_if_it_is_trained(frozen, expected):
    table = nn.EmbeddingBag.from_pretrained(torch.outer(torch.linspace(0, 3, 30), torch.arange(16.0)).cos(), frozen)
    model = nn.Sequential(table, nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3))
    table.weight.data += torch.linspace(-1, 1, 16)
    assert f"taken as {expected}" in trained(WSN, blob_stream([0], shape="tokens"), model).summary()


def routed_accuracy(parts, x, y):
    tasks = stream(*(dataset(*part, 0) for part in parts))
    model = nn.Sequential(nn.Linear(x.shape[1], 24), nn.LayerNorm(24), nn.ReLU(), nn.Linear(24, 12))
    strategy = trained(STILPlus, tasks, model, infer_task=True, router_size=600, train_epochs=6)
    return float((strategy.predict(x).argmax(1) == y).float().mean())


@pytest.mark.parametrize("value", [1e6, 1e15])
def test_one_outlier_does_not_spoil_the_router(value):
    parts = [blobs(task, 150, first_class=3 * task) for task in range(3)]
    x, y = (torch.cat(column) for column in zip(*parts, strict=True))
    parts[0][0][7, 0] = value
    assert routed_accuracy(parts, x, y) > 0.95


def test_classes_of_two_samples_beside_large_ones_are_found_at_least_as_well_as_by_their_means():
    many, (x, y) = blobs(0, 600, (24,), 6, noise=1), blobs(1, 400, (24,), 4, first_class=6, noise=1)
    all_x, all_y = torch.cat([many[0], x[:8]]), torch.cat([many[1], y[:8]])
    means = torch.stack([all_x[all_y == label].mean(0) for label in range(10)])
    by_means = float((torch.cdist(x[8:], means).argmin(1) == y[8:]).float().mean())
    assert routed_accuracy([many, (x[:8], y[:8])], x[8:], y[8:]) > by_means > 0.7
