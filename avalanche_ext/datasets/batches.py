"""Fetch whole batches from an AvalancheDataset, which costs more per sample than a small model does.

A dataset is a tree of subsets, concatenations and transforms. It is read in batches only if every leaf and every
transform is of an exact type known to give the same values that way. Anything else is read sample by sample.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks.classic.cmnist import PixelsPermutation
from avalanche.benchmarks.datasets.external_datasets.mnist import TensorMNIST
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.benchmarks.utils.classification_dataset import _TensorClassificationDataset, lookup
from avalanche.benchmarks.utils.data import _FlatDataWithTransform
from avalanche.benchmarks.utils.flat_data import ConstantSequence, FlatData, LazyIndices, LazyRange
from avalanche.benchmarks.utils.transforms import TupleTransform
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate
from torchvision import datasets, transforms

from avalanche_ext.datasets.collating import collate

Fetch = Callable[[Tensor], list[Tensor]]

_TORCHVISION = (
    datasets.MNIST,
    datasets.FashionMNIST,
    datasets.KMNIST,
    datasets.EMNIST,
    datasets.CIFAR10,
    datasets.CIFAR100,
)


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


def read_rows(dataset: AvalancheDataset, batches: Sequence[Tensor], usual_size: int = 2) -> Iterator[Sequence[Tensor]]:
    fetch = batch_fetcher(dataset)
    for part in batches:
        yield fetch(part) if fetch else collate(dataset, part.tolist(), usual_size)


def _compile(node: Any, group: str | None) -> Fetch:
    kind = type(node)
    if kind in (FlatData, _FlatDataWithTransform):
        return _compile_branch(node, group)
    if kind is DataAttribute:
        return _compile(node.data, None)
    if isinstance(node, WholeBatchDataset):
        return node.fetch
    if kind is Subset:
        inner, positions = _compile(node.dataset, None), _as_tensor(node.indices)
        return lambda indices: inner(positions[indices])
    if kind in _TORCHVISION and node.target_transform is None:
        return _compile_images(node)
    if kind is _TensorClassificationDataset and not node.tensors[1].is_floating_point():
        return _compile(TensorDataset(node.tensors[0], node.tensors[1].long().flatten(), *node.tensors[2:]), None)
    if kind is TensorDataset:
        return lambda indices: [tensor.index_select(0, indices.to(tensor.device)) for tensor in node.tensors]
    if kind is TensorMNIST and node.transform is None and node.target_transform is None:
        return lambda indices: [node.data[indices].float().unsqueeze(1) / 255.0, node.targets[indices]]
    if kind is ConstantSequence and isinstance(node[0], int | np.integer):
        return lambda indices: [torch.full_like(indices, node[0])]
    if kind is Tensor and node.dim() == 1:
        return lambda indices: [node[indices]]
    if kind in (list, range, np.ndarray) and isinstance(node[0], int | np.integer):
        values = _as_tensor(node)
        return lambda indices: [values[indices]]
    raise _PerSampleOnly


def _compile_images(node: Any) -> Fetch:
    """Bytes with channels first stand for the images, until ToTensor."""
    pixels, y, steps = torch.as_tensor(node.data), torch.as_tensor(node.targets), _batch_steps(node.transform)

    def fetch(indices: Tensor) -> list[Tensor]:
        x = pixels[indices]
        x = x[:, None] if x.dim() == 3 else x.permute(0, 3, 1, 2).contiguous()
        return [reduce(lambda images, step: step(images), steps, x), y[indices]]

    return fetch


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
    starts = [0, *node._cumulative_sizes[:-1]]

    def gather(indices: Tensor) -> list[Tensor]:
        first, last = (bisect_right(starts, int(end)) - 1 for end in indices.aminmax())
        if first == last:
            return children[first](indices - starts[first])
        child_of = torch.bucketize(indices, torch.tensor(starts), right=True) - 1
        parts = [children[child](indices[child_of == child] - starts[child]) for child in child_of.unique().tolist()]
        original_order = child_of.argsort(stable=True).argsort()
        return [torch.cat(column)[original_order] for column in zip(*parts, strict=True)]

    def fetch(indices: Tensor) -> list[Tensor]:
        own = indices if positions is None else positions.index_select(0, indices)
        columns = (children[0] if len(children) == 1 else gather)(own)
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
    if kind is transforms.ToTensor:
        return [lambda pixels: pixels.float().div_(255)]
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
