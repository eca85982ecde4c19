"""`evaluate`, and the validation set of `learn` and `learning`."""

import math

import pytest
import torch
import torch.nn.functional as F
from avalanche.core import SupervisedPlugin
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_ext import GPM, ONE, WSN, STILPlus
from avalanche_ext.errors import DivergedError, InputError
from tests.helpers import ALL, blob_stream, blobs, build, small_model, trained
from tests.hosts.test_protect import gpt2

WORDS = ["pear", "apple", "fig"]
X, Y = blobs(0, 100, noise=2.5)


def worded(x=X, y=Y, words=WORDS):
    return [(row, words[at]) for row, at in zip(x, y, strict=True)]


def by_hand(logits, y):
    scores = {"accuracy": (logits.argmax(1) == y).float().mean(), "loss": F.cross_entropy(logits, y)}
    return pytest.approx({key: float(value) for key, value in scores.items()}, abs=1e-5)


def plain(kind=ONE, **options):
    torch.manual_seed(0)
    return build(kind, small_model(heads=False), **options)


@pytest.mark.parametrize("kind", ALL)
def test_every_strategy_scores_a_task_by_its_labels(kind):
    strategy, columns = plain(kind, train_epochs=1), torch.tensor([2, 0, 1])[Y]
    strategy.learn(worded(), "fruit")
    assert strategy.evaluate(worded()) == by_hand(strategy.predict(X), columns)
    strategy.learn(TensorDataset(*blobs(1, first_class=7)), "other")
    assert strategy.evaluate(worded(), "fruit") == by_hand(strategy.predict(X, "fruit"), columns)
    assert strategy.evaluate(TensorDataset(X, Y + 7), "other") == by_hand(strategy.predict(X, "other"), Y)
    with pytest.raises(InputError, match="Give the task"):
        strategy.evaluate(worded())
    with pytest.raises(InputError, match="give the task"):
        strategy.predict(X)


def test_a_task_of_a_stream_and_an_experience_s_dataset():
    experiences = blob_stream(noise=2.5)
    strategy, (x, y) = trained(GPM, experiences), blobs(101, noise=2.5)
    assert strategy.evaluate(experiences[1].dataset, 1) == by_hand(strategy.predict(x, 1), y)


def test_the_router_finds_the_task():
    strategy, other = plain(STILPlus, infer_task=True, router_size=50), blobs(1)
    strategy.learn(worded())
    strategy.learn(worded(*other, "abc"))
    both = worded() + worded(*other, "abc")
    columns = torch.tensor([strategy.classes().index(label) for _, label in both])
    assert strategy.evaluate(both) == by_hand(strategy.predict(torch.cat([X, other[0]])), columns)


def test_before_any_task_and_inside_an_own_loop_it_scores_the_model_as_it_is():
    strategy = plain()
    scores = strategy.evaluate(TensorDataset(X, Y))
    assert strategy.model.training
    assert scores == by_hand(strategy.model.eval()(X), Y)
    with strategy.learning(worded(), validation=worded()[:2]) as (numbered, validation):
        assert [label for _, label in validation] == [label for _, label in numbered][:2] == [2, 0]
        nn.init.zeros_(strategy.model[-1].weight), nn.init.zeros_(strategy.model[-1].bias)
        assert strategy.evaluate(worded())["loss"] == pytest.approx(math.log(3))
        nn.init.normal_(strategy.model[-1].weight)


def test_a_label_that_the_task_lacks_counts_as_wrong():
    strategy = plain()
    strategy.learn(worded())
    whole = strategy.evaluate(worded())
    with pytest.warns(UserWarning, match="'plum'.*count as wrong"):
        assert strategy.evaluate(worded() + worded(words=["plum"] * 3)) == whole | {"accuracy": whole["accuracy"] / 2}
    with pytest.warns(UserWarning, match="count as wrong"):
        assert strategy.evaluate(TensorDataset(X, Y))["accuracy"] == 0


@pytest.mark.parametrize(
    "criterion", [nn.CrossEntropyLoss(torch.tensor([1.0, 5, 9])), nn.CrossEntropyLoss(reduction="sum"), F.cross_entropy]
)
def test_the_loss_does_not_depend_on_the_batch_size(criterion):
    strategy, y = plain(criterion=criterion), Y.where(torch.arange(100) > 20, -100)
    strategy.learn(TensorDataset(X, Y))
    expected = F.cross_entropy(strategy.predict(X), y, getattr(criterion, "weight", None))
    for strategy.eval_mb_size in (1, 7, 100):
        assert strategy.evaluate(TensorDataset(X, y))["loss"] == pytest.approx(float(expected), rel=1e-5)


def test_regression_has_no_accuracy():
    strategy = plain(criterion=nn.MSELoss())
    strategy.learn(TensorDataset(X, X[:, :3]))
    expected = pytest.approx(float(F.mse_loss(strategy.predict(X), X[:, :3])))
    assert strategy.evaluate(TensorDataset(X, X[:, :3])) == {"accuracy": None, "loss": expected}


@pytest.mark.parametrize("criterion", [None, nn.CrossEntropyLoss()])
def test_a_language_model_is_scored_per_token(criterion):
    ids = blobs(0, 20, "tokens")[0]
    labels = ids.where(torch.arange(6) <= torch.arange(20)[:, None] // 4, -100)
    strategy = build(ONE, gpt2(), criterion=criterion, eval_mb_size=3)
    scores = strategy.evaluate([{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)])
    counted = labels[:, 1:] >= 0
    assert scores == by_hand(gpt2()(ids).logits[:, :-1][counted], labels[:, 1:][counted])


@pytest.mark.parametrize(
    ("samples", "cause"), [([], "at least one sample"), ([(torch.randn(5), "fig")], "shape"), (list(X), "A sample is")]
)
def test_bad_samples_are_refused(samples, cause):
    strategy = plain()
    strategy.learn(worded())
    with pytest.raises(InputError, match=cause):
        strategy.evaluate(samples)


class Watching(SupervisedPlugin):
    def __init__(self, samples):
        super().__init__()
        self.samples, self.losses = samples, []

    def after_training_epoch(self, strategy, **kwargs):
        self.losses.append(strategy.evaluate(self.samples)["loss"])


@pytest.mark.parametrize("kind", [ONE, GPM, STILPlus, WSN])
def test_learn_stops_early_and_ends_on_the_best_epoch(kind):
    x, y = blobs(0, 300, noise=3)
    held_out = worded(x[60:], y[60:])
    strategy = plain(kind, train_epochs=100, plugins=[watching := Watching(held_out)])
    strategy.learn(worded(x[:60], y[:60]), validation=held_out, patience=5)
    best, final = min(watching.losses), strategy.evaluate(held_out)["loss"]
    assert len(watching.losses) == watching.losses.index(best) + 6 < 100
    # A mask has changed since the best epoch, so such a task ends where it is.
    assert (abs(final - best) < abs(final - watching.losses[-1])) == (kind is not WSN)
    strategy.train_epochs, watching.losses = 7, []
    strategy.learn(worded())
    assert len(watching.losses) == 7


def test_a_method_that_holds_samples_out_takes_the_validation_set_instead():
    class Counting(SupervisedPlugin):
        def before_training_exp(self, strategy, **kwargs):
            sizes.append(len(strategy.adapted_dataset))

    sizes, samples = [], worded(*blobs(0, 600))
    for validation in (None, worded()):
        plain(STILPlus, backward_transfer=True, plugins=[Counting()]).learn(samples, validation=validation)
    assert sizes == [540, 600]


def test_a_validation_set_that_cannot_judge_is_refused():
    strategy = plain()
    with pytest.raises(InputError, match="validation="):
        strategy.learn(worded(), patience=2)
    with pytest.warns(UserWarning, match="leaves them out"), pytest.raises(InputError, match="Label both"):
        strategy.learn(worded(), validation=TensorDataset(X, Y))
    with pytest.raises(InputError, match="validation"):
        strategy.learn(worded(), validation=0.2)
    with pytest.raises(DivergedError, match="validation samples"):
        strategy.learn(worded(), validation=worded(X * torch.nan), patience=2)
    assert not strategy.finished_tasks()
