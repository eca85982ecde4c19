"""Which trials run, and which one wins."""

import pytest

from avalanche_ext.experiments.settings import Job
from avalanche_ext.experiments.tuning import plan_trials, winners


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
    planned = plan_trials(Job(**{"strategies": ["one", "gpm"], "seeds": [7, 8, 9, 10], "tune": 2} | given))
    assert [[run.seed for run in trial.runs] for trial in planned] == [seeds] * 4
    assert {run.split for trial in planned for run in trial.runs} == {"validation"}


@pytest.mark.parametrize(
    ("accuracies", "winner"),
    [
        ([[0.91], [0.9], [0.8]], 0),
        ([[0.9], [0.9], [0.8]], 1),
        ([[0.9], [0.8], [0.9]], 0),
        ([[0.95, 0.88, 0.9], [0.9, 0.9, 0.9], [0.8, 0.8, 0.8]], 1),  # One lucky seed is no lead.
        ([[0.71, 0.81, 0.91], [0.7, 0.8, 0.9], [0.8, 0.7, 0.7]], 0),  # A small lead on every seed is one.
        ([[0.8, 0.8, 0.8], [0.7, 0.7, 0.7], [0.9, None, 0.9]], 0),
    ],
)
def test_the_best_trial_wins_and_the_default_wins_a_tie(accuracies, winner):
    planned = plan_trials(Job(benchmark="femnist10", strategies=["one"], seeds=list(range(len(accuracies[0]))), tune=3))
    assert [trial.is_default for trial in planned] == [False, True, False]
    records = [{"status": "finished" if acc else "failed", "acc": acc} for trial in accuracies for acc in trial]
    assert winners(planned, records) == {"one": planned[winner].settings}


def test_a_fixed_optimizer_gets_its_own_rates():
    planned = plan_trials(Job(strategies=["replay"], set={"optimizer": "adamw"}, tune=3))
    ran = [(trial.runs[0].optimizer, trial.runs[0].lr) for trial in planned]
    assert ran == [("adamw", 1e-3), ("adamw", 3e-3), ("adamw", 3e-4)]
    assert [(trial.settings["optimizer"], trial.settings["lr"]) for trial in planned] == ran


def test_only_what_the_user_left_open_is_tuned():
    planned = plan_trials(
        Job(strategies=["naive", "prototypes", "lwf"], set={"optimizer": "adamw", "lr": 0.02}, tune=2)
    )
    fixed = {"optimizer": "adamw", "lr": 0.02, "momentum": 0}
    assert [(trial.label, trial.settings) for trial in planned] == [("lwf", fixed | {"alpha": a}) for a in (1, 3)]
