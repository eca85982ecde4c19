"""Streams, evaluation and plugins as Avalanche users bring them."""

import pytest
import torch
from avalanche.benchmarks import benchmark_with_validation_stream, nc_benchmark
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import IncrementalClassifier, MTSimpleMLP, as_multitask
from avalanche.training.plugins import EarlyStoppingPlugin, EvaluationPlugin, EWCPlugin, ReplayPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_ext import GPM, ONE, OSN, STIL, WSN, OSNPlus, STILPlus
from avalanche_ext.errors import InputError, NoRoomWarning
from tests.helpers import (
    ALL,
    EXACT,
    Headed,
    accuracy,
    blob_stream,
    blobs,
    build,
    data_of,
    dataset,
    same_predictions,
    small_model,
    split_benchmark,
    stream,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")


def evaluator():
    return EvaluationPlugin(accuracy_metrics(epoch=True, stream=True))


@pytest.mark.parametrize("from_zero", [False, True])
@pytest.mark.parametrize("kind", ALL)
def test_classic_benchmarks_with_avalanches_default_evaluator(kind, from_zero):
    benchmark = split_benchmark(class_ids_from_zero_in_each_exp=from_zero)
    model = MTSimpleMLP(12, 48)
    strategy = kind(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), train_mb_size=16, train_epochs=4)
    assert isinstance(strategy, SupervisedTemplate)
    strategy.train(benchmark.train_stream)
    results = strategy.eval(benchmark.test_stream)
    assert min(value for key, value in results.items() if key.startswith("Top1_Acc_Exp/eval")) > 0.9


@pytest.mark.parametrize("kind", ALL)
def test_evaluating_never_changes_training(kind):
    experiences = blob_stream((5, 0, 2))
    quiet, watched = (
        trained(kind, experiences),
        build(kind, eval_every=2, peval_mode="iteration", evaluator=evaluator()),
    )
    for experience in experiences:
        keys = list(watched.model.state_dict())
        watched.eval(experiences[::-1])
        assert list(watched.model.state_dict()) == keys
        torch.rand(3)
        watched.train(experience, eval_streams=[experiences])
    assert same_predictions(quiet, watched, (5, 0, 2))


@pytest.mark.parametrize("kind", ALL)
def test_eval_agrees_with_predict_also_in_mixed_batches(kind):
    experiences = stream(dataset(*blobs(1, classes=2), 0), dataset(*blobs(2, classes=5), 4))
    seen = []

    class Record(SupervisedPlugin):
        def after_eval_forward(self, strategy, **kwargs):
            seen.append((strategy.mb_x, strategy.mb_task_id, strategy.mb_output))

    strategy = trained(kind, experiences, plugins=[Record()])
    both = experiences[0].dataset.concat(experiences[1].dataset).subset(torch.randperm(128).tolist())
    strategy.eval(experiences + stream(both))
    assert any(len(labels.unique()) == 2 for _, labels, _ in seen)
    for x, labels, logits in seen:
        for task in labels.unique().tolist():
            expected = strategy.predict(x[labels == task], task)
            assert torch.equal(logits[labels == task, : expected.shape[1]], expected)
            assert (logits[labels == task, expected.shape[1] :] == -1000).all()


@pytest.mark.parametrize("kind", ALL)
def test_tasks_that_arrive_together_are_all_learnt(kind):
    parts = blob_stream((2, 9))
    strategy = trained(kind, stream(parts[0].dataset.concat(parts[1].dataset)), train_epochs=6, evaluator=evaluator())
    assert min(accuracy(strategy, parts[0], 2), accuracy(strategy, parts[1], 9)) > 0.9


def test_labels_are_found_in_the_samples_of_a_dataset_without_attributes():
    data = [AvalancheDataset([TensorDataset(*blobs(label), torch.full((64,), label))]) for label in (3, 8)]
    strategy = trained(WSN, stream(*data), train_epochs=6)
    assert accuracy(strategy, stream(data[0])[0], 3) > 0.9


def test_a_test_class_that_training_lacked_counts_as_wrong():
    strategy = trained(STILPlus, stream(dataset(*blobs(0, classes=2), 0)), evaluator=evaluator())
    x, y = blobs(0, classes=2)
    assert strategy.eval(stream(dataset(x, y + 5, 0)))["Top1_Acc_Stream/eval_phase/train_stream"] == 0


@pytest.mark.parametrize("kind", EXACT)
def test_a_returning_task_improves_and_changes_no_other(kind):
    experiences = blob_stream((0, 1), classes=6, noise=1.0)
    strategy, x = trained(kind, experiences, train_epochs=1), torch.randn(9, 12)
    before, other = accuracy(strategy, experiences[0], 0), strategy.predict(x, 1)
    strategy.train_epochs = 10
    strategy.train(experiences[0])
    assert accuracy(strategy, experiences[0], 0) > before + 0.1
    assert torch.equal(strategy.predict(x, 1), other)


@pytest.mark.parametrize("kind", [*EXACT, OSN, ONE])
def test_without_the_router_a_stream_without_labels_is_refused_with_the_fix(kind):
    first, second, _ = split_benchmark(task_labels=False).train_stream
    strategy = trained(kind, [first], infer_task=False)
    with pytest.raises(InputError, match="return_task_id=True.*allow_revisit"):
        strategy.train(second)
    assert same_predictions(strategy, trained(kind, [first]), [0])
    assert trained(kind, [first, second], allow_revisit=True).finished_tasks() == [0]


@pytest.mark.parametrize("head", ["plain", "growing", "multi"])
@pytest.mark.parametrize("kind", [STIL, GPM])
def test_projection_works_without_labels(kind, head):
    body = nn.Sequential(nn.Linear(60, 80), nn.BatchNorm1d(80), nn.ReLU())
    last = nn.Linear(80, 3) if head == "plain" else IncrementalClassifier(80)
    experiences = stream(*(dataset(*blobs(seed, 15, (60,))) for seed in range(3)))
    model = Headed(body, 80) if head == "multi" else nn.Sequential(body, last)
    strategy = trained(kind, experiences[:1], model, energy=1.0, train_epochs=30, infer_task=False)
    x, _ = data_of(experiences[0])
    before = strategy.predict(x, 0)
    strategy.train(experiences[1:])
    torch.testing.assert_close(strategy.predict(x, 0), before, atol=1e-3, rtol=0)
    assert min(accuracy(strategy, experience, 0) for experience in experiences) > 0.9


@pytest.mark.parametrize("kind", ALL)
def test_avalanches_early_stopping_ends_on_its_best_weights(kind):
    data = TensorDataset(*blobs(0, 240, classes=4, noise=2.0))
    benchmark = benchmark_with_validation_stream(nc_benchmark(data, data, 2, True, seed=0), 0.3, shuffle=True, seed=0)
    stopping = EarlyStoppingPlugin(3, "valid_stream")
    exact = {"task_bytes": 10**6} if kind in (STILPlus, OSNPlus) else {}
    model = Headed(nn.Sequential(nn.Linear(12, 32), nn.ReLU()), 32)  # Batch norm would be measured again at the end.
    strategy = build(kind, model, plugins=[stopping], eval_every=1, train_epochs=60, evaluator=evaluator(), **exact)
    for task, (train, valid) in enumerate(zip(benchmark.train_stream, benchmark.valid_stream, strict=True)):
        strategy.train(train, eval_streams=[valid])
        assert 0 < strategy.clock.train_exp_epochs < 60
        assert accuracy(strategy, valid, task) == pytest.approx(stopping.best_val, abs=0.03)


def test_a_stop_in_the_last_epoch_does_not_skip_the_next_task():
    class Stop(SupervisedPlugin):
        def after_training_epoch(self, strategy, **kwargs):
            strategy.stop_training()

    strategy = build(WSN, plugins=[Stop()], train_epochs=1)
    strategy.train(blob_stream())
    assert strategy.clock.train_iterations == 12


@pytest.mark.parametrize("kind", ALL)
def test_replay_and_penalty_plugins_run_beside_the_method(kind):
    benchmark = split_benchmark()
    strategy = trained(kind, benchmark.train_stream, plugins=[ReplayPlugin(30), EWCPlugin(0.01)], train_epochs=5)
    assert min(accuracy(strategy, e, task) for task, e in enumerate(benchmark.test_stream)) > 0.9


def test_parameters_left_out_of_the_optimizer_stay_out():
    model = small_model()
    before = model.body[0].weight.detach().clone()
    strategy = trained(STILPlus, blob_stream(), model, optimizer=lambda p: torch.optim.AdamW(list(p)[1:], 0.01))
    assert torch.equal(model.body[0].weight, before)
    assert "frozen" in strategy.summary().splitlines()[1]


def test_models_from_as_multitask_and_models_that_need_a_tensor_of_labels():
    class Conditioned(Headed):
        def forward(self, x, task_labels):
            return self.classifier(self.body(x + task_labels[:, None]), task_labels)

    experiences = stream(dataset(*blobs(0, classes=2), 0), dataset(*blobs(1, classes=4), 1))
    wrapped = as_multitask(nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 2)), "2")
    for model in (wrapped, Conditioned(nn.Linear(12, 24), 24)):
        strategy = trained(STILPlus, experiences, model, train_epochs=6)
        assert strategy.predict(torch.randn(1, 12), 0).shape == (1, 2)
        assert accuracy(strategy, experiences[1], 1) > 0.9


@pytest.mark.parametrize(
    ("kind", "options", "fix"), [(GPM, {"energy": 1.0}, "energy"), (WSN, {"density": 1.0}, "density")]
)
def test_a_full_layer_is_named_with_the_fix(kind, options, fix):
    with pytest.warns(NoRoomWarning, match=f"body.0.weight.*{fix}"):
        strategy = trained(kind, blob_stream((0, 1)), **options)
    assert strategy.fullness()["body.0.weight"] == 1
    assert strategy.summary().splitlines()[1].endswith("100%")


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize(("bias", "classes", "reports"), [(-100.0, 3, 1), (0.0, 3, 0), (-100.0, 1, 0)])
def test_a_network_that_died_is_reported_unless_there_was_nothing_to_tell_apart(kind, bias, classes, reports, recwarn):
    torch.manual_seed(0)
    model = small_model()
    nn.init.constant_(model.body[4].bias, bias)
    trained(kind, blob_stream([7], classes=classes), model)
    assert sum("Task 7 ended with the same output" in str(warning.message) for warning in recwarn) == reports


def test_predicting_an_unlearnt_task_names_the_finished_ones():
    with pytest.raises(InputError, match=r"Task 1 has not been learnt.*\[4\]"):
        trained(ONE, blob_stream([4])).predict(torch.randn(1, 12), 1)


@pytest.mark.parametrize("kind", ALL)
def test_predict_has_no_side_effects(kind):
    strategy, x = trained(kind, blob_stream()), torch.randn(4, 12)
    before, random_state = {k: v.clone() for k, v in strategy.model.state_dict().items()}, torch.get_rng_state()
    assert not strategy.predict(x, 0).requires_grad
    torch.testing.assert_close(strategy.model.state_dict(), before, atol=0, rtol=0)
    assert all(module.training for module in strategy.model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
