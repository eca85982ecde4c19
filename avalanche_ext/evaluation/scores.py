"""ACC, BWT and FWT of an accuracy matrix: row i holds every task's accuracy after training task i.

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


def _mean_difference(pairs: Iterable[tuple[float | None, float | None]]) -> float | None:
    differences = []
    for value, reference in pairs:
        if value is None or reference is None:
            return None
        differences.append(value - reference)
    return fmean(differences) if differences else None
