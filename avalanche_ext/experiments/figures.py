"""Figures of one benchmark's runs, averaged over seeds."""

import math
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from avalanche_ext.evaluation import heat_map
from avalanche_ext.experiments.config_files import parse_value
from avalanche_ext.experiments.groups import Group
from avalanche_ext.experiments.outputs import remove_own, write_own
from avalanche_ext.experiments.planning import marks, variant_name
from avalanche_ext.experiments.titles import title
from avalanche_ext.text import printable

MAX_GROUPS = 40
MAX_LAYERS, MAX_LINES = 12, 16
LONGEST_NAME = 90
TITLE_WIDTH = 26
MARKERS = "osD^vP*X"
# Users' names are text, never maths. Type 42 fonts are what publishers ask for.
STYLE: Any = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42, "font.size": 9, "axes.titlesize": 9}


def draw_all(groups: Sequence[Group], folder: Path, formats: Sequence[str], prefix: str = "") -> list[Path]:
    """Returns the files that it wrote."""
    every = best = [group for group in groups if group.finished]
    if len(every) > MAX_GROUPS:  # More could not be told apart, so the most accurate are drawn.
        best = sorted(every, key=lambda group: -fmean(group.values("acc") or [0]))[:MAX_GROUPS]
    written = []
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        for name, draw in FIGURES.items():
            figure = draw(every if draw is sensitivity else best) if every else None
            for kind in formats:
                path = folder / f"{prefix}{name}.{kind}"
                if figure is None:
                    remove_own(path)  # An earlier job's figure would pass for this one's.
                else:
                    written.append(write_own(path, partial(figure.savefig, format=kind, dpi=130)))
    return written


def _name(group: Group, groups: Sequence[Group]) -> str:
    return printable(title(group, groups, with_protocol=True))[:LONGEST_NAME]


def _title(group: Group, groups: Sequence[Group]) -> str:
    return textwrap.fill(_name(group, groups), TITLE_WIDTH)


def _look(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "marker": MARKERS[(index + index // 10) % len(MARKERS)]}


def _matrices(group: Group) -> np.ndarray:
    return 100 * np.array([run["accuracy_matrix"] for run in group.finished.values()], dtype=float)


def _panels(count: int, width: float, height: float) -> tuple[Figure, list[Any]]:
    columns = min(count, max(3, math.ceil(math.sqrt(count))))
    rows = math.ceil(count / columns)
    figure = Figure((width * columns + 1, height * rows + 0.3), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _whole_ticks(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


def _legend(figure: Figure, lines: Sequence[Any], groups: Sequence[Group]) -> None:
    names = [_title(group, groups) for group in groups]
    figure.legend(lines, names, loc="outside right upper", frameon=False, ncols=1 + "\n".join(names).count("\n") // 20)


def _line_with_band(panel: Any, places: Sequence[float], seeds: Any, index: int) -> Any:
    """`seeds` has the values of all seeds for each place."""
    (line,) = panel.plot(places, list(map(np.mean, seeds)), markersize=4, **_look(index))
    ends = (list(map(end, seeds)) for end in (np.min, np.max))
    panel.fill_between(places, *ends, color=line.get_color(), alpha=0.15, linewidth=0)
    panel.grid(alpha=0.3)
    return line


def _about_bands(groups: Sequence[Group]) -> str:
    return "; bands span the seeds" if any(len(group.finished) > 1 for group in groups) else ""


def accuracy_matrices(groups: Sequence[Group]) -> Figure:
    matrices = [_matrices(group).mean(0) for group in groups]
    size = heat_map.panel_inches(max(map(len, matrices)))
    figure, panels = _panels(len(groups), size, size + 0.2)
    for group, panel, matrix in zip(groups, panels, matrices, strict=True):
        image = heat_map.draw_matrix(panel, matrix)
        panel.set_title(_title(group, groups))
    heat_map.label_matrices(figure, image)
    return figure


def accuracy_over_tasks(groups: Sequence[Group]) -> Figure:
    figure = Figure((8.5, 4.2), layout="constrained")
    panel, lines = figure.add_subplot(), []
    for index, group in enumerate(groups):
        means = np.array([[row[: task + 1].mean() for task, row in enumerate(one)] for one in _matrices(group)])
        lines.append(_line_with_band(panel, range(1, means.shape[1] + 1), means.T, index))
    panel.set(xlabel=f"Tasks trained{_about_bands(groups)}", ylabel="Mean accuracy on those tasks (%)")
    _whole_ticks(panel.xaxis)
    _legend(figure, lines, groups)
    return figure


def accuracy_by_task(groups: Sequence[Group]) -> Figure:
    figure = Figure((11, 4.2), layout="constrained")
    moments = {
        "When learnt": lambda matrices: matrices.diagonal(0, 1, 2),
        "At the end": lambda matrices: matrices[:, -1],
    }
    for panel, (moment, accuracies) in zip(figure.subplots(1, 2, sharey=True), moments.items(), strict=True):
        lines = []
        for index, by_seed in enumerate(accuracies(_matrices(group)) for group in groups):
            lines.append(_line_with_band(panel, range(1, by_seed.shape[1] + 1), by_seed.T, index))
        panel.set(title=moment, xlabel=f"Task{_about_bands(groups)}")
        _whole_ticks(panel.xaxis)
    figure.axes[0].set_ylabel("Accuracy (%)")
    _legend(figure, lines, groups)
    return figure


def sensitivity(groups: Sequence[Group]) -> Figure | None:
    """ACC against each setting that some strategy has several values of, with its other settings held."""
    curves: dict[str, dict[tuple[str, str], dict[str, Group]]] = {}  # by setting, by line, by value
    for group in groups:
        for key, value in (named := marks(group.strategy)).items():
            rest = variant_name(group.strategy.partition("@")[0], {k: v for k, v in named.items() if k != key})
            curves.setdefault(key, {}).setdefault((rest, group.protocol.removesuffix("-modified")), {})[value] = group
    swept = {key: drawn for key, lines in curves.items() if (drawn := {n: p for n, p in lines.items() if len(p) > 1})}
    if not swept:
        return None
    figure = Figure((8.5, 3.6 * len(swept)), layout="constrained")
    for panel, (key, lines) in zip(figure.subplots(len(swept), squeeze=False)[:, 0], swept.items(), strict=True):
        places = _places_on_axis(panel, list(dict.fromkeys(value for points in lines.values() for value in points)))
        handles, named_as = [], []
        for index, ((rest, _), points) in enumerate(list(lines.items())[:MAX_LINES]):
            values = sorted(points, key=places.__getitem__)
            accuracies = [100 * np.array(points[value].values("acc") or [np.nan]) for value in values]
            handles.append(_line_with_band(panel, [places[value] for value in values], accuracies, index))
            named_as.append(replace(points[values[0]], strategy=rest, own_name=None))
        panel.set(xlabel=printable(key) + _about_bands(groups), ylabel="ACC (%)")
        names = [_title(group, named_as) for group in named_as]
        panel.legend(handles, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, ncols=1 + len(names) // 9)
    return figure


def _places_on_axis(panel: Any, values: list[str]) -> dict[str, float]:
    """Numbers go on a scale, which is logarithmic if they span a factor of ten. Other values stand side by side."""
    places = {value: parse_value(value) for value in values}
    if not all(type(place) in (int, float) for place in places.values()):
        places = {value: at for at, value in enumerate(values)}
    elif (lowest := min(filter(None, places.values()), default=0)) > 0 and max(places.values()) >= 10 * lowest:
        panel.set_xscale("symlog", linthresh=lowest, linscale=0.5)  # It has a place for 0 too.
    panel.set_xticks(list(places.values()), list(map(printable, places)))
    panel.minorticks_off()
    return places


def accuracy_against_cost(groups: Sequence[Group]) -> Figure:
    figure = Figure((11, 4.2), layout="constrained")
    costs = (("inference_bytes", 1e-3, "Stored for inference (kB)"), ("train_seconds", 1, "Training time (s)"))
    for panel, (key, scale, label) in zip(figure.subplots(1, 2, sharey=True), costs, strict=True):
        lines = []
        for index, group in enumerate(groups):
            accuracies = 100 * np.array(group.values("acc") or [np.nan])
            cost, spread = scale * fmean(group.values(key) or [np.nan]), accuracies.std(ddof=int(len(accuracies) > 1))
            lines.append(panel.errorbar(cost, accuracies.mean(), spread, linestyle="none", **_look(index))[0])
        panel.set(xscale="log", xlabel=label)
        low, high = panel.get_xlim()
        steps = (1, 3) if high > 100 * low else (1, 2, 5) if high > 8 * low else range(1, 10)
        panel.xaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=tuple(steps)))
        panel.xaxis.set_major_formatter("{x:g}")
        panel.xaxis.set_minor_formatter("")
        panel.grid(alpha=0.3)
    figure.axes[0].set_ylabel("ACC (%)")
    _legend(figure, lines, groups)
    return figure


def layer_room(groups: Sequence[Group]) -> Figure | None:
    sharing = [group for group in groups if all(run.get("fullness") for run in group.finished.values())]
    if not sharing:
        return None
    most = max(len(run["fullness"]) for group in sharing for run in group.finished.values())
    figure, panels = _panels(len(sharing), 3.4, 1.1 + 0.2 * min(most, 100))
    for group, panel in zip(sharing, panels, strict=True):
        shares = [run["fullness"] for run in group.finished.values()]
        room = [100 * (1 - fmean(share.get(name, 0) for share in shares)) for name in shares[0]]
        panel.bar_label(panel.barh([printable(name) for name in shares[0]], room), fmt="%.0f", padding=2)
        panel.set(xlim=(0, 112), title=_title(group, groups))
        panel.invert_yaxis()
    figure.supxlabel("Room left after the last task (%)")
    return figure


def similar_tasks(groups: Sequence[Group]) -> Figure | None:
    """Of one run, since seeds order the tasks differently."""
    found = [(group, seed, run) for group in groups for seed, run in group.finished.items() if run.get("similar_tasks")]
    if not found:
        return None
    group, seed, run = found[0]
    position = {int(task): index for index, task in enumerate(run["similar_tasks"])}
    agreeing: dict[str, list[str]] = {}  # Layers at which the same pairs were found share a panel.
    for layer in next(iter(run["similar_tasks"].values())):
        agreeing.setdefault(str([each.get(layer) for each in run["similar_tasks"].values()]), []).append(layer)
    shown = list(agreeing.values())[:: math.ceil(len(agreeing) / MAX_LAYERS) or 1]
    if not shown:
        return None
    figure, panels = _panels(len(shown), 2.8, 3.1)
    for layers, panel in zip(shown, panels, strict=True):
        grid = np.where(np.tri(len(position), k=-1), 0.15, np.nan)
        for task, by_layer in run["similar_tasks"].items():
            grid[position[int(task)], [position[other] for other in by_layer.get(layers[0], ())]] = 1
        panel.imshow(grid, cmap="Blues", vmin=0, vmax=1)
        heading = "Every layer" if len(agreeing) == 1 else _layers_title(layers)
        panel.set(title=heading, xlabel="Earlier task", ylabel="New task")
        _whole_ticks(panel.xaxis, panel.yaxis)
    figure.suptitle(f"{_title(group, groups)}, seed {seed}\nDark pairs were found similar.")
    return figure


def _layers_title(layers: Sequence[str]) -> str:
    """A long name breaks after its dots."""
    text = f"Layer {printable(layers[0])}" + (f" and {len(layers) - 1} more" if layers[1:] else "")
    return textwrap.fill(text.replace(".", ". "), TITLE_WIDTH).replace(". ", ".")


FIGURES: dict[str, Callable[[Sequence[Group]], Figure | None]] = {
    draw.__name__: draw
    for draw in (
        accuracy_matrices,
        accuracy_over_tasks,
        accuracy_by_task,
        accuracy_against_cost,
        sensitivity,
        layer_room,
        similar_tasks,
    )
}
