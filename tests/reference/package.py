"""Run the package as the references run: without our shortcuts and additions, and with the same random draws.

Only this file knows where the package keeps things. Each function yields what its reference yields.
"""

import random
from dataclasses import fields

import torch
from avalanche.core import SupervisedPlugin

from avalanche_ext import OSN, STIL
from avalanche_ext.core import rounding
from avalanche_ext.experiments.descriptions import describe
from avalanche_ext.methods.osn import masks as subnetworks
from avalanche_ext.methods.osn.fast_masks import SCORE_RANGE
from avalanche_ext.methods.osn.null_space import OldInputs
from avalanche_ext.methods.stil import projection
from avalanche_ext.methods.stil.bases import Bases
from avalanche_ext.store.encodings import Exact
from tests.helpers import build, dataset, part_of, store_of, stream


def fixed_draws(like, **_):
    return torch.rand(like.shape, generator=torch.Generator().manual_seed(like.numel()))


def first_scores(density):
    """The papers do not say how scores start. Ours are random, but ordered so that the last task's mask comes first."""

    def scores(weight, last_mask):
        draws = fixed_draws(weight)
        if last_mask is not None:
            draws = torch.where(last_mask == 1, 1 - density * draws, (1 - density) * draws)
        return SCORE_RANGE * draws

    return scores


def _without_shortcuts_or_chance(given, monkeypatch):
    monkeypatch.setattr(subnetworks, "REMASK_EVERY", 1)
    monkeypatch.setattr(subnetworks, "SETTLE_SHARE", 0)
    monkeypatch.setattr(torch, "rand_like", fixed_draws)
    monkeypatch.setattr(torch, "randperm", lambda count, **_: torch.arange(count).roll(1))
    monkeypatch.setattr(random, "betavariate", lambda *_: given.gamma)


def osn(model, tasks, given, monkeypatch):
    _without_shortcuts_or_chance(given, monkeypatch)
    energy = 1 - (1 - given.epsilon) ** 2  # Eq. 12 compares norms, and `energy` compares their squares.
    printed = {"kept_directions": 0, "ascent_every": 1, "mixup_weight": 1, "score_lr": given.score_lr}
    printed |= {"density": given.c, "shared_fraction": given.k, "rho": given.rho, "energy": energy, "centred": False}
    for strategy, task, names, found in _train(OSN, model, tasks, given, printed):
        null_spaces = [part_of(strategy, OldInputs).null_space(name, transposed=False) for name in names]
        projections = [null_space.project(torch.eye(null_space.width)) for null_space in null_spaces]
        masks = [store_of(strategy).masks.of(task, name).float() for name in names]
        yield found | {"masks": masks, "projections": projections}


class _Losses(SupervisedPlugin):
    def before_training_exp(self, strategy, **kwargs):
        self.losses = []

    def after_backward(self, strategy, **kwargs):
        self.losses.append(strategy.loss.item())


def stil(model, tasks, given, monkeypatch):
    printed = {"top_k": 0, "transfer_head": False, "similarity_rule": "printed", "plugins": [seen := _Losses()]}
    printed |= {"energy": given.epsilon, "similarity_threshold": given.threshold, "centred": False}
    for strategy, task, names, found in _train(STIL, model, tasks, given, printed):
        bases = [part_of(strategy, Bases).basis(name)[0] for name in names]
        similar = list(strategy.similar_tasks(task).values())
        yield found | {"similar": similar, "losses": seen.losses, "bases": [basis @ basis.T for basis in bases]}


def rival(method, model, tasks, given, monkeypatch):
    _without_shortcuts_or_chance(given, monkeypatch)
    monkeypatch.setattr(rounding, "pack_within", lambda changes, *_: {name: [each] for name, each in changes.items()})
    monkeypatch.setattr(projection, "rounded", lambda _, __, packed, ___: Exact(packed[0]))
    kind = describe(method).make
    settings = vars(given) | {"energy": given.epsilon, "centred": False}
    options = {field.name: settings[field.name] for field in fields(kind.plugin_type) if field.name in settings}
    for strategy, task, names, found in _train(kind, model, tasks, given, options):
        yield found | {"own": [store_of(strategy).values(task)[name] for name in names]}


def _train(kind, model, tasks, given, options):
    options |= {"train_mb_size": given.batch_size, "train_epochs": given.epochs, "pretrained": False}
    strategy = build(kind, model, lambda parameters: torch.optim.SGD(parameters, given.lr), **options)
    *names, head_weight, head_bias = dict(model.named_parameters())
    for task, experience in enumerate(stream(*(dataset(x, y, label) for label, (x, y) in enumerate(tasks)))):
        strategy.train(experience, shuffle=False)
        store = store_of(strategy)
        head = [store.values(task)[name] for name in (head_weight, head_bias)]
        yield strategy, task, names, {"weights": [store.shared[name] for name in names if store.shared], "head": head}
