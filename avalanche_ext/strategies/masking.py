from avalanche_ext.core.plan import Policy, Role
from avalanche_ext.core.tree import stored_bytes
from avalanche_ext.errors import InputError
from avalanche_ext.strategies.base import ContinualStrategy


class MaskingStrategy(ContinualStrategy):
    """A strategy whose tasks read one set of weights through their own masks."""

    policies = {Role.LAYER: Policy.MASKED, Role.MATRIX: Policy.MASKED}

    def capacity(self) -> float:
        """OSN's CAP, (1 - S) + (1 - α)N / 32: the weights in use and the coded masks, over all float32 weights."""
        used = [self.memory.used(name) for name in self.memory.masked_names()]
        if not used:
            raise InputError("No task has a mask yet. Call capacity() after train().")
        weights = sum(mask.numel() for mask in used)
        return (sum(int(mask.sum()) for mask in used) + stored_bytes(self.memory.state["masks"]) / 4) / weights
