"""What a row is called. Its name must not claim a paper's method if it ran another."""

import re
from collections.abc import Sequence
from typing import Any

from avalanche_ext.evaluation.transfer import Transfer
from avalanche_ext.experiments import catalog
from avalanche_ext.experiments.descriptions import describe
from avalanche_ext.experiments.groups import Group
from avalanche_ext.experiments.planning import marks, row_name
from avalanche_ext.experiments.results import Record


def with_row_names(records: Sequence[Record]) -> list[Record]:
    """Files from before version 0.4 may call a run `osn` that left out Eq. 8 and 9."""

    def name(run: Record) -> str:
        ours = run["strategy"].partition("@")[0]
        departures = describe(ours).departures if ours in catalog.STRATEGIES else {}
        return row_name(run["strategy"], run["settings"].get("options", {}), departures)

    return [run | {"strategy": name(run)} for run in records]


def title(group: Group, groups: Sequence[Group], with_protocol: bool = False) -> str:
    """A group's name in a paper's table or figure, such as "OSN (rho=0)".

    A borrowed router is mentioned even after a name that the user chose.
    """
    strategy, _, variant = group.strategy.partition("@")
    namesakes = {other.strategy.partition("@")[0] for other in groups if _title(other) == _title(group)}
    name = group.own_name or (_title(group) if len(namesakes) == 1 or strategy in catalog.STRATEGIES else strategy)
    notes = variant.split(",") if variant and not group.own_name else []
    notes += [] if group.own_name else additions(group)
    firsts = [other.first_run for other in (group, *groups) if other.benchmark == group.benchmark]
    notes += ["one head"] * (
        has_one_head(firsts[0]) and not all(map(has_one_head, firsts)) and "heads=one" not in notes
    )
    if with_protocol and len({other.protocol for other in groups}) > 1 and group.protocol:
        notes.append(group.protocol)
    if borrows_router(group.first_run) and "router" not in name.lower():
        notes.append("with STILPlus's router")
    return f"{name} ({', '.join(notes)})" if notes else name


def additions(group: Group) -> dict[str, dict[str, Any]]:
    """What a row's method has beyond its paper, and the arguments that would take each out."""
    run = group.first_run
    family = run.get("family") or run["settings"].get("strategy", group.strategy.partition("@")[0])
    # Older files list neither these nor the default arguments, and may come from before centred energy.
    declared, defaults = (
        (describe(family).additions, describe(family).defaults) if family in catalog.STRATEGIES else ({}, {})
    )
    used = defaults | {"centred": False} | run["settings"].get("options", {}) | run.get("arguments", {})
    named = marks(group.strategy)
    return {
        name: without
        for name, without in run.get("additions", declared).items()
        if any(used.get(key) != value and key not in named for key, value in without.items())
    }


def _title(group: Group) -> str:
    """As the papers spell it. Files before version 0.4 hold none, and a report imports no code of the user's."""
    name = group.strategy.partition("@")[0]
    if name in catalog.STRATEGIES:
        return describe(name).title
    last_part = re.split("[.:]", name)[-1] if catalog.is_import_path(name) else name
    return str(group.first_run.get("title") or last_part)


def borrows_router(run: Record) -> bool:
    """A published method has no way to find a task, so its figure without labels is partly ours."""
    settings = run["settings"]
    is_ours = (run.get("family") or settings.get("strategy")) in ("stil+", "osn+", "router")
    return ("task_found" in run or bool(settings.get("options", {}).get("infer_task"))) and not is_ours


def has_one_head(run: Record) -> bool:
    """One head for all tasks is the harder problem. A model of the user's may have it whatever the settings say."""
    settings = run["settings"]
    is_measured = run.get("fwt_definition") == Transfer.ZERO_SHOT and len(run["accuracy_matrix"]) > 1
    return settings.get("heads") == "one" or (is_measured and "heads" in settings)
