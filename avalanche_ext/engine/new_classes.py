"""The part that every method gets: it starts the head's rows for labels that a trained head does not know yet.

Beside trained rows, a random one is so far behind that a short task hardly learns its class. So the new rows are first
fitted by logistic regression on the head's inputs, with the known rows held still.
"""

from typing import Any

import torch
from torch import Tensor, nn

from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.inspection.capture import watching
from avalanche_ext.inspection.nests import logits_of
from avalanche_ext.inspection.roles import Role
from avalanche_ext.inspection.tensors import owner

SAMPLES, BATCH, MAX_STAND_INS = 1024, 256, 8192
BIAS_DEVIATION = 10
FITTING_STEPS = 60


class NewClasses(Part):
    """`state["means"][task][column]` is a class's mean input to the head. It stands in for the class's samples if the
    task is trained further without any, so that new classes do not take them over.
    """

    def choose_start(self, task: CurrentTask) -> None:
        known = task.known_columns
        new = sorted(set(range(len(task.classes.labels))) - set(known))
        if not (known and new and (head := linear_head(task)) and (seen := through_head(task, head))):
            return
        features, y = seen[0].cpu(), seen[2].cpu()
        means = _class_means(features, y)
        spread = features - torch.stack([means[column] for column in y.tolist()])
        absent = {at: mean for at, mean in self.state.get("means", {}).get(task.label, {}).items() if at not in means}
        count = max(1, min(len(spread) // len(means), MAX_STAND_INS // max(1, len(absent))))
        stand_ins = [mean.cpu() + spread[torch.randperm(len(spread))[:count]] for mean in absent.values()]
        features, y = (
            torch.cat([features, *stand_ins]),
            torch.cat([y, y.new_tensor([*absent]).repeat_interleave(count)]),
        )
        if set(y.tolist()) & set(known):  # With no old class to tell them from, the new ones would take every input.
            layer = task.tensors.modules[head]
            assert isinstance(layer, nn.Linear)
            for tensor, rows in zip(layer.parameters(), _fitted_rows(layer, known, new, features, y), strict=False):
                tensor.detach()[new] = task.passes.mean_over_processes(rows.to(tensor))

    def after_storing(self, task: CurrentTask) -> None:
        if (task.classes.labels or task.protects) and not task.is_routed and (head := linear_head(task)):
            with private_randomness(task.store.device):
                if seen := through_head(task, head):
                    means = self.state.setdefault("means", {})
                    means[task.label] = means.get(task.label, {}) | _class_means(seen[0], seen[2])

    def forget(self, task: int) -> None:
        self.state.get("means", {}).pop(task, None)


def _class_means(features: Tensor, y: Tensor) -> dict[int, Tensor]:
    return {column: features[y == column].mean(0) for column in y.unique().tolist()}


@torch.enable_grad()
def _fitted_rows(layer: nn.Linear, known: list[int], new: list[int], features: Tensor, y: Tensor) -> list[Tensor]:
    """The weights and biases of the columns `new`. Their prior is that they vary as the known rows do."""
    weight = layer.weight.detach()[known].float().cpu()
    bias = torch.zeros(len(known)) if layer.bias is None else layer.bias.detach()[known].float().cpu()
    centre, old_logits = features.mean(0), torch.addmm(bias, features, weight.T)
    places = torch.tensor([*known, *new]).argsort()[y]
    deviation = (weight - weight.mean(0) if len(known) > 1 else weight).square().mean().sqrt()
    offsets, shifts = (torch.zeros(len(new), size, requires_grad=True) for size in (weight.shape[1], 1))
    optimizer = torch.optim.LBFGS([offsets, shifts], max_iter=FITTING_STEPS, line_search_fn="strong_wolfe")

    def rows() -> list[Tensor]:
        own_bias = bias.mean() + shifts[:, 0] - deviation * offsets @ centre
        return [weight.mean(0) + deviation * offsets, own_bias * (layer.bias is not None)]

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = torch.cat([old_logits, nn.functional.linear(features, *rows())], 1)
        prior = offsets.square().sum() + (shifts / BIAS_DEVIATION).square().sum()
        (total := nn.functional.cross_entropy(logits, places, reduction="sum") + prior / 2).backward()
        return total.detach()

    optimizer.step(loss)
    return [fitted.detach() for fitted in rows()]


def linear_head(task: CurrentTask) -> str | None:
    """The name of the head, if it is one `nn.Linear` that trains, and the targets are class ids."""
    names, has_classes = task.names(Role.HEAD), task.protects or task.passes.targets.are_classes(task.passes.example[1])
    is_one_layer = has_classes and len(set(map(owner, names))) == 1 and set(names) <= task.trained
    return owner(names[0]) if is_one_layer and type(task.tensors.modules[owner(names[0])]) is nn.Linear else None


def through_head(task: CurrentTask, head: str) -> tuple[Tensor, Tensor, Tensor] | None:
    """Some samples' inputs to the head, their logits and their classes. None if the head's outputs are no logits.

    Protected samples have the classes that the model gives them.
    """
    trial, received, found = task.trial(), [], []
    layer: Any = trial.tensors.modules[head]
    with watching({head: layer}, lambda _, __, args, kwargs: received.append([*args, *kwargs.values()][0])):
        for batch in task.data.batches_of(task.data.rare_classes_first(SAMPLES), BATCH):
            received.clear()
            logits = logits_of(trial.run(batch))
            y: Tensor = logits.argmax(-1) if task.protects else batch[1]
            has_one_row_each = len(received) == 1 and received[0].shape[:-1] == y.shape
            if not has_one_row_each or logits.shape != (len(y), layer.out_features):
                return None
            counted = (y >= 0) & (y < logits.shape[1]) & task.passes.targets.counted(y)
            counted &= received[0].isfinite().all(1)
            found.append((received[0][counted].float(), logits[counted], y[counted]))
    features, logits, y = map(torch.cat, zip(*found, strict=True))
    return (features, logits, y) if len(y) and logits.shape[1] > 1 else None
