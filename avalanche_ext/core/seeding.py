"""Random streams that depend on a seed and a purpose, not on what ran before."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*keys: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(keys).encode()).digest()[:4], "little")


def generator(*keys: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*keys))


def seed_globals(device: torch.device, *keys: object) -> None:
    """Seed the generators that dropout, layer initialisation and augmentation draw from."""
    seed = derive_seed(*keys)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@contextmanager
def private_randomness(device: torch.device, *keys: object) -> Iterator[None]:
    """Put the global generators back afterwards. With `keys`, seed them first."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [device] if device.type in ("cuda", "mps") else []
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        try:
            if keys:
                seed_globals(device, *keys)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
