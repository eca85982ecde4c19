"""The methods as plugins on Avalanche's own strategies, and methods of the user's own."""

import copy
import pickle
import runpy
from dataclasses import dataclass

import pytest
import torch
from avalanche import training
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import MTSimpleMLP
from avalanche.training.plugins import EvaluationPlugin, GDumbPlugin

from avalanche_ext import OSN, STIL, ContinualStrategy, STILPlus, load
from avalanche_ext.errors import InputError, UnsafeModelError
from avalanche_ext.experiments.cli import main
from avalanche_ext.parts import FlatMinima, Part
from avalanche_ext.plugins import (
    GPMPlugin,
    MethodPlugin,
    OSNPlugin,
    OSNPlusPlugin,
    STILPlugin,
    STILPlusPlugin,
    WSNPlugin,
)
from tests.helpers import (
    ROOT,
    accuracy,
    blob_stream,
    build,
    data_of,
    same_predictions,
    small_model,
    split_benchmark,
    stream,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")
EXACT = [WSNPlugin, STILPlusPlugin, OSNPlusPlugin]
PLUGINS = [*EXACT, STILPlugin, GPMPlugin, OSNPlugin]
HOSTS = {
    training.Naive: {},
    training.Replay: {"mem_size": 30},
    training.EWC: {"ewc_lambda": 0.1},
    training.LwF: {"alpha": 0.1, "temperature": 2},
}


def hosted(*plugins, host=training.Naive, model=None, **options):
    model = model or MTSimpleMLP(12, 48)
    return host(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), 0.01),
        criterion=torch.nn.CrossEntropyLoss(),
        plugins=list(plugins),
        evaluator=EvaluationPlugin(accuracy_metrics(experience=True)),
        **{"train_mb_size": 32, "eval_mb_size": 64, "train_epochs": 4, **HOSTS.get(host, {}), **options},
    )


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("kind", PLUGINS)
def test_a_plugin_protects_evaluates_and_saves(kind, host, tmp_path):
    benchmark, plugin, x, logits = split_benchmark(), kind(), torch.randn(9, 12), []
    strategy = hosted(plugin, host=host)
    for task, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        results = strategy.eval(benchmark.test_stream)
        logits.append(plugin.predict(x, task))
    predicted = [accuracy(plugin, experience, task) for task, experience in enumerate(benchmark.test_stream)]
    assert list(results.values()) == pytest.approx(predicted)
    assert min(predicted) > 0.9
    assert kind not in EXACT or all(torch.equal(plugin.predict(x, task), logits[task]) for task in range(3))
    plugin.save(tmp_path / "state")
    resumed = kind()
    resumed.load(tmp_path / "state", other := hosted(resumed, host=host))
    assert other.eval(benchmark.test_stream) == results


@pytest.mark.parametrize("kind", PLUGINS)
def test_a_plugin_undoes_a_failed_task(kind):
    class Fail(SupervisedPlugin):
        armed = False

        def after_update(self, strategy, **kwargs):
            if self.armed and strategy.clock.train_exp_iterations == 5:
                raise KeyboardInterrupt

    (first, second, _), plugin, fail = split_benchmark().train_stream, kind(), Fail()
    strategy = hosted(plugin, fail)
    strategy.train(first)
    before, fail.armed = copy.deepcopy(strategy.model.state_dict()), True
    with pytest.raises(KeyboardInterrupt):
        strategy.train(second)
    torch.testing.assert_close(strategy.model.state_dict(), before, atol=0, rtol=0)
    fail.armed = False
    strategy.train(second)
    assert min(accuracy(plugin, first, 0), accuracy(plugin, second, 1)) > 0.9


def test_a_strategys_file_opens_in_its_plugin(tmp_path):
    original, plugin = trained(OSN, blob_stream()), OSNPlugin()
    original.save(tmp_path / "state")
    plugin.load(tmp_path / "state", hosted(plugin, model=small_model()))
    assert same_predictions(original, plugin, range(3))


def test_cumulative_data_trains_and_describes_only_the_task_in_progress():
    benchmark, plugin = split_benchmark(), STILPlusPlugin()
    hosted(plugin, host=training.Cumulative).train(benchmark.train_stream)
    assert plugin.similar_tasks(2) == {"features.0": []}
    assert min(accuracy(plugin, e, task) for task, e in enumerate(benchmark.test_stream)) > 0.9


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hosted(WSNPlugin(), GPMPlugin()), "WSNPlugin and GPMPlugin would both own"),
        (lambda: build(STIL, plugins=[OSNPlugin()]), "STILPlugin and OSNPlugin would both own"),
        (lambda: hosted(WSNPlugin(), GDumbPlugin(10)), "cannot work with GDumbPlugin"),
        (lambda: hosted(WSNPlugin(), host=training.DER), "cannot work on DER"),
        (lambda: build(OSN, extra_parts=[FlatMinima()]), "has a FlatMinima already"),
    ],
)
def test_what_cannot_work_is_refused_by_name(make, message):
    with pytest.raises(InputError, match=message):
        make().train(split_benchmark().train_stream)


def test_a_plugin_serves_one_model_and_learns_one_task_at_a_time():
    first, second = blob_stream((0, 1))
    with pytest.raises(InputError, match=r"holds the tasks \[0, 1\]"):
        hosted(plugin := WSNPlugin()).train(stream(first.dataset.concat(second.dataset)))
    with pytest.raises(InputError, match="another model's tasks"):
        hosted(plugin).train(first)


def test_a_part_must_follow_the_parts_that_it_reads():
    class Reader(Part):
        def __init__(self, other):
            self.other = other

    @dataclass(kw_only=True)
    class Backwards(MethodPlugin):
        def parts(self):
            return [Reader(other := FlatMinima()), other]

    with pytest.raises(InputError, match="Reader reads a FlatMinima, which must come before"):
        Backwards()


def test_eq_8_and_9_join_stilplus_in_one_line():
    tasks = blob_stream()
    flat = trained(STILPlus, tasks[:1], extra_parts=[FlatMinima(rho=0.05)])
    before = flat.predict(x := data_of(tasks[0])[0], 0)
    flat.train(tasks[1:])
    assert torch.equal(flat.predict(x, 0), before)
    assert not same_predictions(flat, trained(STILPlus, tasks), [0])
    assert accuracy(flat, tasks[2], 2) > 0.9


def test_a_deep_copy_of_a_strategy_trains_on_alone():
    first, second = blob_stream((0, 1))
    original = trained(STIL, [first])
    twin = copy.deepcopy(original)
    twin.train(second)
    assert original.finished_tasks() == [0]
    original.train(second)
    assert same_predictions(original, twin, (0, 1))


@pytest.fixture
def packnet():
    return runpy.run_path(str(ROOT / "examples" / "own_method.py"))


def test_the_packnet_example_gets_the_guarantee_and_the_file(packnet, tmp_path):
    tasks, x = blob_stream(), torch.randn(5, 12)
    strategy = trained(packnet["PackNet"], tasks[:1], keep=0.3, train_epochs=8)
    before = strategy.predict(x, 0)
    assert (strategy.model.body[0].weight != 0).float().mean() == pytest.approx(0.3, abs=0.01)
    strategy.train(tasks[1:])
    strategy.save(tmp_path / "state")
    assert torch.equal(load(tmp_path / "state", small_model())(x, 0), before)
    assert min(accuracy(strategy, e, task) for task, e in enumerate(tasks)) > 0.9


def test_a_method_that_breaks_the_guarantee_is_stopped(packnet, monkeypatch):
    def share_everything(self, task):
        for name in self.own:
            task.keep_shared(name, task.tensors[name] + 0.1)

    monkeypatch.setattr(packnet["Pruning"], "encode", share_everything)
    first, second = blob_stream((4, 1))
    strategy, x = trained(packnet["PackNet"], [first]), torch.randn(5, 12)
    before = strategy.predict(x, 4)
    with pytest.raises(UnsafeModelError, match="Task 4 no longer"):
        strategy.train(second)
    assert strategy.finished_tasks() == [4]
    assert torch.equal(strategy.predict(x, 4), before)


def test_the_packnet_example_runs_from_the_command_line(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    strategy = "own_method.PackNet@keep=0.3"
    assert main(["compare", "--strategies", strategy, "--tasks", "2", "--epochs", "1", "--out", str(tmp_path)]) == 0
    assert strategy in capsys.readouterr().out


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda strategy: pickle.loads(pickle.dumps(strategy))])
def test_a_host_stays_an_instance_of_its_class_and_its_copy_evaluates_alike(duplicate):
    benchmark, strategy = split_benchmark(), hosted(WSNPlugin(), host=training.Replay)
    strategy.train(benchmark.train_stream)
    twin = duplicate(strategy)
    assert isinstance(twin, training.Replay) and type(twin).__name__ == "Replay"
    assert twin.eval(benchmark.test_stream) == strategy.eval(benchmark.test_stream)


def test_a_misspelt_phase_and_a_plugin_that_is_no_dataclass_are_named():
    class Penalty(Part):
        def shape_los(self, task): ...

    with pytest.raises(InputError, match="Did you mean shape_loss"):
        build(STILPlus, extra_parts=[Penalty()])

    class Plain(MethodPlugin):
        strength: float = 1

    with pytest.warns(UserWarning, match="Plain needs @dataclass"):
        type("Mine", (ContinualStrategy,), {"plugin_type": Plain})
