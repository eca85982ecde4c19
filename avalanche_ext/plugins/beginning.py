"""What happens to the model before a task's parts take over."""

from collections.abc import Collection

from torch import Tensor, nn

from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.errors import UnsafeModelError
from avalanche_ext.inspection.attributes import Logits
from avalanche_ext.inspection.checks import check_copyable, check_model
from avalanche_ext.inspection.nests import logits_of, row_count, take_rows
from avalanche_ext.inspection.roles import Plan, Role, make_plan
from avalanche_ext.inspection.tensors import NamedTensors
from avalanche_ext.parts.task import CurrentTask
from avalanche_ext.parts.trial import Trial
from avalanche_ext.training.caller import Caller
from avalanche_ext.training.host import Batch
from avalanche_ext.training.samples import TaskData


def example_batch(caller: Caller, data: TaskData) -> Batch:
    """Two samples or, for a model that takes no other size, a training batch. `data` is told which."""
    heads, size = caller.runner.heads, caller.strategy.train_mb_size
    check_copyable(heads.tensors(caller.task))
    example = data.sample(2)
    if size == 1:
        return take_rows(example, slice(1))
    trial = Trial(heads.copy(caller.task, {}), caller, data)
    with private_randomness(caller.runner.device):
        try:
            if row_count(logits_of(trial.run(example))) >= row_count(example):
                return example
        except (RuntimeError, AssertionError, ValueError):
            pass
        data.fixed_size = size
        return data.split(example, size)[0]


def example_logits(caller: Caller, data: TaskData) -> Logits:
    def logits(model: nn.Module) -> Tensor:
        assert caller.example is not None
        mode = model.training
        trial = Trial(NamedTensors(model), Caller(caller.strategy, caller.runner, caller.task), data)
        model.train(mode)
        with private_randomness(caller.runner.device, "example"):
            return logits_of(trial.run(caller.example))

    return logits


def examine_model(caller: Caller, data: TaskData, trained: Collection[str], pretrained: bool | None) -> Plan:
    heads, logits = caller.runner.heads, example_logits(caller, data)
    live, copy = heads.tensors(caller.task), heads.copy(caller.task, {})
    check_model(live, lambda: heads.copy(caller.task, {}), logits)
    plan = make_plan(copy, lambda: logits(copy.model.eval()), list(filter(heads.in_head, live)), trained)
    return plan | {"initial": live.snapshot(), "pretrained": plan["pretrained"] if pretrained is None else pretrained}


def load_start(task: CurrentTask) -> None:
    """A returning task goes on from its own tensors. A new one gets the shared weights and an untrained head."""
    shared, tensors = task.store.shared, task.tensors
    if resized := [name for name in shared if name not in tensors or tensors[name].shape != shared[name].shape]:
        raise UnsafeModelError(
            f"{', '.join(resized)} changed shape, but earlier tasks share it. Let only Avalanche's classifiers "
            "grow, or use ONE."
        )
    if task.returning:
        task.inherit(task.label, [name for name in tensors if task.role(name) != Role.CLASSES])
    elif task.earlier:
        tensors.assign(shared)
        if not task.caller.runner.heads.multi_heads:
            tensors.assign({name: task.initial[name] for name in task.names(Role.HEAD)})
