"""Lossless coding of masks and of rounded changes, with zlib's Huffman coder."""

import math
import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from avalanche_ext.errors import StateFileError

TASKS_PER_SYMBOL = 8
MAX_RATIO = 1032  # Deflate cannot pack more symbols than this into a byte.


def encode(symbols: Tensor) -> bytes:
    """Huffman-code one-byte symbols. A Huffman code spends a bit even on a certain symbol, so runs are tried too."""
    raw = symbols.reshape(-1).cpu().numpy().tobytes()
    coded = _deflate(raw, zlib.Z_HUFFMAN_ONLY)
    return min(coded, _deflate(raw, zlib.Z_RLE), key=len) if 4 * len(coded) < len(raw) else coded


def decode(coded: bytes, count: int) -> Tensor:
    """Exactly `count` uint8 symbols. Never inflates more than that, whatever `coded` holds."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        raw = inflater.decompress(coded, count + 1)
    except zlib.error as error:
        raise StateFileError(f"a coded block is damaged ({error})") from None
    if len(raw) != count or not inflater.eof:
        raise StateFileError(f"a coded block does not hold the {count} values of its layer")
    return torch.from_numpy(np.frombuffer(raw, np.uint8).copy())


def encode_masks(masks: Sequence[Tensor]) -> bytes:
    """Up to eight tasks' masks of one layer. One weight's bits stay in one symbol, so shared weights cost less."""
    bits = torch.stack([mask.reshape(-1) for mask in masks], dim=1).cpu().numpy()
    weights_per_symbol = TASKS_PER_SYMBOL // len(masks)
    bits = np.pad(bits, ((0, -len(bits) % weights_per_symbol), (0, 0))).reshape(-1, weights_per_symbol * len(masks))
    return encode(torch.from_numpy(np.packbits(bits, axis=1, bitorder="little")))


def decode_masks(coded: bytes, tasks: int, shape: Sequence[int], wanted: Sequence[int]) -> list[Tensor]:
    """The masks at positions `wanted`, out of the `tasks` that were coded together."""
    weights, weights_per_symbol = math.prod(shape), TASKS_PER_SYMBOL // tasks
    symbols = decode(coded, math.ceil(weights / weights_per_symbol)).numpy()

    def mask(position: int) -> Tensor:
        bits = [symbols & (1 << (position + tasks * i)) != 0 for i in range(weights_per_symbol)]
        return torch.from_numpy(np.stack(bits, axis=1).reshape(-1)[:weights]).reshape(tuple(shape))

    return [mask(position) for position in wanted]


def _deflate(raw: bytes, strategy: int) -> bytes:
    coder = zlib.compressobj(wbits=-zlib.MAX_WBITS, memLevel=9, strategy=strategy)
    return coder.compress(raw) + coder.flush()
