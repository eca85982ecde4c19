"""The table of `summary()`."""

from avalanche_ext.errors import InputError
from avalanche_ext.inspection.roles import Role
from avalanche_ext.plugins.learner import Learner


def summary(learner: Learner | None, fullness: dict[str, float]) -> str:
    if learner is None or learner.plan is None or not (labels := learner.finished.store.labels):
        raise InputError("The model is examined on the first task's data. Call summary() after train().")
    rows = [("tensor", "shape", "role", "policy", "full")]
    for name, tensor in learner.finished.outlines[labels[-1]].model.items():
        role = Role(learner.plan["roles"].get(name, Role.OTHER))
        is_head_vector = role == Role.HEAD and tensor.dim() < 2
        policy = ", ".join(part.treatment for part in learner.parts if role in part.roles and not is_head_vector)
        full = f"{fullness[name]:.0%}" if name in fullness else ""
        rows.append((name, "x".join(map(str, tensor.shape)), role, policy or "per task", full))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    kind = "pretrained" if learner.plan["pretrained"] else "random"
    lines.append(f"Tasks: {len(labels)}. The initial weights are taken as {kind}.")
    if learner.reads_whole_batches is not None:
        how = "in whole batches" if learner.reads_whole_batches else "sample by sample"
        lines.append(f"The last task was read {how}.")
    return "\n".join(lines)
