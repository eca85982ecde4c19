"""Gives the model's last layer one output for each of a task's own classes. Avalanche's heads grow by themselves."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.engine.samples import TaskData
from avalanche_ext.engine.trial import Passes, Trial
from avalanche_ext.errors import refusal_of
from avalanche_ext.inspection.heads import Heads, name_classes
from avalanche_ext.inspection.nests import logits_of
from avalanche_ext.inspection.roles import Plan, Role
from avalanche_ext.inspection.targets import Targets
from avalanche_ext.inspection.tensors import NamedTensors, owner


def head_weight(heads: Heads, plan: Plan | None) -> str | None:
    """The name of the head's weight, if the head is one `nn.Linear`."""
    if plan is None or heads.grows:
        return None
    weights = [name for name, role in plan["roles"].items() if role == Role.HEAD and name.endswith("weight")]
    is_linear = len(weights) == 1 and type(heads.tensors(0).modules.get(owner(weights[0]))) is nn.Linear
    return weights[0] if is_linear else None


def has_one_output(heads: Heads, plan: Plan | None) -> bool:
    """One output is a score, as in regression or multiple choice. Before the first task, the last layer must tell."""
    if plan is not None and (weight := head_weight(heads, plan)):
        return len(plan["initial"][weight]) == 1
    return _last_layer_outputs(heads) == 1


def _last_layer_outputs(heads: Heads) -> int:
    """0 if the head grows by itself, or the model has no linear layer."""
    layers = [layer for layer in heads.model.modules() if isinstance(layer, nn.Linear)]
    return layers[-1].out_features if layers and not heads.grows else 0


@torch.no_grad()
def outputs_are_embeddings(heads: Heads, targets: Targets, device: torch.device) -> bool:
    """Whether a loss of the user's own only asks which samples share a label, as a contrastive one does. Such a loss
    stays the same when two labels swap.
    """
    if targets.may_be_classified or (width := _last_layer_outputs(heads)) < 2:
        return False
    losses: list[float] = []

    def try_both() -> None:
        with private_randomness(device, "embeddings"):
            outputs, y = torch.randn(8, width, device=device), torch.arange(8, device=device) % 2
            criteria: list[Any] = [copy.deepcopy(targets.criterion) for _ in range(2)]  # It may keep what it sees.
            losses.extend(float(loss(outputs, labels)) for loss, labels in zip(criteria, (y, 1 - y), strict=True))

    return refusal_of(try_both) is None and math.isclose(*losses, rel_tol=1e-5)


def decides_the_logits(heads: Heads, weight: str, passes: Passes, data: TaskData) -> bool:
    """Whether a row more in this layer gives a logit more. It does not if other layers follow, or add to it."""
    model, shapes = heads.copy(passes.task, {}), []
    resize(model, weight, range(rows := len(model[weight]) + 1))
    trial = Trial(NamedTensors(model.model), passes, data)
    refusal_of(lambda: shapes.append(logits_of(trial.run(passes.example)).shape[1:]))
    return shapes == [(rows,)]


def resize(model: NamedTensors, weight: str, classes: Sequence[object]) -> None:
    """Gives the layer new, untrained parameters with a row per class."""
    layer: Any = model.modules[owner(weight)]
    fresh = nn.Linear(layer.in_features, len(classes), layer.bias is not None)
    fresh.to(layer.weight.device, layer.weight.dtype)
    layer.weight, layer.bias, layer.out_features = fresh.weight, fresh.bias, len(classes)
    name_classes(model.model, classes)
