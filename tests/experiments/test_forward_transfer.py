"""FWT has the definition that fits the heads, says which, and is left out where it would mean nothing."""

import json
from statistics import fmean

import pytest
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

from avalanche_ext import GPM, ONE, STILPlus
from avalanche_ext.errors import InputError
from avalanche_ext.evaluation import ContinualMetrics
from avalanche_ext.experiments import results, tables
from avalanche_ext.experiments.baselines import Naive
from avalanche_ext.experiments.groups import group_runs
from avalanche_ext.experiments.titles import title
from tests.helpers import FIXTURES, blob_stream, build, on_host, small_model

pytestmark = pytest.mark.filterwarnings("ignore:No loggers")


def gain(run, one):
    return fmean(run["accuracy_matrix"][at][at] - one["accuracy_matrix"][at][at] for at in (1, 2))


def test_with_a_head_per_task_the_job_trains_separate_networks_once_for_all_rows(compare, tmp_path, capsys):
    _, (naive, stil, der, wider) = compare("--tasks 3 --strategies naive stil der naive@width=2")
    one, wider_one = results.read_results(tmp_path / "out" / "separate.json")
    assert (one["strategy"], wider_one["strategy"]) == ("one", "one@width=2")
    assert [run["fwt"] for run in (naive, stil, wider)] == [gain(naive, one), gain(stil, one), gain(wider, wider_one)]
    before = [der["accuracy_matrix"][at - 1][at] - der["initial_accuracy"][at] for at in (1, 2)]
    assert der["fwt"] == fmean(before) and [run["fwt_definition"] for run in (stil, der)] == ["vs ONE", "zero-shot"]
    assert capsys.readouterr().out.count("(vs ONE)") == 3
    _, (listed, same) = compare("--tasks 3 --strategies one naive", out="listed")
    assert (listed["fwt"], same["fwt"]) == (0, naive["fwt"]) and not (tmp_path / "listed" / "separate.json").exists()
    assert "FWT (vs ONE)" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["--scenario domain --set router_size=50", "--set heads=one"])
def test_with_one_head_no_separate_networks_are_trained(flags, compare, tmp_path):
    _, runs = compare(f"--strategies naive {'one' * ('domain' in flags)} {flags}")
    assert runs[0]["fwt_definition"] == "zero-shot" and runs[0]["fwt"] is not None
    assert all(one["fwt"] is None for one in runs[1:]) and not (tmp_path / "out" / "separate.json").exists()


def test_without_them_one_line_says_how_to_get_it(compare, tmp_path, capsys):
    _, (run,) = compare("--strategies naive --evaluate learnt")
    assert run["fwt"] is None and not (tmp_path / "out" / "separate.json").exists()
    assert capsys.readouterr().out.count("FWT is missing for naive") == 1


def test_an_old_file_gets_the_definition_that_fits_its_heads():
    (path,) = FIXTURES.rglob("results*.json")
    runs = results.with_fwt_vs_one(results.read_results(path))
    stored = json.loads(path.read_text())["runs"]
    assert [run["accuracy_matrix"] for run in runs] == [run["accuracy_matrix"] for run in stored]
    assert [run["fwt"] for run in runs] == [run["fwt_vs_one"] for run in stored] != [run["fwt"] for run in stored]
    assert "FWT (vs ONE)" in tables.rows(group_runs(runs))[0]


def measured(make, labels, separate=None, evaluates_first=True):
    metrics, experiences = ContinualMetrics("train", separate), blob_stream(labels)
    strategy = make(EvaluationPlugin(metrics))
    for experience in [None] * evaluates_first + experiences:
        strategy.train(experience or [])
        logged = strategy.eval(experiences)
    return metrics, logged


@pytest.mark.parametrize("heads", [True, False])
def test_a_loop_of_our_strategies_needs_separate_accuracies_and_says_so_once(heads, capsys):
    def ours(kind):
        return lambda evaluator: build(kind, small_model(heads), evaluator=evaluator, train_epochs=1)

    one, logged = measured(ours(ONE), (0, 1, 2))
    assert logged["FWT"] == 0 and "FWT" not in capsys.readouterr().err
    assert "FWT" not in measured(ours(STILPlus), (0, 1, 2))[1] and capsys.readouterr().err.count("when_learnt()") == 1
    metrics, logged = measured(ours(STILPlus), (0, 1, 2), one.when_learnt())
    gains = [a - b for a, b in zip(metrics.when_learnt()[1:], one.when_learnt()[1:], strict=True)]
    assert (logged["FWT"], logged["FWT_definition"]) == (fmean(gains), "vs ONE")


@pytest.mark.parametrize(
    ("make", "labels"),
    [
        (lambda evaluator: on_host(Naive, evaluator=evaluator), (0, 1, 2)),
        (lambda evaluator: on_host(Naive, model=small_model(), evaluator=evaluator), (0, 0, 0)),
        (lambda evaluator: build(GPM, small_model(heads=False), evaluator=evaluator), (0, 0, 0)),
    ],
)
def test_a_loop_with_one_head_has_the_zero_shot_figure(make, labels, capsys):
    assert measured(make, labels)[1]["FWT_definition"] == "zero-shot"
    assert "FWT" not in measured(make, labels, evaluates_first=False)[1]
    assert capsys.readouterr().err.count("evaluate the whole stream before training") == 1


class Unusual(nn.Module):
    """Its head is declared first, and is not its last step."""

    def __init__(self, input_size, classes):
        super().__init__()
        self.last, self.first = nn.ModuleDict({"out": nn.Linear(30, classes)}), nn.Linear(input_size, 30)

    def forward(self, x):
        return self.last["out"](self.first(x.flatten(1)).relu()).log_softmax(1)


def convolutional(classes):
    return nn.Sequential(nn.Conv2d(1, 4, 1), nn.Conv2d(4, classes, 8), nn.Flatten())


def test_baselines_get_a_head_per_task_on_a_users_model_or_their_row_says_that_they_did_not(compare):
    rows = "naive lwf replay avalanche.training.Naive naive@heads=one"
    _, (*runs, shared) = compare(f"--strategies {rows} --model {__name__}.Unusual --set lr=0.01 --epochs 3")
    assert all(run["fwt_definition"] == "vs ONE" and run["acc"] > 0.75 for run in runs)
    assert {run["inference_bytes"] - shared["inference_bytes"] > 4 * 300 for run in runs} == {True}
    groups = group_runs(compare(f"--strategies naive wsn --model {__name__}.convolutional", out="other")[1])
    assert [title(group, groups) for group in groups] == ["Naive (one head)", "WSN"]


@pytest.mark.parametrize("given", [[90, 91], 0.9, ContinualMetrics().when_learnt])
def test_separate_accuracies_that_cannot_be_meant_are_refused(given):
    with pytest.raises(InputError, match="a list of accuracies from 0 to 1"):
        ContinualMetrics(separate_accuracies=given)
