"""Training on several processes. Each takes its share of every step, and does all other work alike."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from avalanche_ext.core.devices import uploaded
from avalanche_ext.core.seeding import seed_globals
from avalanche_ext.errors import UnsafeModelError


class Ranks:
    """The processes of a model in DistributedDataParallel. Any other model has one."""

    def __init__(self, model: nn.Module) -> None:
        model = model.get_submodule("_orig_mod") if "_orig_mod" in model._modules else model
        self._model = model if isinstance(model, DistributedDataParallel) else None
        self._group = self._model.process_group if self._model else None
        self.rank, self.count = (self._group.rank(), self._group.size()) if self._group else (0, 1)

    def first_ranks(self, value: Any, device: torch.device) -> Any:
        """What the first process has for `value`."""
        held = [value]
        if self._group is not None and self.count > 1:
            distributed.broadcast_object_list(held, distributed.get_global_rank(self._group, 0), self._group, device)
        return held[0]

    @contextmanager
    def own_exchange(self) -> Iterator[None]:
        """The wrapper's own misses heads that grow later, and would also average OSN's uphill pass."""
        if self._model is None or self.count == 1:
            yield
            return
        with self._model.no_sync():
            yield

    @contextmanager
    def epoch(self, device: torch.device) -> Iterator[None]:
        """Dropout and augmentation differ between the ranks. Afterwards their generators and buffers agree again."""
        if self._model is None or self.count == 1:
            yield
            return
        seed = int(torch.randint(2**31, ()))
        seed_globals(device, seed, self.rank)
        yield
        seed_globals(device, seed)
        for buffer in self._model.buffers():
            self._broadcast(buffer)

    def mean(self, value: Tensor) -> Tensor:
        if self.count > 1:
            value = value / self.count
            distributed.all_reduce(value, group=self._group)
        return value

    def average_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        """In one exchange. A parameter that no rank has used keeps no gradient."""
        if self.count == 1:
            return
        weights = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        own = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in weights]
        used = uploaded(torch.tensor([p.grad is not None for p in weights], dtype=own[0].dtype), own[0].device)
        flat = self.mean(torch.cat([*(gradient.flatten() for gradient in own), used]))
        *means, used = flat.split([*(p.numel() for p in weights), len(weights)])
        # Only a parameter without a gradient here needs the other ranks' word, and reading that waits for a GPU.
        are_used = used.tolist() if any(p.grad is None for p in weights) else [True] * len(weights)
        for weight, gradient, mean, is_used in zip(weights, own, means, are_used, strict=True):
            if is_used:
                gradient.copy_(mean.view(weight.shape))
                weight.grad = gradient.to_sparse(1) if weight.grad is not None and weight.grad.is_sparse else gradient

    def require_equal(self, moment: str, tensors: Iterable[Tensor]) -> None:
        if self.count == 1:
            return
        own = torch.stack([tensor.detach().float().nan_to_num(0, 0, 0).sum() for tensor in tensors])
        self._broadcast(first := own.clone())
        if self.mean((own != first).any().float()):
            raise UnsafeModelError(
                f"The processes' weights differ at {moment}. Give every process the same whole data and the same "
                "kind of device, turn torch.backends.cudnn.benchmark off, and let no plugin act on one rank's loss."
            )

    def _broadcast(self, tensor: Tensor) -> None:
        if self._group is not None and self.count > 1:
            distributed.broadcast(tensor, distributed.get_global_rank(self._group, 0), self._group)
