"""ACC, BWT, FWT and their kin, from an accuracy matrix whose row i holds every task's accuracy after training task i.

Each averages over tasks, not samples, and is None where it is undefined or a cell it needs was not measured.
"""

from collections.abc import Iterable, Sequence
from statistics import fmean

Row = Sequence[float | None]


def acc(matrix: Sequence[Row]) -> float | None:
    """OSN's Eq. 13: the last row's mean over the tasks trained so far."""
    return _mean_difference((matrix[-1][task], 0.0) for task in range(len(matrix)))


def bwt(matrix: Sequence[Row]) -> float | None:
    """OSN's Eq. 13: how far each earlier task has moved since it was trained."""
    return _mean_difference((matrix[-1][task], matrix[task][task]) for task in range(len(matrix) - 1))


def fwt(matrix: Sequence[Row], initial: Row | None) -> float | None:
    """Lopez-Paz and Ranzato's: accuracy just before a task is trained, less that at initialisation."""
    return _mean_difference((matrix[task - 1][task], initial[task]) for task in range(1, len(matrix)) if initial)


def fwt_vs_one(matrix: Sequence[Row], separate: Row | None) -> float | None:
    """STIL's: accuracy just after a task is trained, less a separate network's, from the second task on."""
    return _mean_difference((matrix[task][task], separate[task]) for task in range(1, len(matrix)) if separate)


def forward_transfer(
    matrix: Sequence[Row], initial: Row | None, separate: Row | None, has_own_heads: bool, is_separate: bool
) -> float | None:
    """The one of those two that means something. Networks that are separate themselves have nothing to transfer."""
    if has_own_heads:
        return fwt_vs_one(matrix, diagonal(matrix) if is_separate else separate)
    return None if is_separate else fwt(matrix, initial)


def diagonal(matrix: Sequence[Row]) -> list[float | None]:
    """Each task's accuracy just after it was trained."""
    return [row[task] for task, row in enumerate(matrix)]


def average_incremental_acc(matrix: Sequence[Row]) -> float | None:
    """Rebuffi et al.'s average incremental accuracy: the mean of ACC after the first task, the second, and so on."""
    return _mean_difference((acc(matrix[:tasks]), 0.0) for tasks in range(1, len(matrix) + 1))


def forgetting(matrix: Sequence[Row]) -> float | None:
    """Chaudhry et al.'s: how far each earlier task now lies under its best accuracy before the last task."""

    def best(task: int) -> float | None:
        measured = [value for row in matrix[task:-1] if (value := row[task]) is not None]
        return max(measured) if len(measured) == len(matrix[task:-1]) else None

    return _mean_difference((best(task), matrix[-1][task]) for task in range(len(matrix) - 1))


def _mean_difference(pairs: Iterable[tuple[float | None, float | None]]) -> float | None:
    differences = []
    for value, reference in pairs:
        if value is None or reference is None:
            return None
        differences.append(value - reference)
    return fmean(differences) if differences else None
