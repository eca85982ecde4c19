"""The orderings that the papers' ablations report, checked against our runs on the quick protocols."""

from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

from targets import Groups

from avalanche_ext.experiments import tables

# Smaller gaps say little with one seed: our deviations over seeds reach about a point.
LEVEL_WITHIN = 0.5


class Ordering(NamedTuple):
    source: str
    measure: str
    claim: str
    published: float | None  # the gap in points, where the paper prints it for this stream
    folder: str
    higher: str
    lower: str


def diagonal_accuracies(group: tables.Group) -> list[float]:
    """Per seed, the tasks' mean accuracy just after each was learnt."""
    return [fmean(row[task] for task, row in enumerate(run["accuracy_matrix"])) for run in group.finished.values()]


MEASURES: dict[str, Callable[[tables.Group], list[float]]] = {
    "ACC": lambda group: group.values("acc"),
    "BWT": lambda group: group.values("bwt"),
    "Diagonal ACC": diagonal_accuracies,
}


def plain_osn(shared_fraction: float) -> str:
    return f"osn@shared_fraction={shared_fraction},rho=0,mixup_weight=0"


_TASK_WISE, _NO_SIMILARITY_LOSS = "stil@layer_wise=false", "stil@similarity_loss=0"
_DEFAULT_K, _PARTITION, _ALL_SHARED = "osn@rho=0,mixup_weight=0", plain_osn(0.6), plain_osn(1)
_WHOLE = "osn@shared_fraction=0.6"
_SPARSE_WSN, _SPARSE_OSN = "wsn@density=0.1", "osn@density=0.1,shared_fraction=0.6,rho=0,mixup_weight=0"

ORDERINGS = [
    Ordering("STIL, Table 6", "ACC", "layer-wise over task-wise", 1.17, "pmnist-stil-parts", "stil", _TASK_WISE),
    Ordering("STIL, Table 6", "ACC", "layer-wise over task-wise", None, "femnist10-stil-parts", "stil", _TASK_WISE),
    Ordering(
        "STIL, D.3", "ACC", "similarity loss over none", None, "femnist10-stil-parts", "stil", _NO_SIMILARITY_LOSS
    ),
    Ordering("OSN, Table 3", "ACC", "k = 1 over WSN", 0.79, "superclass", _ALL_SHARED, "wsn"),
    Ordering("OSN, Table 3", "ACC", "k = 0.6 over WSN", 1.87, "superclass", _PARTITION, "wsn"),
    Ordering("OSN, Table 3", "ACC", "k = 0.1 over WSN", 1.87, "superclass", _DEFAULT_K, "wsn"),
    Ordering("OSN, Table 3", "ACC", "k = 0.6 over k = 1", 1.08, "superclass", _PARTITION, _ALL_SHARED),
    Ordering("OSN, Table 3", "BWT", "k = 0.6 over k = 1", 0.33, "superclass", _PARTITION, _ALL_SHARED),
    Ordering("OSN, Table 3", "ACC", "with Eq. 8 and 9 over without", 0.60, "superclass", _WHOLE, _PARTITION),
    Ordering("OSN, Table 3", "BWT", "with Eq. 8 and 9 over without", 0.09, "superclass", _WHOLE, _PARTITION),
    Ordering("OSN, Figure 3b", "Diagonal ACC", "OSN over WSN", None, "superclass", _WHOLE, "wsn"),
    Ordering("OSN, Figure 3d", "Diagonal ACC", "k = 0.8 over WSN", None, "cifar100-50", plain_osn(0.8), "wsn"),
    Ordering("OSN, Figure 4", "BWT", "k = 0.1 over k = 0.6", None, "superclass", _DEFAULT_K, _PARTITION),
    Ordering("OSN, Figure 5", "ACC", "OSN over WSN at c = 0.1", None, "superclass", _SPARSE_OSN, _SPARSE_WSN),
    Ordering("OSN, Figure 5", "ACC", "WSN at c = 0.1 over c = 0.5", None, "superclass", _SPARSE_WSN, "wsn"),
]


def verdict(gap: float) -> str:
    return "level" if abs(gap) < LEVEL_WITHIN else "holds" if gap > 0 else "reversed"


def table(groups_in: Callable[[str], Groups]) -> str:
    rows = [["Paper", "Ordering", "Stream", "Published gap", "Our gap", "Seeds", "Verdict"]]
    for source, measure, claim, published, folder, higher, lower in ORDERINGS:
        first, second = (groups_in(folder)[name] for name in (higher, lower))
        gap = 100 * (fmean(MEASURES[measure](first)) - fmean(MEASURES[measure](second)))
        printed = tables.UNDEFINED if published is None else f"{published:+.2f}"
        ours = [f"{gap:+z.2f}", str(len(first.finished)), verdict(gap)]
        rows.append([source, f"{measure}: {claim}", first.benchmark, printed, *ours])
    return tables.markdown(rows)
