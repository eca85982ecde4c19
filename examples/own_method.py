"""PackNet (Mallya and Lazebnik, 2018) as a method of your own, from public names only.

python examples/own_method.py
cd examples && avalanche-ext compare --strategies own_method.PackNet@keep=0.3 wsn
"""

from dataclasses import dataclass

import torch
from avalanche.models import MTSimpleMLP

from avalanche_ext import ContinualStrategy
from avalanche_ext.parts import CurrentTask, Part, Role
from avalanche_ext.plugins import MethodPlugin
from avalanche_ext.streams import permuted_digits


class Pruning(Part):
    """A task trains the free weights, keeps the largest of them halfway through, and reads all earlier tasks' too."""

    roles, treatment = (Role.LAYER, Role.MATRIX), "pruned"

    def __init__(self, keep: float) -> None:
        self.keep = keep

    def begin(self, task: CurrentTask) -> None:
        self.taken = {name: task.used(name) for name in task.names(*self.roles)}
        self.own = {name: ~taken for name, taken in self.taken.items()}

    def constrain_step(self, task: CurrentTask) -> None:
        for name, taken in self.taken.items():
            weight = task.tensors[name]
            if task.step == task.steps // 2 and not taken.all():
                self.own[name] &= weight.abs() >= weight[~taken].abs().quantile(1 - self.keep)
            weight.copy_(torch.where(taken, task.shared(name), weight * self.own[name]))

    def encode(self, task: CurrentTask) -> None:
        for name, own in self.own.items():
            task.keep_shared(name, torch.where(own, task.tensors[name], task.shared(name)))
        task.keep_masks({name: own | self.taken[name] for name, own in self.own.items()})


@dataclass(kw_only=True)
class PackNetPlugin(MethodPlugin):
    keep: float = 0.25  # the share of the free weights that a task takes

    def parts(self) -> list[Part]:
        return [Pruning(self.keep)]


class PackNet(ContinualStrategy):
    plugin_type = PackNetPlugin


if __name__ == "__main__":
    benchmark, model = permuted_digits(), MTSimpleMLP(input_size=64)
    strategy = PackNet(model=model, optimizer=torch.optim.Adam(model.parameters()), train_mb_size=64, train_epochs=6)
    strategy.train(benchmark.train_stream)
    strategy.eval(benchmark.test_stream)
    print(strategy.summary())
