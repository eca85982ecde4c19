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
    claim: str
    published: float | None  # the gap in points, where the paper prints it for this stream
    folder: str
    higher: str
    lower: str
    key: str = "acc"


_PLAIN = "osn@rho=0,mixup_weight=0"
_ALL_SHARED = "osn@shared_fraction=1,rho=0,mixup_weight=0"

ORDERINGS = [
    Ordering(
        "STIL, Table 6", "ACC: layer-wise over task-wise", 1.17, "pmnist-stil-parts", "stil", "stil@layer_wise=false"
    ),
    Ordering(
        "STIL, Table 6", "ACC: layer-wise over task-wise", None, "femnist10-stil-parts", "stil", "stil@layer_wise=false"
    ),
    Ordering(
        "STIL, D.3",
        "ACC: with the similarity loss over without",
        None,
        "femnist10-stil-parts",
        "stil",
        "stil@similarity_loss=0",
    ),
    Ordering("OSN, Table 3", "ACC: sharing all old weights over none", 0.79, "superclass", _ALL_SHARED, "wsn"),
    Ordering("OSN, Table 3", "ACC: the partition over sharing none", 1.87, "superclass", _PLAIN, "wsn"),
    Ordering("OSN, Table 3", "ACC: the partition over sharing all", 1.08, "superclass", _PLAIN, _ALL_SHARED),
    Ordering("OSN, Table 3", "BWT: the partition over sharing all", 0.33, "superclass", _PLAIN, _ALL_SHARED, "bwt"),
]


def verdict(gap: float) -> str:
    return "level" if abs(gap) < LEVEL_WITHIN else "holds" if gap > 0 else "reversed"


def table(groups_in: Callable[[str], Groups]) -> str:
    rows = [["Paper", "Ordering", "Stream", "Published gap", "Our gap", "Seeds", "Verdict"]]
    for source, claim, published, folder, higher, lower, key in ORDERINGS:
        first, second = (groups_in(folder)[name] for name in (higher, lower))
        gap = 100 * (fmean(first.values(key)) - fmean(second.values(key)))
        printed = tables.UNDEFINED if published is None else f"{published:+.2f}"
        rows.append([source, claim, first.benchmark, printed, f"{gap:+z.2f}", str(len(first.finished)), verdict(gap)])
    return tables.markdown(rows)
