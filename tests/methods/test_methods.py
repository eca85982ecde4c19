"""What each method's own parts do."""

import pytest
import torch
from avalanche.core import SupervisedPlugin
from torch import nn

from avalanche_ext import GPM, ONE, OSN, STIL, WSN, OSNPlus, STILPlus
from avalanche_ext.errors import InputError
from avalanche_ext.methods.plus import rounded_changes
from avalanche_ext.methods.stil.bases import Bases
from avalanche_ext.parts import FlatMinima, Part
from avalanche_ext.store import cache
from avalanche_ext.streams import permuted_digits
from tests.helpers import (
    RELATED,
    Headed,
    accuracy,
    blob_stream,
    build,
    data_of,
    dataset,
    families,
    part_of,
    same_predictions,
    store_of,
    stream,
    trained,
    wide_model,
)
from tests.helpers.architectures import OPTIMIZERS

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "rmsprop"])
@pytest.mark.parametrize(("kind", "options"), [(STIL, {"top_k": 0}), (GPM, {})])
def test_a_task_moves_weights_only_outside_the_bases(kind, options, optimizer):
    first, second = blob_stream((0, 1))
    strategy = trained(kind, [first], optimizer=OPTIMIZERS[optimizer], energy=0.8, **options)
    bases = part_of(strategy, Bases).state["bases"]
    basis, before = bases["body.0.weight"][0][0], strategy.model.body[0].weight.detach().clone()
    strategy.train(second)
    step = strategy.model.body[0].weight - before
    assert step.norm() > 0.05
    assert (step @ basis).norm() < 1e-5
    assert (bases["body.0.weight"][1][0].T @ basis).norm() < 1e-5


def test_the_detector_finds_the_tasks_of_a_family():
    strategy = trained(STIL, families(1, 2, 1, 2, 1)[:-1])
    found = [strategy.similar_tasks(task)["body.0"] for task in range(5)]
    assert found == [[], [], [0], [1], [0, 2]]
    assert list(strategy.similar_tasks(4)) == ["body.0", "body.4"]


def test_task_wise_similarity_is_one_decision_and_the_printed_rule_runs():
    experiences = families(1, 2, 1)[:-1]
    assert trained(STIL, experiences, layer_wise=False).similar_tasks(2) == {"body.0": [0], "body.4": [0]}
    # At the first layer both models see the same input, so "dis < dis'" cannot hold.
    assert trained(STIL, experiences, similarity_rule="printed").similar_tasks(2)["body.0"] == []


def test_without_own_parts_the_similarity_loss_moves_weights_only_if_the_bases_are_open():
    def run(**options):
        losses = []

        class Record(SupervisedPlugin):
            def after_backward(self, strategy, **kwargs):
                losses.append(strategy.loss.item())

        return trained(STIL, families(2, 1, 1)[:-1], plugins=[Record()], top_k=0, **options), losses[-1]

    (with_loss, high), (without, low) = run(), run(similarity_loss=0)
    assert high > low + 0.05
    assert same_predictions(with_loss, without, [2])
    assert not same_predictions(run(open_similar=True)[0], run(open_similar=True, similarity_loss=0)[0], [2])


def test_a_head_starts_from_the_similar_task():
    first, second, test = families(1, 1)
    scores = []
    for transfer in (True, False):
        strategy = trained(STIL, [first], transfer_head=transfer)
        strategy.train_epochs = 0
        strategy.train(second)
        scores.append(accuracy(strategy, test, 1))
    assert scores[0] > 0.95 > scores[1] + 0.2


def test_early_stopping_on_held_out_loss():
    noise = stream(dataset(torch.randn(200, 12), torch.randint(3, (200,)), 0))
    strategy = trained(STIL, noise, patience=2, train_epochs=50)
    assert 3 <= strategy.clock.train_exp_epochs < 25
    assert strategy.clock.train_iterations == 12 * strategy.clock.train_exp_epochs  # 180 samples


def test_sharpness_step_by_hand():
    """One weight, L = w²·x² with x = 1, from w = 2: the ascent reaches 2.5, where the gradient is 5."""

    class Penalty(SupervisedPlugin):
        def before_backward(self, strategy, **kwargs):
            strategy.loss += 3 * strategy.model.weight.sum()

    for plugins, gradient in (([], 5), ([Penalty()], 8)):
        model = nn.Linear(1, 1, bias=False)
        nn.init.constant_(model.weight, 2)
        data = stream(dataset(torch.ones(2, 1), torch.zeros(2, 1), 0, targets=False))
        options = {"criterion": nn.MSELoss(), "train_epochs": 1, "plugins": plugins}
        options["extra_parts"] = [FlatMinima(rho=0.5, mixup_weight=0)]
        trained(ONE, data, model, optimizer=lambda p: torch.optim.SGD(p, 0.1), **options)
        assert model.weight.item() == pytest.approx(2 - 0.1 * gradient)


@pytest.mark.parametrize("options", [{}, {"rho": 0}, {"mixup_weight": 0}])
def test_running_statistics_see_each_batch_once(options):
    assert trained(OSN, blob_stream([0, 1]), **options).model.body[1].num_batches_tracked == 24


@pytest.mark.parametrize(("kind", "is_plain"), [(OSN, True), (OSNPlus, False)])
def test_osn_trains_its_first_task_without_eq_8_and_9(kind, is_plain):
    default, plain = (trained(kind, blob_stream([0]), **options) for options in ({}, {"rho": 0, "mixup_weight": 0}))
    assert same_predictions(default, plain, [0]) == is_plain


def test_mixed_samples_in_the_same_pass_train_as_in_a_pass_of_their_own():
    def logits(with_statistics):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 3))
        if with_statistics:
            model.register_buffer("unused", torch.zeros(1))
        strategy = trained(OSN, blob_stream([0, 1]), model, optimizer=OPTIMIZERS["sgd"], mixup_weight=1)
        return strategy.predict(torch.ones(1, 12), 1)

    torch.testing.assert_close(logits(False), logits(True))


def test_osn_without_its_parts_is_wsn_and_each_part_matters():
    experiences, off = blob_stream(), {"shared_fraction": 0, "rho": 0, "mixup_weight": 0}
    wsn = trained(WSN, experiences)
    assert same_predictions(trained(OSN, experiences, **off), wsn, range(3))
    for part, value in {"shared_fraction": 1, "rho": 0.05, "mixup_weight": 0.1}.items():
        assert not same_predictions(trained(OSN, experiences, **{**off, part: value}), wsn, [2])


def test_osns_null_space_reduces_drift():
    first, second = blob_stream((0, 1), noise=0.1)
    x, drifts = data_of(first)[0], []
    for energy in (0.99, None):
        strategy = trained(OSN, [first], density=1.0, shared_fraction=1.0, energy=energy, kept_directions=0)
        before = strategy.predict(x, 0)
        strategy.train(second)
        drifts.append((strategy.predict(x, 0) - before).abs().mean())
    assert 0 < drifts[0] < drifts[1] / 4


def test_a_step_of_the_scores_redraws_little_of_a_wide_layers_mask():
    masks = []

    class Record(SupervisedPlugin):
        def after_training_epoch(self, strategy, **kwargs):
            masks.append(strategy.model.body[0].weight != 0)

    tasks = blob_stream((0, 1), shape=(2000,), samples=128)  # The scores step once in an epoch.
    trained(WSN, tasks, Headed(nn.Sequential(nn.Linear(2000, 24), nn.ReLU()), 24), plugins=[Record()])
    assert len(masks) == 6
    assert 0 < max(float((a != b).float().mean()) for a, b in zip(masks, masks[1:], strict=False)) < 0.06


def test_energy_rises_with_each_task():
    fixed, rising = (trained(GPM, blob_stream(), energy=0.5, energy_step=step) for step in (0, 0.25))
    assert fixed.fullness()["body.0.weight"] < 0.6
    assert rising.fullness()["body.0.weight"] == 1


def test_masks_have_their_density_and_cap_counts_them():
    strategy = trained(WSN, blob_stream((0, 1)), density=0.25)
    masks = [
        [strategy.export(task).get_submodule("model.body").state_dict()[name] != 0 for task in (0, 1)]
        for name in ("0.weight", "4.weight")
    ]
    assert {float(mask.float().mean()) for layer in masks for mask in layer} == {0.25}
    used = sum(int((a | b).sum()) for a, b in masks) / sum(a.numel() for a, _ in masks)
    assert used + 1 / 32 < strategy.capacity() < used + 2.5 / 32


@pytest.mark.parametrize("shared_fraction", [0, 0.25, 1])
def test_cap_counts_shared_weights_as_free(shared_fraction):
    """With every weight shared, OSN's Table 3 gives the masks' share alone."""
    only_frozen = trained(WSN, blob_stream((0,)), density=1.0)
    strategy = trained(OSN, blob_stream((0,)), density=1.0, shared_fraction=shared_fraction)
    assert strategy.capacity() == pytest.approx(only_frozen.capacity() - shared_fraction, abs=1e-3)


def test_one_starts_every_task_from_the_initial_weights_unless_warm():
    first, second = blob_stream((0, 1))
    for warm in (False, True):
        strategy = build(ONE, warm_start=warm)
        initial = strategy.model.body[0].weight.detach().clone()
        strategy.train(first)
        learnt = strategy.model.body[0].weight.detach().clone()
        strategy.train_epochs = 0
        strategy.train(second)
        assert torch.equal(strategy.model.body[0].weight, learnt if warm else initial)


HARD = {"shape": (100,), "classes": 6, "noise": 2.5}


@pytest.mark.parametrize("kind", [STILPlus, OSNPlus])
def test_a_task_starts_from_its_own_family_and_a_stranger_starts_afresh(kind):
    parents = []

    class Record(Part):
        def begin(self, task):
            parents.append(task.parent("body.0.weight"))

    trained(kind, families(1, 2, 1, 2, samples=300, **HARD)[:-1], wide_model(), extra_parts=[Record()], train_epochs=6)
    assert parents[2:] == [0, 1]
    parents.clear()
    digits = Headed(nn.Sequential(nn.Flatten(), nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU()), 100)
    strategy = trained(kind, permuted_digits(3).train_stream, digits, extra_parts=[Record()], train_mb_size=64)
    assert strategy.finished_tasks() == [0, 1, 2]
    assert parents == [None] * 3


@pytest.mark.parametrize("budget", [1000, 1600])
@pytest.mark.parametrize("kind", [STILPlus, OSNPlus])
def test_no_task_adds_more_than_its_bytes(kind, budget):
    strategy, sizes = build(kind, wide_model(), task_bytes=budget), [0]
    for experience in families(1, 2, 1, 1, **HARD)[:-1]:
        strategy.train(experience)
        sizes.append(strategy.inference_bytes())
        assert 0.6 * budget < sizes[-1] - sizes[-2] <= budget


def test_a_change_that_outgrows_a_tight_budget_is_trimmed_and_not_lost(monkeypatch):
    monkeypatch.setattr(rounded_changes, "HEADROOM", 1.15)
    model = nn.Sequential(nn.Linear(200, 100, bias=False), nn.ReLU(), nn.Linear(100, 3))
    strategy = trained(STILPlus, blob_stream([0], shape=(200,)), model, task_bytes=1200, pretrained=False)
    assert 0.8 * 1200 < strategy.inference_bytes() <= 1200


class WithTable(nn.Linear):
    def __init__(self, changes):
        super().__init__(200, 100, bias=False)
        self.changes = changes
        self.register_buffer("table", torch.randn(1000))

    def forward(self, x):
        if self.changes and self.training:
            self.table.add_(x.mean())
        return super().forward(x)


@pytest.mark.parametrize(("changes", "budget"), [(False, 2000), (True, 6000)])
def test_a_buffer_takes_from_the_budget_only_if_it_changes(changes, budget):
    model, sizes = nn.Sequential(WithTable(changes), nn.ReLU(), nn.Linear(100, 3)), []
    strategy = build(STILPlus, model, task_bytes=budget, pretrained=False)
    for experience in blob_stream([0, 1], shape=(200,)):
        strategy.train(experience)
        sizes.append(strategy.inference_bytes())
    assert budget - 600 < sizes[1] - sizes[0] <= budget


def test_a_changing_buffer_that_outgrows_the_budget_is_refused_at_the_first_step():
    strategy = build(STILPlus, nn.Sequential(WithTable(True), nn.ReLU(), nn.Linear(100, 3)), task_bytes=2000)
    with pytest.raises(InputError, match="task_bytes=2000 is too few"):
        strategy.train(blob_stream([0], shape=(200,))[0])
    assert strategy.clock.train_iterations == 0


def test_an_impossible_budget_is_refused_before_training_with_the_least_one():
    strategy = build(STILPlus, task_bytes=100)
    with pytest.raises(InputError, match=r"task_bytes=100 is too few.*at least \d+"):
        strategy.train(blob_stream()[0])
    assert strategy.clock.train_iterations == 0


@pytest.mark.parametrize("kind", [STILPlus, OSNPlus, WSN])
def test_the_cache_is_bounded_and_changes_no_logit(kind, monkeypatch):
    monkeypatch.setattr(cache, "MIN_BYTES", 0)
    strategy, x, logits = build(kind, train_epochs=1), torch.randn(5, 12), []
    for task, experience in enumerate(families(*[1] * 12, samples=48)[:-1]):
        strategy.train(experience)
        logits.append(strategy.predict(x, task))
        assert len(strategy.optimizer.param_groups[0]["params"]) == 8
    assert all(torch.equal(strategy.predict(x, task), logits[task]) for task in reversed(range(12)))
    assert store_of(strategy).cache.nbytes <= 3 * sum(value.nbytes for value in store_of(strategy).values(0).values())


@pytest.mark.parametrize(
    ("kind", "argument"),
    [
        (STIL, {"energy": 97}),
        (STIL, {"similarity_rule": "x"}),
        (STIL, {"patience": 0}),
        (OSN, {"density": 50}),
        (OSN, {"rho": -1}),
        (OSNPlus, {"task_bytes": 0}),
        (STILPlus, {"backward_transfer": "False"}),
        (STIL, {"similarity_threshold": float("nan")}),
        (GPM, {"basis_samples": 0.5}),
        (ONE, {"train_epochs": 0}),
    ],
)
def test_bad_arguments_are_named(kind, argument):
    with pytest.raises(InputError, match=f"{next(iter(argument))} must be"):
        build(kind, **argument)


@pytest.mark.parametrize("kind", [STILPlus, OSNPlus])
def test_without_forward_transfer_a_task_owes_nothing_to_earlier_ones(kind):
    def last_task(first_family, transfer):
        _, second, _ = families(1, 1, **RELATED)
        first = families(first_family, 1, **RELATED)[0]
        return trained(kind, [first, second], wide_model(), forward_transfer=transfer, task_bytes=10**5)

    assert same_predictions(last_task(1, False), last_task(2, False), [1], (100,))
    assert not same_predictions(last_task(1, True), last_task(2, True), [1], (100,))
