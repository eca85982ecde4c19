"""What `protect` adds to a projection method: each later update also imitates the outputs on the protected inputs.

This is our addition, and approximate. The old outputs are stored beside their inputs, so no old model has to run, and
an error of one update does not become the next one's target.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.engine.host import Batch
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.errors import InputError
from avalanche_ext.inspection.classes import TargetForm
from avalanche_ext.inspection.nests import logits_of, map_tensors, row_count, tensors_in
from avalanche_ext.inspection.targets import Kind

# What is kept of each call of `protect`, and of each update.
MAX_SAMPLES, MAX_BYTES = 2000, 2**28
MAX_WIDTH, LIKELIEST = 2048, 256  # Of wider outputs, such as a vocabulary, only the likeliest are kept.
TEMPERATURE = 2

Kept = dict[str, Any]  # a "batch", and its "logits". Those may be the log-probabilities of some "columns" only.


class Imitation(Part):
    """`state["task"]` is the protected task, and `state["samples"][experience]` lists that experience's batches."""

    def __init__(self, weight: float) -> None:
        self.weight = weight

    @property
    def protected_task(self) -> int | None:
        return self.state.get("task")

    def release(self) -> None:
        self._kept: list[Kept] = []
        self._is_due = False

    def needs_our_loop(self, task: CurrentTask) -> str | None:
        return None

    def begin(self, task: CurrentTask) -> None:
        if task.label == self.protected_task and self.weight:
            self._kept = [kept for batches in self.state["samples"].values() for kept in batches]

    def before_step(self, task: CurrentTask) -> None:
        self._is_due = bool(self._kept) and task.batch is not None
        task.imitates |= self._is_due

    def shape_loss(self, task: CurrentTask) -> Tensor | None:
        return self.loss(task) if self._is_due else None

    def loss(self, task: CurrentTask) -> Tensor:
        """The distance from the old outputs, on one random batch of the protected inputs."""
        if not self._kept:
            return torch.zeros((), device=task.store.device)
        task.imitates = True
        kept = self._kept[int(torch.randint(len(self._kept), ()))]
        with _as_in_evaluation(task.tensors.modules.values()):
            logits = logits_of(task.passes.outputs(kept["batch"]))
        distances = _distances(logits, kept, task)
        counted = _real_positions(kept["batch"], distances.shape)
        return self.weight * (distances * counted).sum() / counted.sum().clamp(min=1)

    def after_storing(self, task: CurrentTask) -> None:
        if task.protects or task.label == self.protected_task:
            with private_randomness(task.store.device, "imitation", len(task.draft.finished.history)):
                samples = self.state.get("samples", {}) | {len(task.draft.finished.history): list(_keep(task))}
            self.state = {"task": task.label, "samples": samples}

    def forget(self, task: int) -> None:
        if task == self.protected_task:
            self.state = {}


def _keep(task: CurrentTask) -> Iterator[Kept]:
    """Batches of half the training's size, which cost a step half as much again."""
    trial, nbytes = task.trial(), 0
    size = max(1, task.data.largest_batch(with_gradients=True) // 2)
    for whole in task.data.batches_of(task.data.rare_classes_first(MAX_SAMPLES, shuffled=True), size, True):
        batch = map_tensors(whole[: 2 if task.passes.read_labels else 1], torch.clone)
        logits = logits_of(trial.run(batch)).float()
        if logits.isnan().any() or logits.isposinf().any():
            raise InputError("The model's outputs on these samples are not finite. Check the data for NaN.")
        kept: Kept = {"batch": [_plain(part) for part in batch], "logits": logits}
        if logits.dim() == 3 and logits.shape[-1] > MAX_WIDTH and hasattr(trial.tensors.model, "config"):
            likeliest = logits.log_softmax(-1).topk(LIKELIEST, sorted=False)
            kept |= {"logits": likeliest.values, "columns": likeliest.indices.int()}
        yield kept
        if (nbytes := nbytes + sum(tensor.nbytes for tensor in tensors_in(kept))) > MAX_BYTES:
            return


def _plain(nest: Any) -> Any:
    """A file holds dicts and lists, but no tuple and no tokenizer's own mapping."""
    if isinstance(nest, list | tuple):
        return list(map(_plain, nest))
    return {key: _plain(value) for key, value in nest.items()} if hasattr(nest, "items") else nest


def _distances(logits: Tensor, kept: Kept, task: CurrentTask) -> Tensor:
    """One for each sample, token or pixel: the KL divergence where outputs are classes, or else the squared error."""
    logits, old = logits.float(), kept["logits"]
    if "columns" in kept:  # All other columns count as one.
        new = logits.gather(-1, kept["columns"].long()) - logits.logsumexp(-1, keepdim=True)
        new_rest, old_rest = ((1 - each.exp().sum(-1)).clamp(min=1e-5) for each in (new, old))
        return (old.exp() * (old - new)).sum(-1) + old_rest * (old_rest / new_rest).log()
    if (axis := _class_axis(logits, task)) is None:
        return (logits - old).square().reshape(row_count(old), -1).mean(1)
    wanted = (old / TEMPERATURE).softmax(axis)
    new = (logits / TEMPERATURE).log_softmax(axis).narrow(axis, 0, old.shape[axis])  # New classes have no share.
    return TEMPERATURE**2 * (wanted.xlogy(wanted) - wanted * new.clamp(min=-1e9)).sum(axis)


def _class_axis(logits: Tensor, task: CurrentTask) -> int | None:
    """The update's own targets show whether the outputs are scores of classes that exclude one another."""
    targets, y = task.passes.targets, task.passes.example[1]
    is_binary = isinstance(targets.criterion, nn.BCEWithLogitsLoss | nn.BCELoss)
    if logits.dim() < 2 or is_binary or not targets.may_be_classified:
        return None
    if logits.dim() == 2:
        return 1 if logits.shape[1] > 1 and task.classes.form != TargetForm.OTHER else None
    if targets.kind(y) == Kind.REAL:
        return None
    is_torchs = logits.dim() > 3 or (isinstance(y, Tensor) and y.shape[1:] == logits.shape[2:] != logits.shape[1:2])
    return 1 if is_torchs and not (logits.dim() == 3 and hasattr(task.tensors.model, "config")) else -1


def _real_positions(batch: Batch, shape: torch.Size) -> Tensor:
    """False at a text's padding."""
    mask = batch[0].get("attention_mask") if isinstance(batch[0], dict) else None
    mask = batch[1] >= 0 if len(batch) > 1 and isinstance(batch[1], Tensor) else mask
    if mask is not None and mask.shape == shape:
        return mask != 0
    return torch.ones(shape, device=next(tensors_in(batch)).device)


@contextmanager
def _as_in_evaluation(modules: Any) -> Iterator[None]:
    """The old outputs had no dropout. `eval()` could merge an adapter, and cuDNN's RNNs have no gradient under it."""
    training = [module for module in modules if module.training and not isinstance(module, nn.RNNBase)]
    try:
        for module in training:
            vars(module)["training"] = False
        yield
    finally:
        for module in training:
            vars(module)["training"] = True
