from avalanche_ext.core.plan import Policy, Role
from avalanche_ext.core.tree import stored_bytes
from avalanche_ext.errors import InputError
from avalanche_ext.plugins.base import find_plugin
from avalanche_ext.plugins.subnetworks import Subnetworks
from avalanche_ext.strategies.base import ContinualStrategy


class MaskingStrategy(ContinualStrategy):
    """A strategy whose tasks read one set of weights through their own masks."""

    policies = {Role.LAYER: Policy.MASKED, Role.MATRIX: Policy.MASKED}

    def capacity(self) -> float:
        """OSN's CAP, (1 - S) + (1 - α)N / 32: the frozen weights and the coded masks, over all float32 weights.

        As in its Table 3, shared weights count as free. So CAP is no measure of storage: see `inference_bytes`.
        """
        used = {name: self.memory.used(name) for name in self.memory.masked_names()}
        if not used:
            raise InputError("No task has a mask yet. Call capacity() after train().")
        subnetworks = find_plugin(self.method_plugins, Subnetworks)
        frozen = sum(subnetworks.frozen_count(name, mask) for name, mask in used.items())
        weights = sum(mask.numel() for mask in used.values())
        return (frozen + stored_bytes(self.memory.state["masks"]) / 4) / weights
