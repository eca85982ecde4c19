"""Our accuracy targets on the quick protocols and the papers', checked against the committed result files."""

from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean, stdev

from avalanche_ext.experiments import tables

Groups = Mapping[str, tables.Group]
Check = tuple[str, float, str, float]  # what is measured, its value, and the comparison that it must pass

FOLDERS = {"femnist10": "femnist10", "cifar100": "cifar100", "pmnist": "pmnist-seeds", "mixed": "mixed"}
TASKS_OF_EACH_KIND = 10
# The method whose published figure ours must reach, and the one that checks the harness.
PAPERS = {"stil-paper": ("stil", "gpm"), "osn-paper": ("osn", "wsn")}


def accuracy_by_kind(groups: Groups, strategy: str, permuted: bool) -> list[float]:
    """Per seed of the mixed stream. A separate network passes 85% on permuted MNIST and on no FEMNIST shard."""
    means = []
    for seed, run in groups[strategy].finished.items():
        pairs = zip(run["accuracy_matrix"][-1], groups["one"].finished[seed]["accuracy_matrix"][-1], strict=True)
        chosen = [value for value, separate in pairs if (separate > 0.85) == permuted]
        assert len(chosen) == TASKS_OF_EACH_KIND
        means.append(fmean(chosen))
    return means


def mixed_by_kind(groups: Groups) -> str:
    rows = [["Strategy", "ACC % on FEMNIST tasks", "ACC % on permuted MNIST tasks"]]
    for name in groups:
        kinds = (accuracy_by_kind(groups, name, permuted) for permuted in (False, True))
        rows.append([name, *(tables.mean_and_deviation(values, 100, 2) for values in kinds)])
    return tables.markdown(rows)


def checks(stream: str, groups: Groups) -> Iterator[Check]:
    def mean(strategy: str, key: str = "acc") -> float:
        return 100 * fmean(groups[strategy].values(key))

    def lead(other: str) -> float:
        return mean("stil+") - mean(other)

    within_spread = -100 * stdev(groups["one"].values("acc"))
    yield "ACC less one", lead("one"), "≥", {"femnist10": 10, "cifar100": 5, "mixed": 3}.get(stream, within_spread)
    if stream == "femnist10":
        yield "BWT", mean("stil+", "bwt"), "≥", 2
    if stream == "cifar100":
        yield "ACC less wsn", lead("wsn"), "≥", 3
    if stream == "mixed":
        ours, separate = (100 * fmean(accuracy_by_kind(groups, name, True)) for name in ("stil+", "one"))
        yield "ACC less one, on the dissimilar tasks", ours - separate, "≥", -0.5
    yield "ACC less one-warm", lead("one-warm"), "≥", -0.5
    yield "Share of one's bytes", share_of_bytes(groups, "stil+"), "≤", 1 / 3


def paper_checks(protocol: str, groups: Groups, published: Mapping[str, float]) -> Iterator[Check]:
    """Only those whose runs exist."""
    rival, control = PAPERS[protocol]
    accuracy = {name: 100 * fmean(group.values("acc")) for name, group in groups.items()}
    for ours in (name for name in ("stil+", "osn+") if name in groups):
        yield f"{ours}: ACC", accuracy[ours], "≥", published[rival]
        if "one" in groups:
            yield f"{ours}: share of one's bytes", share_of_bytes(groups, ours), "≤", 1 / 3
    if control in groups:
        yield f"{control}: distance from its published ACC", abs(accuracy[control] - published[control]), "≤", 1.5


def share_of_bytes(groups: Groups, strategy: str) -> float:
    return fmean(groups[strategy].values("inference_bytes")) / fmean(groups["one"].values("inference_bytes"))


def table(headings: list[str], by_name: Mapping[str, Iterable[Check]]) -> str:
    rows = [[*headings, "Measured", "Target", "Met"]]
    for name, own_checks in by_name.items():
        for what, value, sign, bound in own_checks:
            met = value >= bound if sign == "≥" else value <= bound
            rows.append([name, what, f"{value:z.2f}", f"{sign} {bound:.2f}", "yes" if met else "no"])
    return tables.markdown(rows)
