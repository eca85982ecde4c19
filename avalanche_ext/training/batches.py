"""Fetch whole batches from an AvalancheDataset, which costs more per sample than a small model does.

A dataset is a tree of subsets, concatenations and transforms. It is read in batches only if every leaf and every
transform is of an exact type known to give the same values that way. Anything else is read sample by sample.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks.classic.cmnist import PixelsPermutation
from avalanche.benchmarks.datasets.external_datasets.mnist import TensorMNIST
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.benchmarks.utils.classification_dataset import lookup
from avalanche.benchmarks.utils.data import _FlatDataWithTransform
from avalanche.benchmarks.utils.flat_data import ConstantSequence, FlatData, LazyIndices, LazyRange
from avalanche.benchmarks.utils.transforms import TupleTransform
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate
from torchvision import transforms

from avalanche_ext.training.collating import collate

Fetch = Callable[[Tensor], list[Tensor]]

BLOCK_BYTES = 2**20


class WholeBatchDataset(torch.utils.data.Dataset):
    """A dataset of ours that defines its samples by the batch."""

    def fetch(self, indices: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        x, y = self.fetch(torch.tensor([index]))
        return x[0], int(y)


class _PerSampleOnly(Exception):
    pass


def batch_fetcher(dataset: AvalancheDataset) -> Fetch | None:
    """`fetch(indices)` that equals collating those samples, or None where that cannot be shown."""
    if type(dataset).__getitem__ is not AvalancheDataset.__getitem__ or dataset.collate_fn is not default_collate:
        return None
    try:
        parts = [_compile(dataset._flat_data, dataset._flat_data._transform_groups.current_group)]
        parts += [_compile(a.data, None) for a in dataset._data_attributes.values() if a.use_in_getitem]

        def fetch(indices: Tensor) -> list[Tensor]:
            return [column for part in parts for column in part(indices)]

        # The known types are right only for the inputs they expect, such as Normalize for images.
        ends = [0, len(dataset) - 1]
        pairs = zip(fetch(torch.tensor(ends)), default_collate([dataset[i] for i in ends]), strict=True)
        return fetch if all(a.dtype == b.dtype and torch.equal(a, b) for a, b in pairs) else None
    except (_PerSampleOnly, RuntimeError, TypeError, ValueError, IndexError):
        return None


def attribute_values(attribute: Any) -> Tensor:
    """All of a DataAttribute of whole numbers, such as the task labels."""
    try:
        return _compile(attribute.data, None)(torch.arange(len(attribute)))[0]
    except _PerSampleOnly:
        return torch.tensor([int(value) for value in attribute])


def read(dataset: AvalancheDataset, indices: Tensor, batch_size: int) -> Iterator[Sequence[Tensor]]:
    return read_rows(dataset, indices.split(batch_size))


def read_rows(dataset: AvalancheDataset, batches: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    fetch = batch_fetcher(dataset)
    for part in batches:
        yield fetch(part) if fetch else collate(dataset, part.tolist())


def make_loader(dataset: AvalancheDataset, batch_size: int, shuffle: bool, drop_last: bool, **options: Any) -> Any:
    """Both paths draw the same order, so the path taken changes no result."""
    order = _Order(len(dataset), shuffle)
    if fetch := batch_fetcher(dataset):
        return _BatchLoader(fetch, order, batch_size, drop_last)
    return DataLoader(
        dataset,
        batch_size,
        sampler=order,
        drop_last=drop_last,
        collate_fn=dataset.collate_fn,
        generator=torch.Generator().manual_seed(torch.initial_seed()),
        **options,
    )


class _Order:
    def __init__(self, size: int, shuffle: bool) -> None:
        self.size, self.shuffle = size, shuffle

    def __len__(self) -> int:
        return self.size

    def draw(self) -> Tensor:
        return torch.randperm(self.size) if self.shuffle else torch.arange(self.size)

    def __iter__(self) -> Iterator[int]:
        return iter(self.draw().tolist())


class _BatchLoader:
    def __init__(self, fetch: Fetch, order: _Order, batch_size: int, drop_last: bool) -> None:
        self._fetch, self._order, self.batch_size = fetch, order, batch_size
        self._samples = len(order) - (len(order) % batch_size if drop_last else 0)
        batch_bytes = batch_size * sum(column.nbytes for column in fetch(torch.tensor([0])))
        self._block = batch_size * max(1, BLOCK_BYTES // batch_bytes)

    def __len__(self) -> int:
        return math.ceil(self._samples / self.batch_size)

    def __iter__(self) -> Iterator[list[Tensor]]:
        for block in self._order.draw()[: self._samples].split(self._block) if self._samples else ():
            # Unsafe only in that the batches do not share a version counter, so a plugin may write to one.
            columns = (column.unsafe_split(self.batch_size) for column in self._fetch(block))
            yield from map(list, zip(*columns, strict=True))


def _compile(node: Any, group: str | None) -> Fetch:
    kind = type(node)
    if kind in (FlatData, _FlatDataWithTransform):
        return _compile_branch(node, group)
    if isinstance(node, WholeBatchDataset):
        return node.fetch
    if kind is Subset:
        inner, positions = _compile(node.dataset, None), _as_tensor(node.indices)
        return lambda indices: inner(positions[indices])
    if kind is TensorDataset:
        return lambda indices: [tensor.index_select(0, indices.to(tensor.device)) for tensor in node.tensors]
    if kind is TensorMNIST and node.transform is None and node.target_transform is None:
        return lambda indices: [node.data[indices].float().unsqueeze(1) / 255.0, node.targets[indices]]
    if kind is ConstantSequence and isinstance(node[0], int | np.integer):
        return lambda indices: [torch.full_like(indices, node[0])]
    if kind in (list, range, np.ndarray) and isinstance(node[0], int | np.integer):
        values = _as_tensor(node)
        return lambda indices: [values[indices]]
    raise _PerSampleOnly


def _compile_branch(node: Any, group: str | None) -> Fetch:
    steps = []
    if type(node) is _FlatDataWithTransform:
        group = group or node._transform_groups.current_group
        for groups in (node._frozen_transform_groups, node._transform_groups):
            transform = groups.transform_groups[group]
            if transform is not None and type(transform) is not TupleTransform:
                raise _PerSampleOnly
            each = enumerate(transform.transforms if transform else ())
            steps += [(column, step) for column, one in each for step in _batch_steps(one)]
    else:
        group = None
    children = [_compile(child, group) for child in node._datasets]
    positions = None if node._indices is None else _as_tensor(node._indices)
    starts = torch.tensor([0, *node._cumulative_sizes[:-1]])

    def gather(indices: Tensor) -> list[Tensor]:
        child_of = torch.bucketize(indices, starts, right=True) - 1
        present = child_of.unique().tolist()
        parts = [children[child](indices[child_of == child] - starts[child]) for child in present]
        if len(parts) == 1:
            return parts[0]
        original_order = child_of.argsort(stable=True).argsort()
        return [torch.cat(column)[original_order] for column in zip(*parts, strict=True)]

    def fetch(indices: Tensor) -> list[Tensor]:
        columns = (children[0] if len(children) == 1 else gather)(indices if positions is None else positions[indices])
        for column, step in steps:
            columns[column] = step(columns[column])
        return columns

    return fetch


def _batch_steps(transform: Any) -> list[Callable[[Tensor], Tensor]]:
    kind = type(transform)
    if transform is None:
        return []
    if kind is transforms.Compose:
        return [step for part in transform.transforms for step in _batch_steps(part)]
    if kind is transforms.Normalize:
        return [transform]
    if kind is PixelsPermutation:
        return [partial(permute_pixels, torch.as_tensor(transform.permutation))]
    if kind is partial and transform.func is lookup and isinstance(transform.args[0], list | np.ndarray):
        return [_as_tensor(transform.args[0]).__getitem__]
    raise _PerSampleOnly


def permute_pixels(permutation: Tensor, images: Tensor) -> Tensor:
    return images.flatten(1).gather(1, permutation.expand(len(images), -1)).reshape(images.shape)


def _as_tensor(numbers: Any) -> Tensor:
    if type(numbers) is LazyIndices:
        numbers._to_eager()
        numbers = numbers._eager_list
    array = np.asarray(list(numbers) if type(numbers) is LazyRange else numbers)
    if array.dtype.kind not in "iu":
        raise _PerSampleOnly
    return torch.from_numpy(array.astype(np.int64))
