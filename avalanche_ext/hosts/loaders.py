"""The data loaders of our loop."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from avalanche_ext.core.seeding import generator
from avalanche_ext.datasets.batches import Fetch, batch_fetcher
from avalanche_ext.datasets.collating import collator_of
from avalanche_ext.hosts.ranks import Ranks

BLOCK_BYTES = 2**20


def make_loader(
    dataset: AvalancheDataset,
    batch_size: int,
    shuffle: bool,
    drop_last: bool,
    ranks: Ranks | None = None,
    **options: Any,
) -> Any:
    """Both paths draw the same order, so the path taken changes no result."""
    order = _Order(len(dataset), shuffle, *((ranks.rank, ranks.count) if ranks else (0, 1)))
    options["generator"] = torch.Generator().manual_seed(torch.initial_seed() ^ order.rank)  # for workers
    if fetch := batch_fetcher(dataset):
        if not all(column.is_cpu for column in fetch(torch.tensor([0]))):
            options = {}  # Data on a GPU can be neither pinned nor read by workers.
        return BatchLoader(_Blocks(dataset, fetch), order, batch_size, drop_last, options)
    collate_fn = collator_of(dataset)
    return DataLoader(dataset, batch_size, sampler=order, drop_last=drop_last, collate_fn=collate_fn, **options)


class _Order:
    """One rank's share. All shares are equally long, so a few samples may come twice."""

    def __init__(self, size: int, shuffle: bool, rank: int, ranks: int) -> None:
        self.size, self.shuffle, self.rank, self.ranks = size, shuffle, rank, ranks
        self._draws = generator(torch.initial_seed(), "order") if ranks > 1 else None

    def __len__(self) -> int:
        return math.ceil(self.size / self.ranks)

    def draw(self) -> Tensor:
        order = torch.randperm(self.size, generator=self._draws) if self.shuffle else torch.arange(self.size)
        return order[torch.arange(self.rank, len(self) * self.ranks, self.ranks) % self.size]

    def __iter__(self) -> Iterator[int]:
        yield from self.draw().tolist()


class _Blocks(Dataset):
    def __init__(self, dataset: AvalancheDataset, fetch: Fetch | None = None) -> None:
        self._dataset, self._fetch = dataset, fetch

    def __reduce__(self) -> tuple[Any, ...]:
        return _Blocks, (self._dataset,)  # A worker that is not forked cannot be sent a closure.

    def __getitem__(self, indices: Tensor) -> list[Tensor]:
        self._fetch = self._fetch or batch_fetcher(self._dataset)
        assert self._fetch is not None
        return self._fetch(indices)


class _BlockOrder:
    def __init__(self, order: _Order, samples: int, block: int) -> None:
        self._order, self._samples, self._block = order, samples, block

    def __iter__(self) -> Iterator[Tensor]:
        # A generator, since a loader with workers asks for an iterator twice, and must draw once.
        yield from self._order.draw()[: self._samples].split(self._block) if self._samples else ()


class BatchLoader:
    """Fetches several batches at once, in workers if there are any."""

    def __init__(
        self, blocks: _Blocks, order: _Order, batch_size: int, drop_last: bool, options: dict[str, Any]
    ) -> None:
        self.batch_size, self._samples = batch_size, len(order) - (len(order) % batch_size if drop_last else 0)
        batch_bytes = batch_size * sum(column.nbytes for column in blocks[torch.tensor([0])])
        self._blocks, self._order = (
            blocks,
            _BlockOrder(order, self._samples, batch_size * max(1, BLOCK_BYTES // batch_bytes)),
        )
        is_plain = not options.get("num_workers") and not options.get("pin_memory")
        self._loader = None if is_plain else DataLoader(blocks, None, sampler=self._order, **options)

    def __len__(self) -> int:
        return math.ceil(self._samples / self.batch_size)

    def __iter__(self) -> Iterator[list[Tensor]]:
        for block in map(self._blocks.__getitem__, self._order) if self._loader is None else self._loader:
            # Unsafe only in that the batches do not share a version counter, so a plugin may write to one.
            columns = (column.unsafe_split(self.batch_size) for column in block)
            yield from map(list, zip(*columns, strict=True))
