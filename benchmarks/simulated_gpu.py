"""Count operations and waits on the tests' simulated GPU. A small model on a real one is bound by these two.

The reduced ResNet-18 learns a third task under Adam. Nothing is timed, so the machine need not be idle.
"""

import argparse
import importlib
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
simulated = importlib.import_module("tests.gpu.simulated")  # before avalanche_ext, which it recompiles

from avalanche.core import SupervisedPlugin  # noqa: E402
from recording import record, show  # noqa: E402

from avalanche_ext import GPM, ONE, OSN, STIL, WSN, OSNPlus, STILPlus, models  # noqa: E402
from avalanche_ext.streams.tasks import Images, Task, make_benchmark  # noqa: E402

KINDS = {kind.__name__: kind for kind in (STIL, OSN, STILPlus, OSNPlus, GPM, WSN, ONE)}
SHAPE, BATCH, SAMPLES, EPOCHS = (3, 16, 16), 8, 128, 4
STEPS = EPOCHS * SAMPLES // BATCH


class CountsInSteps(SupervisedPlugin):
    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.counts: Counter[Any] = Counter()

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self._before = simulated.counts.copy()

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self.counts += simulated.counts - self._before


def network() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = models.reduced_resnet18(SHAPE, 10, 0.4).to(simulated.NAME)
    return model, torch.optim.Adam(model.parameters(), foreach=True)  # On CUDA that is the default.


def tasks() -> list[Images]:
    y, draws = torch.arange(SAMPLES) % 10, torch.Generator().manual_seed(0)
    return [Images(torch.randn(10, *SHAPE, generator=draws)[y] + torch.randn(SAMPLES, *SHAPE), y) for _ in range(3)]


def plain_operations() -> float:
    (model, optimizer), (x, y) = network(), tasks()[0].fetch(torch.arange(BATCH))
    for _ in range(2):  # The first step also makes the optimizer's state.
        simulated.counts.clear()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x.to(simulated.NAME)), y.to(simulated.NAME)).backward()
        optimizer.step()
    return simulated.total("op")


def counted(name: str, dtype: torch.dtype) -> tuple[Counter[Any], Counter[Any]]:
    """The third task's counts inside its steps, and outside them."""
    (model, optimizer), in_steps = network(), CountsInSteps()
    options = {"train_mb_size": BATCH, "eval_mb_size": 64, "device": simulated.NAME, "evaluator": None, "seed": 0}
    strategy = KINDS[name](model=model, optimizer=optimizer, plugins=[in_steps], **options)
    for task, experience in enumerate(make_benchmark([Task(part, part) for part in tasks()]).train_stream):
        strategy.train_epochs = EPOCHS if task == 2 else 1
        simulated.counts.clear()
        with torch.autocast(simulated.NAME, dtype, enabled=dtype != torch.float32):
            strategy.train(experience)
    return in_steps.counts, simulated.counts - in_steps.counts


def total(counts: Counter[Any], kind: str) -> int:
    return sum(count for key, count in counts.items() if key[0] == kind)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    plain, rows = plain_operations(), []
    for name in KINDS:
        (in_steps, outside), (in_half_steps, _) = counted(name, torch.float32), counted(name, torch.float16)
        row = {"Strategy": name, "Operations per step / plain loop": round(total(in_steps, "op") / STEPS / plain, 2)}
        row["Waits per step"] = round(total(in_steps, "wait") / STEPS, 2)
        row["Waits per step, float16"] = round(total(in_half_steps, "wait") / STEPS, 2)
        rows.append(show(row | {"Waits at a task's start and end": total(outside, "wait")}))
    record("simulated-gpu", rows, seeds=[0], plain_operations=plain)


if __name__ == "__main__":
    main()
