"""An accuracy matrix as a picture. Its numbers are accuracies, and its colours what changed since a task was learnt."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

MAX_NUMBERED = 20
CHANGES = (-100, -30, -10, -3, 0, 3, 10, 30, 100)


def panel_inches(tasks: int) -> float:
    return min(5.2, max(2.4, 0.9 + 0.22 * tasks))


def draw_matrix(panel: Any, percent: np.ndarray) -> Any:
    """The scale is logarithmic, so that both one lost point and eighty show. Tasks not yet learnt are grey."""
    learnt = np.full(percent.shape[1], np.nan)
    learnt[: min(percent.shape)] = percent.diagonal()
    change = np.where(np.tri(*percent.shape), percent - learnt, np.nan)
    panel.set_facecolor("0.85")
    image = panel.imshow(change, cmap="RdBu", norm=SymLogNorm(3, 0.7, -100, 100))
    for (row, column), value in np.ndenumerate(percent) if max(percent.shape) <= MAX_NUMBERED else ():
        if np.isfinite(value):
            colour = "white" if abs(change[row, column]) > 15 else "black" if column <= row else "0.45"
            panel.text(column, row, f"{value:.0f}", ha="center", va="center", fontsize=6.5, color=colour)
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_locator(MaxNLocator(10, integer=True, min_n_ticks=1))
    return image


def label_matrices(figure: Figure, image: Any) -> None:
    figure.supxlabel("Task tested (numbers: accuracy in %)", fontsize="medium")
    figure.supylabel("After training task", fontsize="medium")
    label = "Points since the task was learnt"
    figure.colorbar(image, ax=figure.axes, label=label, ticks=CHANGES, format="{x:+g}", shrink=0.85, aspect=30)


def heat_map(matrix: Sequence[Sequence[float | None]]) -> Figure:
    size = 1 + panel_inches(len(matrix[0]))
    figure = Figure((size + 1, size), layout="constrained")
    label_matrices(figure, draw_matrix(figure.add_subplot(), 100 * np.array(matrix, dtype=float)))
    return figure
