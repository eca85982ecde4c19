"""Random samples of the task in progress, in batches that the model can take."""

from collections.abc import Iterator

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor

from avalanche_ext.core.devices import uploaded
from avalanche_ext.datasets.batches import read_rows
from avalanche_ext.datasets.collating import collate
from avalanche_ext.datasets.experiences import classes_of, of_task
from avalanche_ext.engine.host import Batch, Host
from avalanche_ext.inspection.nests import map_tensors, row_count, take_rows, tensors_in

MAX_SAMPLE_BYTES = 16 * 2**20


class TaskData:
    """Samples come without augmentation, and at random, because experiences are often sorted by class."""

    def __init__(self, host: Host, device: torch.device, task: int | None, has_targets: bool = True) -> None:
        """With no `task`, samples count whatever their task label."""
        self._host, self.device, self._task, self.has_targets = host, device, task, has_targets
        self._filtered: tuple[object, AvalancheDataset] = (None, None)
        self.fixed_size: int | None = None  # for a model that takes batches of one size only

    @property
    def dataset(self) -> AvalancheDataset:
        """The training data, without other tasks' samples."""
        if self._filtered[0] is not (whole := self._host.dataset):
            self._filtered = whole, (whole if self._task is None else of_task(whole, self._task)).eval()
        return self._filtered[1]

    def train_on(self, dataset: AvalancheDataset) -> None:
        self._host.dataset = dataset.train()

    def validation(self) -> AvalancheDataset | None:
        return self._host.validation_data(self._task)

    def affordable(self, count: int, dataset: AvalancheDataset | None = None, budget: int = MAX_SAMPLE_BYTES) -> int:
        """Returns `count`, or fewer where that many samples would take over `budget` bytes."""
        dataset = self.dataset if dataset is None else dataset
        nbytes = sum(tensor.nbytes for tensor in tensors_in(collate(dataset, [0], self._host.batch_sizes[0])[0]))
        return min(count, max(16, budget // max(1, nbytes)))

    def sample(self, count: int, dataset: AvalancheDataset | None = None) -> Batch:
        """Up to `count` samples, in one batch."""
        dataset = self.dataset if dataset is None else dataset.eval()
        count = self.affordable(count, dataset)
        return next(self._read(dataset, [torch.randperm(len(dataset))[:count]]))

    def labelled_sample(self, count: int, dataset: AvalancheDataset | None = None) -> Batch:
        """As `sample`, without the samples whose class the criterion ignores."""
        return self._host.targets.counted_rows(self.sample(count, dataset))

    def batches(self, count: int, most: int, with_gradients: bool = False) -> Iterator[Batch]:
        """Up to `count` samples, in batches of at most `most`."""
        return self.batches_of(torch.randperm(len(self.dataset))[:count], most, with_gradients)

    def rare_classes_first(self, count: int, shuffled: bool = False) -> Tensor:
        """Up to `count` samples' indices. If that is not all, every class's first sample comes before any second."""
        order = torch.randperm(len(self.dataset))
        if (
            len(order) > count
            and self.has_targets
            and self._host.targets.are_classes(y := classes_of(self.dataset))
            and len(y) == len(order)
        ):
            order = order[y[order].argsort(stable=True)]
            turn = torch.cat([torch.arange(size) for size in y.unique(return_counts=True)[1].tolist()])
            order = order[turn.argsort(stable=True)]
        return order[:count][torch.randperm(min(count, len(order)))] if shuffled else order[:count]

    def batches_of(self, order: Tensor, most: int, with_gradients: bool = False) -> Iterator[Batch]:
        return self._read(self.dataset, [order[rows] for rows in self._rows(len(order), most, with_gradients)])

    def _read(self, dataset: AvalancheDataset, batches: list[Tensor]) -> Iterator[Batch]:
        for batch in read_rows(dataset, batches, usual_size=self._host.batch_sizes[0]):
            yield self._host.prepared(map_tensors(list(batch), lambda tensor: uploaded(tensor, self.device)))

    def split(self, batch: Batch, most: int) -> list[Batch]:
        """For a model that takes one size only, the last batch is filled up with the first rows."""
        return [take_rows(batch, rows) for rows in self._rows(row_count(batch), most, with_gradients=False)]

    def _rows(self, count: int, most: int, with_gradients: bool) -> list[Tensor]:
        if self.fixed_size is not None:
            return list((torch.arange(count + -count % self.fixed_size) % count).split(self.fixed_size))
        size = min(most, self.largest_batch(with_gradients))
        parts = list(torch.arange(count).split(size))
        if len(parts) > 1 and len(parts[-1]) == 1 < size:  # Batch norm cannot take a single row.
            parts[-2:] = torch.cat(parts[-2:]).tensor_split(2 if size > 2 else 1)
        return parts

    def largest_batch(self, with_gradients: bool) -> int:
        """The user's own batch sizes are the only ones known to fit."""
        return self._host.batch_sizes[0] if with_gradients else max(self._host.batch_sizes)
