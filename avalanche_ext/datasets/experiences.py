"""Task labels and classes of any experience.

Validation streams and `benchmark_from_datasets` lose `task_labels`, and datasets may have no `targets`, so both are
read from the data.
"""

from collections.abc import Iterable
from typing import Any

import torch
from avalanche.benchmarks.scenarios import DatasetExperience, EagerCLStream, OnlineCLExperience
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor

from avalanche_ext.datasets.batches import attribute_values, read
from avalanche_ext.datasets.collating import collate
from avalanche_ext.errors import InputError
from avalanche_ext.inspection.classes import MAX_CLASS_ID
from avalanche_ext.inspection.targets import is_id_column


def as_list(experiences: Any) -> list[Any]:
    listed = list(experiences) if isinstance(experiences, Iterable) else [experiences]
    if odd := [each for each in listed if not hasattr(each, "logging")]:
        raise InputError(
            f"A {type(odd[0]).__name__} is no experience. Train on plain datasets with learn(), or make a benchmark of "
            "them with avalanche_ext.streams.from_datasets."
        )
    return listed


def require_samples(experience: Any) -> None:
    if not len(experience.dataset):
        raise InputError(f"Experience {experience.logging().current_experience} is empty. Leave it out of the stream.")


def labels_in_samples(experience: Any, expect_mixed: bool) -> Tensor | None:
    """The task labels that samples end with, if they do.

    Without Avalanche's attribute for them, a last column of whole numbers that varies is more likely an index or a
    length. It counts as labels only if the experience names them, or if the caller expects tasks to be mixed.
    """
    dataset = experience.dataset
    require_samples(experience)
    if hasattr(dataset, "targets_task_labels"):
        return attribute_values(dataset.targets_task_labels)
    first = collate(dataset, [0])
    if len(first) < 3 or not is_id_column(first[-1]):
        return None
    column = torch.cat([batch[-1] for batch in _batches(dataset)])
    present, named = set(column.tolist()), set(getattr(experience, "task_labels", ()))
    return column if (present == named if named else len(present) == 1 or expect_mixed) else None


def sample_labels(experience: Any, expect_mixed: bool = False) -> Tensor:
    """Each sample's task label. Avalanche's convention for "none" is 0."""
    labels, named = labels_in_samples(experience, expect_mixed), getattr(experience, "task_labels", [0])
    return torch.full((len(experience.dataset),), int(next(iter(named)))) if labels is None else labels


def task_labels(experience: Any) -> list[int]:
    return sample_labels(experience).unique().tolist()


def stream_lacks_task_labels(experience: Any) -> bool:
    """Whether its stream is known to have several experiences, all with label 0. Online streams do not count."""
    stream = getattr(experience, "_origin_stream", None)  # The public property raises an error where there is none.
    if stream is None or isinstance(experience, OnlineCLExperience) or task_labels(experience) != [0]:
        return False
    if declared := getattr(stream.benchmark, "stream_definitions", {}).get(stream.name):  # This loads no data.
        return len(declared.exps_task_labels) > 1 and not any(map(any, declared.exps_task_labels))
    if isinstance(stream, EagerCLStream):
        return len(stream) > 1 and all(task_labels(other) == [0] for other in stream if len(other.dataset))
    # A generator must not be run ahead, since it may wait for the trained model. So only a missing label tells.
    return not hasattr(experience, "task_labels") and labels_in_samples(experience, expect_mixed=True) is None


def classes(experience: Any) -> list[int]:
    """The class ids that a growing head needs. A negative id marks a sample that the criterion ignores."""
    found = [int(class_id) for class_id in classes_of(experience.dataset).unique() if class_id >= 0]
    if found and found[-1] > MAX_CLASS_ID:
        raise InputError(
            f"A sample has the class {found[-1]}, and a head grows a row for every id up to it. Number the classes "
            f"from 0, up to {MAX_CLASS_ID:,}."
        )
    return found


def classes_of(dataset: AvalancheDataset) -> Tensor:
    """Each sample's class. For a soft label, that is its likeliest."""
    if hasattr(dataset, "targets"):
        return attribute_values(dataset.targets)
    targets = (batch[1] for batch in _batches(dataset))
    return torch.cat([y.argmax(1) if y.is_floating_point() and y.dim() == 2 else y.flatten() for y in targets])


def by_task(experience: Any, expect_mixed: bool = False) -> dict[int, Any]:
    """The experience itself if it has one task label, else one experience per label."""
    labels = sample_labels(experience, expect_mixed)
    present = labels.unique().tolist()
    if len(present) == 1:
        return {present[0]: experience}
    return {label: part_of(experience, labels == label, label) for label in present}


def of_task(dataset: AvalancheDataset, task: int) -> AvalancheDataset:
    """Without other tasks' samples, which a strategy such as Cumulative adds."""
    if not hasattr(dataset, "targets_task_labels"):
        return dataset
    own = attribute_values(dataset.targets_task_labels) == task
    return dataset if own.all() else dataset.subset(own.nonzero().flatten().tolist())


def part_of(experience: Any, chosen: Tensor, label: int) -> DatasetExperience:
    whole = experience.logging()
    subset = experience.dataset.subset(chosen.nonzero().flatten().tolist())
    part = DatasetExperience(dataset=subset, current_experience=whole.current_experience)
    part.origin_stream, part.task_label, part.task_labels = whole.origin_stream, label, [label]
    part.benchmark = getattr(experience, "benchmark", None)
    return part


def _batches(dataset: AvalancheDataset) -> Iterable[Any]:
    return read(dataset.eval(), torch.arange(len(dataset)), 256)
