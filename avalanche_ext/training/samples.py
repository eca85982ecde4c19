"""Random samples of the task in progress, in batches that the model can take."""

from collections.abc import Iterator

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor

from avalanche_ext.inspection.nests import row_count, take_rows, tensors_in, to_device
from avalanche_ext.training.batches import read, read_rows
from avalanche_ext.training.collating import collate
from avalanche_ext.training.experiences import by_task, of_task
from avalanche_ext.training.host import Batch, Host

MAX_SAMPLE_BYTES = 16 * 2**20


class TaskData:
    """Samples come without augmentation, and at random, because experiences are often sorted by class."""

    def __init__(self, strategy: Host, task: int | None) -> None:
        """With no `task`, samples count whatever their task label."""
        self._strategy, self._task = strategy, task
        self._filtered: tuple[object, AvalancheDataset] = (None, None)
        self.fixed_size: int | None = None  # for a model that takes batches of one size only

    @property
    def dataset(self) -> AvalancheDataset:
        """The strategy's training data, less other tasks' samples."""
        if self._filtered[0] is not (adapted := self._strategy.adapted_dataset):
            self._filtered = adapted, (adapted if self._task is None else of_task(adapted, self._task)).eval()
        return self._filtered[1]

    def train_on(self, dataset: AvalancheDataset) -> None:
        self._strategy.adapted_dataset = dataset.train()

    def validation(self) -> AvalancheDataset | None:
        """The task's part of a stream named `val…` among those that `train` was given to evaluate."""
        position = self._strategy.experience.logging().current_experience
        matches = [
            (experience.logging().current_experience != position, part.dataset)
            for stream in self._strategy._eval_streams
            for experience in stream
            if experience.logging().origin_stream.name.lower().startswith("val")
            for label, part in (by_task(experience) if self._task is not None else {None: experience}).items()
            if label == self._task and (label is not None or experience.logging().current_experience == position)
        ]
        return min(matches, key=lambda match: match[0])[1].eval() if matches else None

    def affordable(self, count: int, dataset: AvalancheDataset | None = None) -> int:
        """`count`, or fewer where samples are large."""
        dataset = self.dataset if dataset is None else dataset
        nbytes = sum(tensor.nbytes for tensor in tensors_in(collate(dataset, [0])[0]))
        return min(count, max(16, MAX_SAMPLE_BYTES // max(1, nbytes)))

    def sample(self, count: int, dataset: AvalancheDataset | None = None) -> Batch:
        """Up to `count` samples, in one batch."""
        dataset = self.dataset if dataset is None else dataset.eval()
        count = self.affordable(count, dataset)
        return to_device(list(next(read(dataset, torch.randperm(len(dataset))[:count], count))), self._strategy.device)

    def batches(self, count: int, most: int, with_gradients: bool = False) -> Iterator[Batch]:
        """Up to `count` samples, in batches of at most `most`."""
        return self.batches_of(torch.randperm(len(self.dataset))[:count], most, with_gradients)

    def batches_of(self, order: Tensor, most: int, with_gradients: bool = False) -> Iterator[Batch]:
        for batch in read_rows(self.dataset, [order[rows] for rows in self._rows(len(order), most, with_gradients)]):
            yield to_device(list(batch), self._strategy.device)

    def split(self, batch: Batch, most: int) -> list[Batch]:
        """For a model that takes one size only, the last batch is filled up with the first rows."""
        return [take_rows(batch, rows) for rows in self._rows(row_count(batch), most, with_gradients=False)]

    def _rows(self, count: int, most: int, with_gradients: bool) -> list[Tensor]:
        if self.fixed_size is not None:
            return list((torch.arange(count + -count % self.fixed_size) % count).split(self.fixed_size))
        size = min(most, self.largest(with_gradients))
        parts = list(torch.arange(count).split(size))
        if len(parts) > 1 and len(parts[-1]) == 1 < size:  # Batch norm cannot take a single row.
            parts[-2:] = torch.cat(parts[-2:]).tensor_split(2 if size > 2 else 1)
        return parts

    def largest(self, with_gradients: bool) -> int:
        """The user's own batch sizes are the only ones known to fit."""
        return max(self._strategy.train_mb_size, 1 if with_gradients else self._strategy.eval_mb_size)
