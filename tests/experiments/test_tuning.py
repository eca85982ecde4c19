"""Which trials run, and which one wins. Made-up accuracies stand in for training."""

import json
import math

import pytest

from avalanche_ext.experiments import tables
from avalanche_ext.experiments.groups import group_runs
from avalanche_ext.experiments.planning import plan_runs
from avalanche_ext.experiments.ranges import Choices, Interval
from avalanche_ext.experiments.settings import Job
from tests.helpers import tried


def lambda_near(best):
    return lambda run: 1 - abs(math.log10(run.options["ewc_lambda"] / best)) / 10


@pytest.mark.parametrize(
    ("given", "seeds"),
    [
        ({}, [7, 8, 9]),
        ({"seeds": [7, 7]}, [7]),
        ({"model": "convnet"}, [7]),
        ({"model": "convnet", "tune_seeds": 2}, [7, 8]),
        ({"tune_seeds": 1}, [7]),
    ],
)
def test_cheap_trials_run_on_several_seeds_and_never_on_test_data(given, seeds):
    _, runs = tried(Job(**{"strategies": ["one", "gpm"], "seeds": [7, 8, 9, 10], "tune": 2} | given))
    assert [run.seed for run in runs] == seeds * 4 and {run.split for run in runs} == {"validation"}


def test_every_row_gets_as_many_different_trials_and_a_longer_search_begins_with_the_shorter():
    job = Job(strategies=["naive", "ewc", "stil", "osn@rho=0", "replay"], tune=25)
    (searches, runs), (_, fewer) = (
        tried(job, lambda run: run.lr),
        tried(job.model_copy(update={"tune": 11}), lambda run: run.lr),
    )
    assert [len(search.trials) for search in searches.values()] == [25] * 5
    assert len({run.key for run in runs}) == 125 and runs[:55] == fewer
    assert {(run.optimizer, run.momentum) for run in runs} == {("adam", 0), ("sgd", 0.9)}
    assert all(0.003 <= run.lr <= 0.1 if run.optimizer == "sgd" else 1e-4 <= run.lr <= 0.01 for run in runs)


def test_the_search_closes_in_on_the_best_setting_and_notices_one_outside_its_range():
    job = Job(strategies=["ewc"], set={"optimizer": "adam", "lr": 0.01}, tune=30)
    search = tried(job, lambda_near(2000))[0]["ewc"]
    assert 1500 < search.winner()["ewc_lambda"] < 2700 and not search.at_edge(search.winner())
    late = [trial.settings["ewc_lambda"] for trial in search.trials[15:]]
    assert sum(200 < value < 20000 for value in late) >= 9  # Random draws would put 6 there.
    search = tried(job, lambda_near(1e7))[0]["ewc"]
    assert search.at_edge(search.winner()) == ["ewc_lambda"]


@pytest.mark.parametrize(
    ("accuracies", "winner"),
    [
        ([[0.9], [0.91], [0.8]], 1),
        ([[0.9], [0.9], [0.8]], 0),
        ([[0.9, 0.9, 0.9], [0.95, 0.88, 0.9], [0.8, 0.8, 0.8]], 0),  # One lucky seed is no lead.
        ([[0.7, 0.8, 0.9], [0.71, 0.81, 0.91], [0.8, 0.7, 0.7]], 1),  # A small lead on every seed is one.
        ([[0.7, 0.7, 0.7], [0.8, 0.8, 0.8], [0.9, None, 0.9]], 1),
    ],
)
def test_the_best_trial_wins_and_the_protocols_own_wins_a_tie(accuracies, winner):
    job = Job(benchmark="femnist10", strategies=["one"], seeds=list(range(len(accuracies[0]))), tune=3)
    remaining = (accuracy for trial in accuracies for accuracy in trial)
    searches, runs = tried(job, lambda _: next(remaining))
    assert (runs[0].optimizer, runs[0].lr) == ((own := plan_runs(job)[0]).optimizer, own.lr)
    assert searches["one"].winner() == searches["one"].trials[winner].settings


def test_only_what_the_user_left_open_is_tuned():
    job = Job(strategies=["naive", "prototypes", "lwf@temperature=2"], set={"optimizer": "adamw", "lr": 0.02}, tune=4)
    searches, runs = tried(job)
    assert list(searches) == ["lwf@temperature=2"] and len({run.options["alpha"] for run in runs}) == 4
    assert {(run.optimizer, run.lr, run.options["temperature"]) for run in runs} == {("adamw", 0.02, 2)}
    _, runs = tried(Job(strategies=["replay"], set={"optimizer": "adamw"}, benchmark="cifar100", tune=9))
    assert all(run.optimizer == "adamw" and 1e-4 <= run.lr <= 0.01 for run in runs) and len(runs) == 9


def test_the_users_ranges_replace_those_of_the_class_and_a_strategys_own_come_last():
    search = {"alpha": "200..300", "optimizer": "sgd", "batch_size": [8, 16], "mas": {"alpha": "0.2..0.3"}}
    _, runs = tried(Job(strategies=["lwf", "mas", "naive"], search=search, tune=8))
    lwf, mas = ([run.options["alpha"] for run in runs if run.label == label] for label in ("lwf", "mas"))
    assert all(isinstance(alpha, int) and 200 <= alpha <= 300 for alpha in lwf) and len(lwf) == 8
    assert all(0.2 <= alpha <= 0.3 for alpha in mas)
    assert {(run.optimizer, run.batch_size) for run in runs} == {("sgd", 8), ("sgd", 16)}


def test_a_search_ends_when_its_choices_run_out_and_the_table_says_so(compare, capsys):
    status, runs = compare("--strategies naive ewc --set optimizer=sgd --search lr=0.001,0.002,0.03 --tune 5")
    assert status == 0 and [run["trials"] for run in runs] == [3, 5] and runs[0]["at_edge"] == ["lr"]
    said = capsys.readouterr().out
    assert (
        "fewer than 5 trials: naive (3)" in said
        and "naive on permuted-digits won at the edge of a range: lr=0.03" in said
    )
    assert any("edge" in note for note in tables.notes(group_runs(runs)))


@pytest.mark.parametrize(
    ("each", "inside", "at_edge"),
    [
        (Interval(1.0, 1e4), [2, 100, 5000], [1.5, 7000, 1e5]),
        (Interval(0.0, 1.0), [0.1, 0.9], [0.02, 1.0]),
        (Choices((3, 1, 2)), [2], [1, 3]),
        (Choices(("adam", "sgd", "adamw")), ["adam", "adamw"], []),
    ],
)
def test_the_edge_of_a_range(each, inside, at_edge):
    assert not any(map(each.is_edge, inside)) and all(map(each.is_edge, at_edge))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--search lr=0.1..0.2", "Add --tune"),
        ("--tune 2 --search lr=0.2..0.1", "smaller number first"),
        ("--tune 2 --search lr=0.1...0.2", "LOW..HIGH"),
        ("--tune 2 --search enrgy=0.1..0.2", "Did you mean 'energy'"),
        ("--tune 2 --search energy=0.1-0.9", "LOW..HIGH"),
        ("--sweep energy=0.1..0.9", "only --search takes a range"),
        ("--strategies ewc --tune 2 --search mode=l1,l2", "Cannot build ewc@"),
        ("--tune 2 --search energy=0..1", "Write 0.0..1.0"),
        ("--tune 2 --search energy=0.5..1.5", "energy must be"),
        ("--tune 2 --search energy=0.5,n/a,0.9", "energy must be"),
        ("--tune 2 --search lr=0.1..0.2 --set lr=0.1", "Leave one of them out"),
        ("--tune 2 --search gpm=0.1..0.2", "ranges by setting"),
    ],
)
def test_a_bad_range_is_refused_before_any_training(flags, message, compare, tmp_path, capsys):
    assert compare(f"--strategies gpm {flags}") == (2, None) and message in capsys.readouterr().err
    assert not (tmp_path / "out" / "runs").exists()


def test_parallel_trials_are_the_serial_ones(compare, tmp_path):
    def trials(jobs):
        compare(f"--strategies lwf --tune 8 --evaluate learnt --jobs {jobs}", out=str(jobs))
        return [(run["key"], run["acc"]) for run in json.loads((tmp_path / f"{jobs}/tuning.json").read_text())["runs"]]

    assert trials(1) == trials(2)
