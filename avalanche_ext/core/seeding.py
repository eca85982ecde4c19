"""Random streams that depend on a seed and a purpose, not on what ran before."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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


def random_state(device: torch.device) -> tuple[Any, ...]:
    """Of all the generators that `seed_globals` seeds."""
    on_device = torch.get_device_module(device).get_rng_state(device) if device.type in ("cuda", "mps") else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), on_device


def set_random_state(device: torch.device, state: tuple[Any, ...]) -> None:
    of_python, of_numpy, of_torch, on_device = state
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    torch.set_rng_state(of_torch)
    if on_device is not None:
        torch.get_device_module(device).set_rng_state(on_device, device)


@contextmanager
def private_randomness(device: torch.device, *keys: object) -> Iterator[None]:
    """Put the global generators back afterwards. With `keys`, seed them first."""
    state = random_state(device)
    try:
        if keys:
            seed_globals(device, *keys)
        yield
    finally:
        set_random_state(device, state)
