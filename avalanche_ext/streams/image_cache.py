"""Decoded images, kept for the datasets that were read last."""

import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MAX_BYTES = 512 * 2**20


class _Block:
    """Mapped memory costs nothing until it is written to, and a loader's forked workers write to the same."""

    def __init__(self, rows: int, size: int, dtype: torch.dtype) -> None:
        self.row_bytes = 3 * size * size * dtype.itemsize
        rows = max(1, min(rows, MAX_BYTES // self.row_bytes))
        memory = torch.frombuffer(mmap.mmap(-1, rows * (1 + self.row_bytes)), dtype=torch.uint8)
        self.pixels, self.is_decoded = memory[:-rows].view(dtype).view(rows, 3, size, size), memory[-rows:]

    @property
    def nbytes(self) -> int:
        return int(self.is_decoded.count_nonzero()) * self.row_bytes


class DecodedImages:
    """One for a whole benchmark. What does not fit in MAX_BYTES is decoded again at each use."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._blocks: dict[object, _Block] = {}  # by dataset, the one read last at the end

    def __reduce__(self) -> tuple[Any, ...]:
        return DecodedImages, (self.size,)

    def read(
        self, dataset: object, rows: int, indices: Tensor, decode: Callable[[int], Tensor], dtype: torch.dtype
    ) -> Tensor:
        """`decode(index)` gives an image of the `dataset`, which has that many `rows`."""
        block = self._blocks.pop(dataset) if dataset in self._blocks else _Block(rows, self.size, dtype)
        self._blocks[dataset] = block
        fits, places = indices < len(block.pixels), indices.clamp(max=len(block.pixels) - 1)
        # Before the pixels are read, since another worker may be writing them.
        missing = (~fits | (block.is_decoded[places] == 0)).nonzero().flatten().tolist()
        images = block.pixels[places]
        for at in missing:
            images[at] = decode(index := int(indices[at]))
            if fits[at]:
                block.pixels[index], block.is_decoded[index] = images[at], 1
        if missing:
            self._evict()
        return images

    def _evict(self) -> None:
        kept = 0
        for dataset, block in reversed(list(self._blocks.items())):
            kept += block.nbytes
            if kept > MAX_BYTES:
                self._blocks.pop(dataset, None)
