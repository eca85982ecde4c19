"""Remove a finished task."""

from dataclasses import replace

from torch import nn

from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.inspection.roles import Plan
from avalanche_ext.parts.part import Part
from avalanche_ext.plugins.learner import Learner
from avalanche_ext.plugins.progress import show_latest_task, unused_head
from avalanche_ext.store.tasks import Store


def forget(learner: Learner, label: int) -> None:
    heads, before = learner.heads, learner.progress()
    finished = before.finished.without(label, _without(before.finished.store, label, before.plan))
    store = finished.store
    if heads.multi_heads or not heads.grows or not store.tasks:  # A single growing head owes its size to every task.
        finished.history = [visit for visit in finished.history if visit["task"] in store]
    learner.parts.run(Part.forget, label)
    heads.shrink()
    if before.plan is not None:
        heads.tensors(0).assign({name: v for name, v in before.plan["initial"].items() if not heads.in_head(name)})
    if label == 0 or not heads.multi_heads:  # The head that the model was built with may hold what the task learnt.
        with private_randomness(store.device, before.seed, "head", label):
            for name, module in heads.tensors(0).modules.items():
                if heads.in_head(f"{name}.") and isinstance(module, nn.Linear):
                    module.reset_parameters()
    head = unused_head(heads, finished) if label == 0 else before.unused_head
    progress = replace(before, finished=finished, parts=learner.parts.states() if store.tasks else {}, unused_head=head)
    learner.restore(progress)
    show_latest_task(heads, progress)
    store.drop_unused_values()


def _without(store: Store, label: int, plan: Plan | None) -> Store:
    """Shared weights that no other mask uses go back to their initial values."""
    store = store.without(label)
    if plan is None:
        return store
    used = {name: store.masks.union(name).to(store.device) for name in store.masks.shapes if name in store.shared}
    freed = {name: store.shared[name].where(mask, plan["initial"][name]) for name, mask in used.items()}
    return replace(store, shared=store.shared | freed)
