"""What the engine finds out by running copies of the model, before a task and after it."""

import warnings
from collections.abc import Collection

import torch
from torch import Tensor, nn

from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.datasets.experiences import classes_of
from avalanche_ext.engine.host import Batch
from avalanche_ext.engine.samples import TaskData
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.engine.trial import Passes, Trial
from avalanche_ext.errors import InputError, is_machine_failure, refusal_of
from avalanche_ext.inspection.attributes import (
    Attributes,
    Logits,
    changed_attributes,
    plain_attributes,
    without_unread_tensors,
)
from avalanche_ext.inspection.checks import check_copyable, check_model
from avalanche_ext.inspection.classes import TargetForm
from avalanche_ext.inspection.heads import Heads, class_names
from avalanche_ext.inspection.nests import Nest, logits_of, map_tensors, row_count, take_rows, tensors_in
from avalanche_ext.inspection.roles import Plan, make_plan
from avalanche_ext.inspection.tensors import NamedTensors
from avalanche_ext.serving.fingerprints import form_of
from avalanche_ext.serving.finished import FinishedTasks, Outline

DEAD_CHECK_SAMPLES, FORM_SAMPLES = 16, 64


def example_batch(heads: Heads, passes: Passes, data: TaskData, has_own_classes: bool, is_known: bool) -> Batch:
    """Two samples or, for a model that takes no other size, a training batch. `data` is told which.

    If the model `is_known` to work, an error is put down to the samples.
    """
    check_copyable(heads.tensors(passes.task))
    example, size = data.sample(2), data.largest_batch(with_gradients=True)
    if data.has_targets and not any(True for _ in tensors_in(example[1])) and passes.targets.need_tensors:
        raise InputError(
            f"The targets are no numbers, but such as {example[1][0]!r}. Number the classes from 0, in the dataset or "
            "in its collator."
        )
    if has_own_classes:  # The head may not have been sized to them yet, but any head has a class 0.
        example[1] = map_tensors(example[1], torch.zeros_like)
    trial, rows = Trial(heads.copy(passes.task, {}), passes, data), []
    if size == 1:
        example = take_rows(example, slice(1))
    else:
        with private_randomness(data.device):
            refusal_of(lambda: rows.append(row_count(logits_of(trial.run(example)))))
        if rows and rows[0] >= row_count(example):
            return example
        data.fixed_size = size
        example = data.split(example, size)[0]
    try:
        with private_randomness(data.device):
            trial.run(example)
    except Exception as error:
        if not is_machine_failure(error) and (is_known or _advice_on_inputs(example[0], heads.model)):
            raise unfit_inputs(example[0], heads.model, error) from error
        error.add_note(
            "This happened as the method ran the model on a sample of the task, as evaluation would. If a plugin "
            "prepares the batches for training, have it do the same in before_eval_forward."
        )
        raise
    return example


def unfit_inputs(x: Nest, model: nn.Module, error: Exception) -> InputError:
    shapes = ", ".join(str(tuple(tensor.shape[1:])) for tensor in tensors_in(x))
    advice = _advice_on_inputs(x, model) or f"A sample has the shape {shapes}. Give samples as the model takes them."
    return InputError(f"The model cannot take this task's inputs ({error}). {advice}")


def _advice_on_inputs(x: Nest, model: nn.Module) -> str | None:
    """Collating keeps NumPy's float64, and turns Python lists into one tensor for each position."""
    if isinstance(x, list) and all(isinstance(part, Tensor) and part.dim() == 1 for part in x):
        return "If a sample's input is a Python list, make it a tensor with torch.tensor(x)."
    has_doubles = any(tensor.dtype == torch.float64 for tensor in tensors_in(x))
    if has_doubles and all(parameter.dtype != torch.float64 for parameter in model.parameters()):
        return "They are float64, and the model is not. Convert them with torch.as_tensor(x, dtype=torch.float32)."
    return None


def form_of_targets(passes: Passes, data: TaskData) -> TargetForm:
    if passes.targets.are_classes(y := passes.example[1]):
        return TargetForm.IDS
    with private_randomness(data.device):  # Two rows of several labels each may be one-hot by chance.
        is_soft = passes.targets.are_soft(y) and passes.targets.are_soft(data.sample(FORM_SAMPLES)[1])
    return TargetForm.SOFT if is_soft else TargetForm.OTHER


def check_classes(task: CurrentTask) -> None:
    """Refuses a class that the head lacks, if the dataset lists its classes. On a GPU it would end the process."""
    targets, dataset = task.passes.targets, task.data.dataset
    if hasattr(dataset, "targets") and targets.are_classes(task.passes.example[1]) and task.passes.are_direct:
        with private_randomness(task.store.device):
            listed = classes_of(dataset)
            listed = listed.where(targets.counted(listed), 0)
            batch = next(task.data.batches_of(torch.stack([listed.argmin(), listed.argmax()]), 2))
            targets.require_outputs_for(batch[1], task.trial().run(batch[:1]))


def examine_model(heads: Heads, passes: Passes, data: TaskData, trained: Collection[str]) -> Plan:
    """Refuses a model whose tasks could not be kept apart, and gives each of its tensors a role."""
    live = heads.tensors(passes.task)
    check_model(live, lambda: heads.copy(passes.task, {}), _example_logits(passes, data))
    return _plan(heads, passes, data, trained) | {"initial": live.snapshot(), "classes": class_names(heads.model)}


def roles_of(heads: Heads, task: CurrentTask, trained: Collection[str]) -> dict[str, str]:
    return _plan(heads, task.passes, task.data, trained)["roles"]


def _plan(heads: Heads, passes: Passes, data: TaskData, trained: Collection[str]) -> Plan:
    logits, copy = _example_logits(passes, data), heads.copy(passes.task, {})
    return make_plan(copy, lambda: logits(copy.model.eval()), list(filter(heads.in_head, copy)), trained)


def outline_of(task: CurrentTask, heads: Heads, as_built: Attributes) -> Outline:
    """The task's model without its weights, and the attributes in which it differs from the model as built."""
    model = heads.outline(task.label)
    outside_heads = {name: found for name, found in plain_attributes(model).items() if not heads.in_head(f"{name}.")}
    changed = changed_attributes(as_built, outside_heads)
    read = without_unread_tensors(changed, lambda: heads.copy(task.label, {}), _example_logits(task.passes, task.data))
    return Outline(model, form_of(task.passes.example[0]), read, classes=task.classes)


def check_earlier_tasks(before: FinishedTasks, after: FinishedTasks, task: int, others_moved: bool) -> None:
    """Checks the latest task and, where weights are shared, one more in turn. The rest are checked when next used."""
    others = [other for other in before.store.labels if other != task]
    in_turn = [others[len(after.history) % len(others)]] if others and after.store.shared and not others_moved else []
    for other in dict.fromkeys(others[-1:] + in_turn):
        (before if others_moved else after).verify(other)


def warn_if_dead(task: CurrentTask) -> None:
    """Once all of a layer's ReLUs are off, no gradient can revive them, and the finite loss raises no error."""
    with private_randomness(task.store.device):
        batch = task.data.sample(DEAD_CHECK_SAMPLES)
        logits = logits_of(task.trial().outputs(batch))
    if any(bool((y != y[:1]).any()) for y in tensors_in(batch[1])) and torch.allclose(logits, logits[:1]):
        warnings.warn(
            f"Task {task.key} ended with the same output for {row_count(batch)} random samples, so it predicts at "
            "chance. Unless its inputs are all alike, a layer's units have died. Lower the learning rate (with masks, "
            "`score_lr` too), or add normalisation layers.",
            stacklevel=2,
        )


def _example_logits(passes: Passes, data: TaskData) -> Logits:
    def logits(model: nn.Module) -> Tensor:
        mode = model.training
        trial = Trial(NamedTensors(model), passes, data)
        model.train(mode)
        with private_randomness(data.device, "example"):
            return logits_of(trial.run(passes.example))

    return logits
