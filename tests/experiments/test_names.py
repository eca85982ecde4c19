"""A method gets the same plan, search and result under each of its names, and a user's method gets all that ours do."""

import json
from dataclasses import dataclass

import pytest

from avalanche_ext import GPM, ContinualStrategy
from avalanche_ext.errors import InputError
from avalanche_ext.experiments import baselines, catalog
from avalanche_ext.experiments.descriptions import describe
from avalanche_ext.experiments.groups import group_runs
from avalanche_ext.experiments.planning import plan_runs
from avalanche_ext.experiments.settings import Job
from avalanche_ext.experiments.titles import title
from avalanche_ext.plugins import GPMPlugin, MethodPlugin
from tests.helpers import ALL, matrices, tried

for _kind in ALL:
    globals()[f"Sub{_kind.__name__}"] = type(f"Sub{_kind.__name__}", (_kind,), {"__module__": __name__})


@dataclass(kw_only=True)
class MinePlugin(MethodPlugin):
    alpha: float = 10.0
    mode: str = "soft"

    title, paper = "My method", "stil-paper"
    search = {"alpha": (1.0, 2.0)}

    def parts(self):
        return []


class Mine(ContinualStrategy):
    plugin_type = MinePlugin


@dataclass(kw_only=True)
class OtherDefaultPlugin(GPMPlugin):
    energy: float = 0.5


class OtherDefault(GPM):
    plugin_type = OtherDefaultPlugin


class SetsItself(GPM):
    def __init__(self, extra=1, **kwargs):
        super().__init__(energy=0.5, **kwargs)


def anonymous(run):
    return run.model_dump(exclude={"label", "strategy"}), run.arguments, run.label.partition("@")[2]


@pytest.mark.parametrize(
    "job",
    [
        {},
        {"scenario": "class", "set": {"router_size": "9"}},
        {"benchmark": "femnist10"},
        {"benchmark": "pmnist", "protocol": "paper"},
        {"benchmark": "pmnist", "protocol": "stil-paper"},
        {"set": {"rho": 0}, "sweep": {"density": [0.1, 0.2]}},
    ],
)
@pytest.mark.parametrize("kind", ALL)
def test_each_name_gets_the_same_plan_and_search(kind, job):
    def planned(name):
        asked = Job(strategies=[name, "osn+@lr=1,optimizer=adam"], tune=6, **job)
        runs = [*plan_runs(asked), *tried(asked)[1]]
        return [anonymous(run) for run in runs if "lr=1" not in run.label]

    short, *paths = (
        describe(path := f"avalanche_ext.{kind.__name__}").short_name,
        path,
        f"{__name__}:Sub{kind.__name__}",
    )
    assert len(expected := planned(short)) > 6 and all(planned(path) == expected for path in paths)


def test_each_name_gets_the_same_result(compare):
    status, (*runs, one) = compare(f"--strategies gpm avalanche_ext.GPM {__name__}.SubGPM avalanche_ext.ONE")
    assert status == 0 and matrices(runs) == matrices(runs[:1]) * 3 and runs[0]["fwt_vs_one"] is not None
    assert [run["title"] for run in runs] == ["GPM", "GPM", "SubGPM"]


class OwnJoint(baselines.Joint):
    pass


class OwnPackNet(baselines.PackNet):
    pass


@pytest.mark.parametrize(("name", "subclass"), [("joint", "OwnJoint"), ("packnet", "OwnPackNet")])
def test_a_subclass_of_a_baseline_that_the_job_treats_specially_gets_the_same_result(name, subclass, compare):
    status, runs = compare(f"--strategies {name} {__name__}.{subclass} --epochs 2")
    assert status == 0 and matrices(runs) == matrices(runs[:1]) * 2


def test_a_users_method_has_its_arguments_search_title_and_paper(compare, tmp_path):
    status, (run,) = compare(f"--strategies {__name__}.Mine@mode=hard --tune 2")
    trials = json.loads((tmp_path / "out" / "tuning.json").read_text())["runs"]
    own, drawn = (trial["arguments"]["alpha"] for trial in trials if trial["strategy"] != "one")
    assert status == 0 and own == 10 and 1 < drawn < 2
    groups = group_runs([run])
    assert title(groups[0], groups) == "My method (mode=hard)"
    (planned,) = plan_runs(Job(benchmark="pmnist", protocol="paper", strategies=[f"{__name__}.Mine"]))
    assert (planned.protocol, planned.heads, planned.arguments["alpha"]) == ("stil-paper", "per-task", 10)
    with pytest.raises(InputError, match="Did you mean 'alpha'"):
        plan_runs(Job(strategies=[f"{__name__}.Mine@alpah=1"]))


@pytest.mark.parametrize("name", ["OtherDefault", "SetsItself"])
def test_what_a_subclass_chooses_is_not_overridden_by_its_parents_tuned_settings(name, compare):
    status, (own, parent) = compare(f"--strategies {__name__}.{name} gpm@energy=0.5")
    assert status == 0 and own["accuracy_matrix"] == parent["accuracy_matrix"]


@pytest.mark.parametrize("name", catalog.STRATEGIES)
def test_all_of_ours_search_alike_and_only_what_they_take(name):
    _, runs = tried(Job(strategies=[name], tune=7))
    assert len(runs) == (0 if name == "prototypes" else 7)
