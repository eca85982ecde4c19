"""Every pass of ours goes through here, and so through the strategy's own `forward` and `criterion`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avalanche_ext.compat.overrides import original
from avalanche_ext.inspection.nests import Nest, logits_of, row_count, take_rows
from avalanche_ext.training.host import Batch, Host
from avalanche_ext.training.loop import Loop
from avalanche_ext.training.outputs import for_criterion, loss_of
from avalanche_ext.training.runner import ModelRunner


def has_plain_criterion(strategy: Host) -> bool:
    """A `criterion` method of the user's gets the model's outputs as they are."""
    return getattr(original(strategy, "criterion"), "__func__", None) in (SupervisedTemplate.criterion, Loop.criterion)


class Caller:
    """Turns a batch of one task into outputs and a loss. The strategy's own batch and outputs stay as they are.

    A batch may be inputs alone. A `forward` of the user's then gets the other columns from `example`.
    """

    def __init__(self, strategy: Host, runner: ModelRunner, task: int, example: Batch | None = None) -> None:
        self.strategy, self.runner, self.task, self.example = strategy, runner, task, example
        self._forward = original(strategy, "forward")
        self.is_plain = getattr(self._forward, "__func__", None) in (SupervisedTemplate.forward, Loop.forward)
        self._has_plain_criterion = has_plain_criterion(strategy)
        self.has_own_loss = self._has_plain_criterion and strategy._criterion is None
        # Inputs to append to each pass, which saves a pass of their own, and their outputs.
        self.appended: Tensor | None = None
        self.appended_outputs: Tensor | None = None

    def outputs(self, batch: Batch) -> Nest:
        outputs = self._run(batch)
        return for_criterion(outputs, self.strategy._criterion) if self._has_plain_criterion else outputs

    def _run(self, batch: Batch) -> Nest:
        strategy, runner = self.strategy, self.runner
        if self.appended is not None:
            both = runner.run(strategy.model, torch.cat([batch[0], self.appended]), self.task)
            own, self.appended_outputs = logits_of(both).split([len(batch[0]), len(self.appended)])
            return own
        if self.is_plain:
            labels = batch[1] if self.has_own_loss and len(batch) > 1 else None
            return runner.run(strategy.model, batch[0], self.task, labels)
        kept = strategy.mbatch, runner.default_task, runner.as_task
        strategy.mbatch, runner.default_task = self._completed(batch), self.task
        runner.as_task = None if runner.as_task is None else self.task
        try:
            return self._forward()
        finally:
            strategy.mbatch, runner.default_task, runner.as_task = kept

    def loss(self, batch: Batch, outputs: Nest) -> Tensor:
        if self.has_own_loss:
            return loss_of(outputs)
        strategy, kept = self.strategy, (self.strategy.mbatch, self.strategy.mb_output)
        strategy.mbatch, strategy.mb_output = self._completed(batch), outputs
        try:
            return strategy.criterion()
        finally:
            strategy.mbatch, strategy.mb_output = kept

    @contextmanager
    def using(self, model: nn.Module) -> Iterator[None]:
        """Make a copy the strategy's model. Layers that a subclass holds in its own attributes follow."""
        attributes, live = vars(self.strategy), self.runner.heads.model
        kept = {key: value for key, value in attributes.items() if isinstance(value, nn.Module) and key != "_criterion"}
        names = {id(module): name for name, module in live.named_modules()} if len(kept) > 1 else {}
        layers = dict(model.named_modules()) if names else {}
        attributes.update(
            {key: layers.get(names.get(id(value), "?"), value) for key, value in kept.items()}, model=model
        )
        try:
            yield
        finally:
            attributes.update(kept)

    def _completed(self, batch: Batch) -> Batch:
        is_short = self.example is not None and len(batch) < len(self.example)
        if self.example is not None and is_short:
            rows = torch.arange(row_count(batch)) % row_count(self.example)
            batch = [*batch, *take_rows(self.example[len(batch) :], rows)]
        if (is_short or self.runner.as_task is not None) and self.runner.has_labels(batch):
            batch = [*batch[:-1], torch.full_like(batch[-1], self.task)]
        return batch
