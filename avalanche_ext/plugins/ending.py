"""Turn the trained model into a finished task, and see that the earlier ones are as they were."""

import warnings
from dataclasses import replace

import torch

from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.inspection.attributes import Attributes, changed_attributes, plain_attributes, without_unread_tensors
from avalanche_ext.inspection.examples import form_of
from avalanche_ext.inspection.nests import logits_of, row_count, tensors_in
from avalanche_ext.parts.task import CurrentTask
from avalanche_ext.plugins.beginning import example_logits
from avalanche_ext.serving.finished import FinishedTasks, Outline, Visit

DEAD_CHECK_SAMPLES = 16


def with_task(task: CurrentTask, visit: Visit, as_built: Attributes, others_moved: bool) -> FinishedTasks:
    """The finished tasks with this one among them. The live model is left on it, exactly as stored."""
    before, store, heads = task.finished, task.encoded(), task.caller.runner.heads
    heads.tensors(task.label).assign(store.values(task.label))
    model = heads.outline(task.label)
    outside_heads = {name: found for name, found in plain_attributes(model).items() if not heads.in_head(f"{name}.")}
    changed = without_unread_tensors(
        changed_attributes(as_built, outside_heads),
        lambda: heads.copy(task.label, {}),
        example_logits(task.caller, task.data),
    )
    first = dict(before.attributes)
    for name in changed.keys() & as_built.keys():
        first[name] = first.get(name, {}) | {
            key: value for key, value in as_built[name].items() if key in changed[name]
        }
    assert task.caller.example is not None
    return replace(
        before,
        store=store,
        outlines={**before.outlines, task.label: Outline(model, form_of(task.caller.example[0]), changed)},
        history=[*before.history, visit],
        attributes=first,
        fingerprints={} if others_moved else {t: kept for t, kept in before.fingerprints.items() if t != task.label},
    )


def check_earlier_tasks(before: FinishedTasks, after: FinishedTasks, task: int, others_moved: bool) -> None:
    """The latest one and, where weights are shared, one more in turn. Any other is checked when it is next used."""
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
