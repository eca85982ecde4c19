"""Predicting without a task label."""

import hashlib
import pickle

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import IncrementalClassifier
from avalanche.training import Naive, Replay
from avalanche.training.plugins import EvaluationPlugin
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_ext import GPM, ONE, STIL, OSNPlus, STILPlus, load
from avalanche_ext.core import discriminant, features
from avalanche_ext.engine import checks, routing
from avalanche_ext.errors import InputError, StateFileError
from avalanche_ext.evaluation import ContinualMetrics
from avalanche_ext.parts import Part
from avalanche_ext.plugins import STILPlusPlugin
from avalanche_ext.serving import router
from tests.helpers import ALL, Headed, blobs, build, data_of, dataset, small_model, stream, trained

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")
INFER = {"infer_task": True, "router_size": 200}


def split(*groups, label=0, **options):
    """Nine classes, of which each experience has a group. Returns the experiences, and test data of all of them."""
    x, y = blobs(0, 900, classes=9, **options)
    own = [torch.isin(y, torch.tensor(group)) for group in groups]
    train = torch.arange(900) < 600
    tested = torch.stack(own).any(0) & ~train
    return stream(*(dataset(x[rows & train], y[rows & train], label) for rows in own)), x[tested], y[tested]


THIRDS = (0, 4, 8), (1, 2, 3), (5, 6, 7)


def fixed_head():
    torch.manual_seed(0)
    return small_model(heads=False, classes=9)


def growing_head():
    return nn.Sequential(*fixed_head()[:-1], IncrementalClassifier(24))


def right(scores, y):
    return float((scores.argmax(1) == y).float().mean())


@pytest.mark.parametrize("model", [fixed_head, growing_head, small_model])
@pytest.mark.parametrize("kind", ALL)
def test_all_classes_are_told_apart_by_their_own_ids(kind, model, tmp_path):
    tasks, x, y = split(*THIRDS)
    strategy = trained(kind, tasks, model(), **INFER)
    scores = strategy.predict(x)
    assert strategy.finished_tasks() == [0, 1, 2] and right(scores, y) > 0.95
    torch.testing.assert_close(scores.exp().sum(1), torch.ones(len(x)))
    assert right(strategy.task_probabilities(x), torch.tensor([0, 1, 1, 1, 0, 2, 2, 2, 0])[y]) > 0.95
    strategy.save(tmp_path / "state", inference_only=True)
    assert torch.equal(load(tmp_path / "state", model())(x), scores)


@pytest.mark.parametrize("host", [Naive, Replay])
@pytest.mark.parametrize("model", [fixed_head, growing_head])
def test_a_plugin_and_avalanches_metrics_work_on_its_own_class_incremental_benchmark(host, model):
    x, y = blobs(0, 900, classes=9)
    parts = [TensorDataset(x[rows], y[rows]) for rows in (slice(600), slice(600, None))]
    for part in parts:
        part.targets = part.tensors[1]
    benchmark, network, metrics = nc_benchmark(*parts, 3, task_labels=False, seed=1), model(), ContinualMetrics()
    strategy = host(
        model=network,
        optimizer=torch.optim.Adam(network.parameters(), 0.01),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=16,
        eval_mb_size=50,
        eval_every=1,
        plugins=[STILPlusPlugin(**INFER)],
        evaluator=EvaluationPlugin(accuracy_metrics(stream=True), metrics, loggers=[]),
    )
    strategy.eval(benchmark.test_stream)
    for experience in benchmark.train_stream:
        strategy.train(experience)
        results = strategy.eval(benchmark.test_stream)
    assert results["Top1_Acc_Stream/eval_phase/test_stream/Task000"] > 0.95
    assert metrics.result()["accuracy_matrix"][0][1:] == [0, 0]


@pytest.mark.parametrize("label", [0, 7])
def test_a_prediction_reads_neither_the_experience_nor_the_other_rows(label):
    class Record(ContinualMetrics):
        def after_eval_iteration(self, strategy):
            seen.append(strategy.mb_output)

    tasks, x, y = split(*THIRDS, noise=2)
    strategy = trained(STILPlus, tasks, fixed_head(), **INFER, evaluator=EvaluationPlugin(Record(), loggers=[]))
    alone, order, seen = torch.cat([strategy.predict(row[None]) for row in x]), torch.randperm(len(x)), []
    strategy.eval(stream(dataset(x[order], y[order], label)))
    torch.testing.assert_close(torch.cat(seen), alone[order], atol=1e-3, rtol=1e-4)
    assert right(alone, y) < 0.9  # Hard enough that a hint would show.


def test_the_networks_add_to_the_router():
    x = torch.randn(1600, 12, generator=torch.Generator().manual_seed(0))
    y = (x[:, 0] * x[:, 1] > 0).long()
    x[800:] += 4
    tasks = stream(dataset(x[:600], y[:600]), dataset(x[1000:], y[1000:]))
    strategy = trained(ONE, tasks, fixed_head(), infer_task=True, router_size=8, train_epochs=15)
    finished, x, y = strategy.method._finished, x[600:1000], y[600:1000]
    assert right(strategy.predict(x), y) > 0.78 > 0.65 > right(finished.router.by_class(finished.evidence(x)), y)


def test_a_class_may_return_and_a_task_keeps_its_logits():
    tasks, x, y = split((0, 1, 2), (2, 3), (0, 2, 4))
    strategy = trained(OSNPlus, tasks[:1], fixed_head(), **INFER)
    before = strategy.predict(x, 0)
    strategy.train(tasks[1:])
    assert right(strategy.predict(x), y) > 0.95 and torch.equal(strategy.predict(x, 0), before)
    assert strategy.predict(x)[:, 5:].max() == -1000


@pytest.mark.parametrize(
    ("shares", "vote", "run"),
    [
        ([[0.2, 0.1], [0.1, 0.15], [0.1, 0.1], [0.1, 0.05], [0.05, 0.05]], 1, [0, 1, 2]),
        ([[0.45, 0.4], [0.05, 0.04], [0.03, 0.03]], 1, [0, 1]),
        ([[0.03, 0.01], *[[0.01, 0.01]] * 48], 1, [0]),
        ([[0.98, 0.01], [0.005, 0.005]], 1, []),
        ([[0.98, 0.01], [0.005, 0.005]], 10, [0]),
        ([[0.3, 0.3], [0.2, 0.2]], 0, []),
    ],
)
def test_a_network_runs_only_if_its_task_is_likely_and_its_vote_could_matter(shares, vote, run):
    own = {"classes": [0, 1], "weights": torch.zeros(2, 1), "biases": torch.zeros(2), "outputs": 2}
    columns = dict.fromkeys(range(len(shares)), own | {"margin": 1, "trust": 1, "vote": vote})
    ran = []
    router.Router({}, columns).combine(
        torch.tensor([shares]).log(), lambda _, task: ran.append(task) or torch.ones(1, 2)
    )
    assert ran == run


def test_the_router_is_counted_saved_undone_and_forgotten(tmp_path, monkeypatch):
    tasks, x, y = split(*THIRDS)
    strategy, resumed = trained(STILPlus, tasks[:2], fixed_head(), **INFER), build(STILPlus, fixed_head(), **INFER)
    router_bytes = strategy.inference_bytes() - strategy.method._finished.store.nbytes()
    assert 6 * 200 * 4 < router_bytes < 7 * 200 * 4 and strategy.training_bytes() > 2 * 200**2
    strategy.save(tmp_path / "state")
    resumed.load(tmp_path / "state")
    before = strategy.predict(x)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(checks, "warn_if_dead", lambda _: 1 / 0)
        strategy.train(tasks[2])
    assert torch.equal(strategy.predict(x), before)
    for each in (strategy, resumed):
        each.train(tasks[2])
    assert torch.equal(strategy.predict(x), resumed.predict(x))
    assert torch.equal(pickle.loads(pickle.dumps(strategy.method._finished)).predict(x, None), strategy.predict(x))
    strategy.forget(1)
    assert set(strategy.predict(x).argmax(1).tolist()) == {0, 4, 8, 5, 6, 7}
    strategy.train(tasks[1])
    assert strategy.finished_tasks() == [0, 2, 3] and right(strategy.predict(x), y) > 0.95


@pytest.mark.parametrize(
    ("shape", "kind", "body"),
    [
        ((2, 12, 40), "patches", lambda: [nn.Conv2d(2, 4, 3), nn.AdaptiveAvgPool2d(2), nn.Flatten()]),
        ("tokens", "network", lambda: [nn.EmbeddingBag(30, 16)]),
    ],
)
def test_images_and_tokens_are_routed_by_features_of_their_kind(shape, kind, body, tmp_path):
    def model():
        torch.manual_seed(0)
        return Headed(nn.Sequential(*body()), 16)

    tasks, x, y = split(*THIRDS, shape=shape)
    strategy = trained(STILPlus, tasks, model(), **INFER)
    assert strategy.method._finished.router.features["kind"] == kind and right(strategy.predict(x), y) > 0.9
    strategy.save(tmp_path / "state")
    assert torch.equal(load(tmp_path / "state", model())(x), strategy.predict(x))


def test_a_regression_gets_the_likeliest_tasks_output():
    x = torch.randn(200, 12) + 5 * (torch.arange(200) >= 100)[:, None]
    tasks = stream(*(dataset(part, part[:, :1], targets=False) for part in x.split(100)))
    strategy = trained(ONE, tasks, nn.Linear(12, 1), criterion=nn.MSELoss(), **INFER)
    torch.testing.assert_close(strategy.predict(x), strategy.predict(x, torch.arange(200) // 100))


def test_a_rare_class_is_kept_when_a_large_task_is_sampled(monkeypatch):
    monkeypatch.setattr(routing, "MAX_SAMPLES", 20)
    x, y = blobs(0, 900, classes=9)
    rows = (y == 0) | (torch.arange(900) < 9)
    strategy = trained(ONE, stream(dataset(x[rows], y[rows])), fixed_head(), **INFER)
    assert strategy.method._finished.router.columns[0]["classes"] == list(range(9))


def test_what_cannot_be_inferred_is_refused_with_the_fix(tmp_path):
    tasks, x, _ = split(*THIRDS)
    plain = trained(STILPlus, tasks[:1], fixed_head(), infer_task=False)
    assert torch.equal(plain.predict(x), plain.predict(x, 0))  # The only task needs no finding.
    untrained = build(STIL, **INFER)
    for attempt in (lambda: plain.train(tasks[1]), lambda: plain.task_probabilities(x), lambda: untrained.predict(x)):
        with pytest.raises(InputError, match="infer_task=True"):
            attempt()
    inferring = trained(STILPlus, tasks[:1], fixed_head(), **INFER)
    for saved, loading in ((plain, inferring), (inferring, plain)):
        saved.save(tmp_path / "state")
        with pytest.raises(StateFileError, match=f"trained with infer_task={saved is inferring}"):
            loading.load(tmp_path / "state")
    with pytest.raises(InputError, match=r"torch\.as_tensor"):
        inferring.predict(x.numpy())


def test_new_classes_without_labels_or_infer_task_get_a_warning():
    data = TensorDataset(*blobs(0, 400, classes=4))
    with pytest.warns(UserWarning, match="new classes.*infer_task=True"):
        trained(GPM, nc_benchmark(data, data, 2, task_labels=False).train_stream, fixed_head())


def test_the_discriminant_from_sums_is_the_one_from_all_samples(monkeypatch):
    monkeypatch.setattr(discriminant, "_STRIPE", 5)
    monkeypatch.setattr(discriminant, "MAX_LEAD", 1e9)
    monkeypatch.setattr(discriminant, "_shrinkage", lambda *_: 0)
    monkeypatch.setattr(discriminant, "_kept_shares", lambda distances, _: torch.ones_like(distances))
    x, y = blobs(0, 300, noise=3)
    x = x @ torch.randn(12, 12, generator=torch.Generator().manual_seed(0)) + 20
    _, means, scatter, counts = discriminant.summarise(zip(x.split(70), y.split(70), strict=True))
    weights, biases = discriminant.solve(scatter, sum(counts), means, counts)
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(x, y).predict_proba(x)
    torch.testing.assert_close((x @ weights.T + biases).softmax(1), torch.tensor(expected).float(), atol=0.02, rtol=0)


def test_the_random_features_owe_nothing_to_a_generator():
    first = hashlib.shake_256(b"avalanche-ext router").digest(1)[0]
    assert features.expanded(torch.ones(1, 1), 8)[0].tolist() == [float(bit) for bit in f"{first:08b}"]


def test_a_strategys_own_forward_gets_the_inferred_task():
    class Own(ONE):
        def forward(self):
            return self.model(self.mb_x, self.mb_task_id)

    tasks, _, _ = split(*THIRDS)
    strategy = trained(Own, tasks, **INFER)
    x, y = data_of(tasks[2])
    assert right(strategy.predict(x, 2), y) > 0.95


class Overwrite(Part):
    """Ends the first task with the given first layer."""

    def __init__(self, weight):
        self.weight = weight

    def finish(self, task):
        if not task.earlier:
            task.tensors.assign({"0.weight": self.weight})


@pytest.mark.parametrize("is_adapting_good", [True, False])
def test_a_pretrained_model_is_routed_by_the_better_of_its_own_and_its_adapted_features(is_adapting_good, tmp_path):
    def strategy():
        model = nn.Sequential(nn.Linear(12, 12, bias=False), nn.Linear(12, 9))
        model[0].weight.data = own.clone()
        return build(ONE, model, **INFER, pretrained=True, extra_parts=[Overwrite(adapted)])

    blind, sharp = torch.diag(torch.arange(12) < 2).float(), torch.eye(12)
    own, adapted = (blind, sharp) if is_adapting_good else (sharp, blind)
    (tasks, x, y), first, resumed = split(*THIRDS), strategy(), strategy()
    first.train(tasks[0])
    first.save(tmp_path / "state")
    resumed.load(tmp_path / "state")
    resumed.train(tasks[1:])
    finished = resumed.method._finished
    assert torch.equal(finished.router.features["values"]["0.weight"], sharp)
    assert right(finished.router.by_class(finished.evidence(x)), y) > 0.95
    assert resumed.training_bytes() < first.training_bytes()  # The other kind's sums are gone.


@pytest.mark.parametrize(("columns", "scale", "zeros"), [(2, 1000, 0), (12, 1000, 0), (2, 1e5, 0.9), (200, 0.01, 0)])
def test_columns_count_by_what_they_tell_and_not_by_their_unit(columns, scale, zeros):
    x, y = blobs(0, 900, shape=(8,), classes=9, noise=0.3)
    x = torch.cat([x, scale * torch.randn(900, columns) * (torch.rand(900, columns) >= zeros)], 1)
    assert routers_accuracy("inputs", nn.Linear(x.shape[1], 9), x, y) > 0.95


@pytest.mark.parametrize(("channels", "scale"), [(1, 1000), (6, 0.01)])
def test_so_do_an_images_channels(channels, scale):
    x, y = blobs(0, 900, shape=(2, 8, 8), classes=9, noise=0.3)
    x = torch.cat([x, scale * (5 + torch.randn(900, channels, 8, 8))], 1)
    assert routers_accuracy("patches", nn.Sequential(nn.Conv2d(2 + channels, 9, 8), nn.Flatten()), x, y) > 0.95


@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.parametrize("columns", [2, 16])
def test_so_do_raw_columns_that_a_head_reads(columns, pretrained):
    x, y = blobs(0, 900, shape=(16,), classes=9, noise=0.3)
    x = torch.cat([x, 1000 * torch.randn(900, columns)], 1)[..., None].repeat(1, 1, 2)
    model = nn.Sequential(nn.MaxPool1d(2), nn.Flatten(), nn.Linear(16 + columns, 9))
    assert routers_accuracy("network", model, x, y, pretrained=pretrained) > 0.95


def routers_accuracy(kind, model, x, y, **options):
    rows = [torch.isin(y, torch.tensor(group)) & (torch.arange(900) < 600) for group in THIRDS]
    strategy = trained(ONE, stream(*(dataset(x[own], y[own], 0) for own in rows)), model, **INFER, **options)
    finished = strategy.method._finished
    assert finished.router.features["kind"] == kind
    return right(finished.router.by_class(finished.evidence(x[600:])), y[600:])


@pytest.mark.parametrize("sizes", [[1] * 30, [3] * 30, [40] * 5 + [1] * 25, [40] * 25 + [1] * 5])
def test_with_few_samples_the_discriminant_is_no_worse_than_the_class_means(sizes):
    scales = torch.logspace(0, -1, 100)
    centres, y = 0.7 * scales * torch.randn(30, 100), torch.arange(30).repeat_interleave(torch.tensor(sizes))
    x, test = centres[y] + scales * torch.randn(len(y), 100), centres[:, None] + scales * torch.randn(30, 300, 100)
    _, means, scatter, counts = discriminant.summarise([(x, y)])
    weights, biases = discriminant.solve(scatter, len(y), means, counts)
    ours, nearest = (
        (scores.argmax(2) == torch.arange(30)[:, None]).float()
        for scores in (test @ weights.T + biases, -torch.cdist(test, means[None]))
    )
    smallest = torch.tensor(sizes) == min(sizes)
    assert ours.mean() > nearest.mean() and ours[smallest].mean() > nearest[smallest].mean()


def test_a_row_is_ranked_against_its_classs_mean_without_it():
    rows, places = torch.randn(41, 5), torch.cat([torch.arange(40) % 4, torch.tensor([4])])
    means, expected = torch.stack([rows[places == place].mean(0) for place in range(5)]), []
    for at, place in enumerate(places[:40]):
        without = means.index_put((place,), rows[(places == place) & (torch.arange(41) != at)].mean(0))
        cosines = torch.cosine_similarity(rows[at] - means.mean(0), without - means.mean(0))
        expected.append(float((cosines >= cosines[place]).sum()))
    assert discriminant.left_out_ranks(rows, places, means, [10] * 4 + [1]).tolist() == expected


def test_a_trusted_network_takes_no_inputs_from_a_task_whose_network_is_not_used():
    def columns(classes, vote):
        flat = {"weights": torch.zeros(3, 1), "biases": torch.zeros(3), "outputs": 6}
        return {"classes": classes, "margin": 1, "trust": vote, "vote": vote, **flat}

    both = router.Router({}, {0: columns([0, 1, 2], 20), 1: columns([3, 4, 5], 0)})
    evidence = torch.tensor([[[0.15, 0.15, 0.15], [0.25, 0.15, 0.15]], [[0.3, 0.2, 0.1], [0.2, 0.1, 0.1]]]).log()
    scores = both.combine(evidence, lambda rows, _: torch.eye(6)[[1]].expand(len(rows), 6))
    assert scores.argmax(1).tolist() == [3, 1]


def test_a_large_vote_overrules_a_sure_router_and_leaves_the_network_as_unsure_as_it_is():
    columns = {"classes": [0, 1, 2], "weights": torch.zeros(3, 1), "biases": torch.zeros(3), "outputs": 3}
    alone = router.Router({}, {0: {**columns, "margin": 2, "trust": 1, "vote": 1000}})
    evidence, logits = torch.tensor([[[8.0, 0, 0]]]).log_softmax(2), torch.tensor([[0.5, 1, -2]])
    scores = alone.combine(evidence, lambda *_: logits)
    assert scores.argmax() == 1
    torch.testing.assert_close(scores.exp(), logits.softmax(1), atol=0.01, rtol=0)


def test_a_router_that_is_sure_and_sometimes_wrong_costs_a_better_network_next_to_nothing():
    x, y = blobs(0, 3000, noise=0.3)
    is_odd = torch.arange(3000) % 40 == 0  # A mark changes the class, which a linear function cannot follow.
    x, y = torch.cat([x, is_odd[:, None].float()], 1), torch.where(is_odd, (y + 1) % 3, y)
    model = nn.Sequential(nn.Linear(13, 32), nn.ReLU(), nn.Linear(32, 3))
    strategy = trained(ONE, stream(dataset(x[:1000], y[:1000])), model, infer_task=True, router_size=8, train_epochs=12)
    finished, x, y = strategy.method._finished, x[1000:], y[1000:]
    assert right(finished.router.by_class(finished.evidence(x)), y) < 0.98
    assert right(strategy.predict(x), y) > right(strategy.predict(x, 0), y) - 0.005 > 0.99


@pytest.mark.parametrize(("samples_per_feature", "expected"), [(0.5, 1), (5, 0.1), (10, 0.025), (100, 0.01)])
def test_the_covariance_is_shrunk_little_once_samples_are_ample(samples_per_feature, expected):
    assert discriminant._shrinkage(100, 100 * samples_per_feature, [50, 50]) == pytest.approx(expected)
