"""The saved-state file: one safetensors file with a JSON tree inside. The package's docstring has its layout."""

import hashlib
import json
import math
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from avalanche_ext.errors import StateFileError
from avalanche_ext.files import replacing

FORMAT = 4
KIND = "avalanche-ext state"
BLANK_DIGEST = b"0" * 64
MAX_HEADER = 100_000_000  # safetensors' own limit
MAX_TREE = 2**28


def encoded(tree: Any, samples: Any = None) -> bytes:
    """The file with a blank checksum. `samples` is the checksum of its side file.

    Leaves of one type share one flat tensor, since an entry each would outweigh a small task.
    """
    leaves: dict[str, list[Tensor]] = {}
    sizes: dict[str, int] = {}
    places: dict[int, dict[str, Any]] = {}

    def describe(node: Any) -> Any:
        if isinstance(node, dict):
            return {"items": [[key, describe(value)] for key, value in node.items()]}
        if isinstance(node, list):
            return [describe(value) for value in node]
        if not isinstance(node, Tensor | bytes):
            return node
        if id(node) not in places:
            tensor = _as_tensor(node)
            key = str(tensor.dtype).removeprefix("torch.")
            place = [key, sizes.get(key, 0), list(tensor.shape)]
            places[id(node)] = {"tensor" if isinstance(node, Tensor) else "bytes": place}
            leaves.setdefault(key, []).append(tensor.reshape(-1))
            sizes[key] = sizes.get(key, 0) + tensor.numel()
        return places[id(node)]

    described = zlib.compress(json.dumps(describe(tree), separators=(",", ":")).encode())
    tensors = {"tree": _as_tensor(described), **{key: torch.cat(flat) for key, flat in leaves.items()}}
    metadata = {"kind": KIND, "format": str(FORMAT), "sha256": BLANK_DIGEST.decode()}
    return safetensors.torch.save(tensors, metadata | ({"samples": samples} if samples else {}))


def write_encoded(content: bytes, path: Path) -> None:
    digest_at = content.index(BLANK_DIGEST)
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(content)
        file.seek(digest_at)
        file.write(hashlib.sha256(content).hexdigest().encode())


def digest_in(path: Path, key: str = "sha256") -> str | None:
    """The checksum in a file's header, or that of its side file. None if there is no such file or checksum."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return (file.metadata() or {}).get(key)
    except (FileNotFoundError, safetensors.SafetensorError):
        return None


def load_tree(path: Path, device: torch.device) -> tuple[int, Any]:
    """The format and the tree. Nothing is read past the header until the size, version and checksum are right."""
    version = _verify(path)
    leaves: dict[str, Tensor | bytes] = {}
    with safetensors.safe_open(path, "pt") as file:
        stored = cache(file.get_tensor)

        def read(place: Any) -> Tensor:
            if version == 1:
                return file.get_tensor(place)
            key, start, shape = place
            return stored(key)[start : start + math.prod(shape)].reshape(shape)

        def build(node: Any) -> Any:
            if isinstance(node, list):
                return [build(value) for value in node]
            if not isinstance(node, dict):
                return node
            ((kind, content),) = node.items()
            if kind == "items":
                return {key: build(value) for key, value in content}
            if repr(node) not in leaves:
                tensor = read(content)
                leaves[repr(node)] = tensor.numpy().tobytes() if kind == "bytes" else tensor.to(device, copy=True)
            return leaves[repr(node)]

        text = file.get_tensor("tree").numpy().tobytes()
        return version, build(json.loads(text if version == 1 else zlib.decompressobj().decompress(text, MAX_TREE)))


def _verify(path: Path) -> int:
    size = path.stat().st_size
    with path.open("rb") as file:
        prefix = file.read(8)
        header_size = int.from_bytes(prefix, "little")
        if len(prefix) < 8 or header_size > min(size - 8, MAX_HEADER):
            raise StateFileError("it is cut short, or was not written by save(). Restore it from a copy")
        header = file.read(header_size)
        try:
            metadata = json.loads(header)["__metadata__"]
            kind, version, digest = metadata["kind"], int(metadata["format"]), metadata["sha256"].encode()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            kind = None
        if kind != KIND:
            raise StateFileError("it is damaged, or was not written by save(). Restore it from a copy")
        if version > FORMAT:
            raise StateFileError(f"it has the newer format {version}, and this release reads {FORMAT}. Upgrade")
        hashed = hashlib.sha256(prefix + header.replace(digest, BLANK_DIGEST, 1))
        while block := file.read(1 << 20):
            hashed.update(block)
    if hashed.hexdigest().encode() != digest:
        raise StateFileError("its checksum is wrong, so it was cut or altered. Restore it from a copy")
    return version


def _as_tensor(leaf: Tensor | bytes) -> Tensor:
    if isinstance(leaf, bytes):
        return torch.from_numpy(np.frombuffer(leaf, np.uint8).copy())
    return leaf.detach().cpu()
