"""Turn a job into runs. A later source wins: protocol, tuning, --set and --epochs, --sweep, a variant's own."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from avalanche_ext.errors import InputError, require, unknown
from avalanche_ext.experiments import catalog
from avalanche_ext.experiments.config_files import parse_value, read_config
from avalanche_ext.experiments.descriptions import Description, describe
from avalanche_ext.experiments.settings import Job, Run, Shared, Training

MAX_RUNS = 10_000
_RANGE_HINT = " (a sweep takes a list with commas, and only --search takes a range)"
# A row is measured against separate networks that agree with it in these.
SAME_NETWORK = ("model", "width", "epochs", "lora_rank", "image_size")


@cache
def protocol_file(name: str) -> dict[str, Any]:
    return read_config(Path(__file__).parent / "protocols" / f"{name}.yaml")


def parse_pairs(pairs: list[str]) -> dict[str, str]:
    parsed = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals or not key or not value or key in parsed:
            raise InputError(f"Cannot read {pair!r}. Write each setting once, as KEY=VALUE.")
        parsed[key] = value
    return parsed


def split_values(text: str) -> list[str]:
    """At commas, except those in a [list]."""
    return re.split(r",(?![^\[]*\])", text)


def plan_runs(job: Job, tuned: dict[str, dict[str, Any]] | None = None) -> list[Run]:
    variants = [_parse_variant(text) for text in dict.fromkeys(job.strategies)]
    given, methods = job.given, {name: describe(name) for name, _ in variants}
    for key in (*given, *job.sweep):
        require_taker(key, methods)
    if not all(job.sweep.values()):
        raise InputError("A swept setting has no values. Give each at least one.")
    if math.prod(map(len, job.sweep.values())) * len(variants) * len(job.seeds) > MAX_RUNS:
        raise InputError(f"This sweep has over {MAX_RUNS} runs. Split it into several.")
    runs = []
    for name, own in variants:
        method = methods[name]
        swept = {key: values for key, values in job.sweep.items() if takes(method, key) and key not in own}
        for point in itertools.product(*swept.values()):
            marked = {**dict(zip(swept, point, strict=True)), **own}
            taken = {key: value for key, value in given.items() if takes(method, key)}
            label = row_name(variant_name(name, marked), taken, method.departures)
            chosen = {**(tuned or {}).get(label, {}), **taken, **marked}
            for key in chosen:
                require_taker(key, {name: method})
            for protocol in _protocols(job, method, list(methods.values())):
                runs += [_run(job, protocol, label, method, chosen, seed) for seed in dict.fromkeys(job.seeds)]
    return list({run.model_dump_json(): run for run in runs}.values())


def plan_separate_networks(job: Job, rows: Sequence[Run], tuned: dict[str, dict[str, Any]]) -> list[Run]:
    """The runs of ONE that these rows' FWT is measured against: one for each backbone, protocol and seed."""
    wanted: dict[str, dict[str, None]] = {}
    for run in rows:
        label = variant_name("one", {key: value for key, value in marks(run.label).items() if key in SAME_NETWORK})
        wanted.setdefault(run.protocol.removesuffix("-modified"), {})[label] = None
    shared = {"set": {key: value for key, value in job.set.items() if key in Training.model_fields}, "sweep": {}}
    jobs = (job.model_copy(update=shared | {"protocol": p, "strategies": list(ones)}) for p, ones in wanted.items())
    return [run for each in jobs for run in plan_runs(each, tuned)]


def marks(label: str) -> dict[str, str]:
    """The settings that a row's name shows."""
    return dict(pair.partition("=")[::2] for pair in split_values(label.partition("@")[2]) if pair)


def row_name(label: str, settings: Mapping[str, Any], departures: Mapping[str, Sequence[Any]]) -> str:
    """A name stands for the paper's whole method, so a row that departs from it says so."""
    named = marks(label)
    for key, values in departures.items():
        value = parse_value(value) if isinstance(value := settings.get(key), str) else value
        if key in settings and value in values:
            named.setdefault(key, _as_typed(values[values.index(value)]))
    return label if named == marks(label) else variant_name(label.partition("@")[0], named)


def variant_name(strategy: str, settings: Mapping[str, Any]) -> str:
    return strategy + "@" * bool(settings) + ",".join(f"{key}={_as_typed(value)}" for key, value in settings.items())


def is_tuned(record: dict[str, Any]) -> bool:
    """Whether a run's settings won its job's trials, or won on the same network and schedule in the quick protocol."""
    settings = record["settings"]
    quick = protocol_file("quick")
    section = quick.get(record["benchmark"], {}) if settings.get("protocol") == "quick" else {}
    shared = quick["all"] | section
    tuned_on = {key: shared[key] for key in ("model", "width", "epochs", "batch_size", "schedule") if key in shared}
    section = section.get(settings["scenario"], {}) if "scenario" in settings else section
    name = record["strategy"] if "@" in record["strategy"] else settings.get("strategy", record["strategy"])
    won = section.get("strategies", {}).get(name)
    used = {**settings, **settings.get("options", {})}
    is_held = won is not None and all(used.get(key) == value for key, value in (won | tuned_on).items())
    return bool(record.get("tuned")) or is_held


def _protocols(job: Job, method: Description, methods: list[Description]) -> list[str]:
    """Under `paper`, each method follows its own paper, and each paper's protocol gets its own ONE."""
    if job.protocol != "paper":
        return [job.protocol]
    others = [other for other in methods if other.family != "one"] if method.family == "one" else []
    return sorted({each.paper for each in others or [method]})


def _run(job: Job, protocol: str, label: str, method: Description, chosen: dict[str, Any], seed: int) -> Run:
    sections = protocol_file(protocol)
    if job.benchmark not in sections and protocol != "quick":
        listed = [name for name in sections if name in catalog.BENCHMARKS]
        raise InputError(f"{protocol} has no settings for {job.benchmark}, only for {', '.join(listed)}. Use quick.")
    values: dict[str, Any] = {}
    general = [sections.get("all", {}), sections.get(job.benchmark, {})]
    general.append(general[-1].get(job.scenario, {}))
    for section in general:
        values |= section
    values |= {"heads": "per-task"} if method.needs_task_labels and "heads" in values else {}
    inherited = describe(method.family).defaults if method.family else {}
    for section in general:  # What was tuned for a base class gives way to a subclass's own defaults.
        for key, value in section.get("strategies", {}).get(method.family, {}).items():
            values |= {key: value} if method.defaults.get(key) == inherited.get(key) else {}
    stream = values.get("benchmark_args", {}) | job.benchmark_args
    open_options = method.options - method.fixed
    values = {key: value for key, value in values.items() if key in Training.model_fields or key in open_options}
    departs = any(key in Training.model_fields and value != values.get(key) for key, value in chosen.items())
    is_part = job.tasks or job.shots or job.test_shots
    if protocol != "quick" and (departs or is_part or job.benchmark_args or job.scenario == "class"):
        protocol += "-modified"  # A shortened run must not pass for the paper's.
    if job.scenario != "task":
        values |= {"heads": "one"} | ({"infer_task": True} if "infer_task" in open_options else {})
    values = method.preset | values | {key: v for key, v in method.preset.items() if key in Training.model_fields}
    if catalog.is_hub_model(str(chosen.get("model"))):
        values.pop("width", None)  # The protocol's width belongs to the protocol's model.
    values |= chosen
    defaults, strategy = method.defaults | method.preset, method.short_name or label.partition("@")[0]
    options = {k: _typed(k, v, defaults.get(k, "")) for k, v in values.items() if k not in Training.model_fields}
    training = {key: value for key, value in values.items() if key in Training.model_fields}
    shared = job.model_dump(include=set(Shared.model_fields)) | {"protocol": protocol, "benchmark_args": stream}
    return Run.checked({**shared, **training, "label": label, "strategy": strategy, "options": options, "seed": seed})


def _typed(key: str, value: Any, default: Any) -> Any:
    """Text would pass for true. So unless the default is text, a quoted number or flag is read, and any other text is
    refused where the default shows that it cannot be meant.
    """
    value = parse_value(value) if isinstance(value, str) and not isinstance(default, str) else value
    is_misplaced = isinstance(value, str) and isinstance(default, int | float)
    require(not is_misplaced, key, value, "a number, true, false or none" + _RANGE_HINT * (".." in str(value)))
    return value


def _parse_variant(text: str) -> tuple[str, dict[str, Any]]:
    strategy, _, pairs = text.partition("@")
    if strategy not in catalog.STRATEGIES and not catalog.is_import_path(strategy):
        raise unknown("strategy", strategy, catalog.STRATEGIES)
    return strategy, {key: parse_value(v) for key, v in parse_pairs(split_values(pairs) if pairs else []).items()}


def takes(method: Description, key: str) -> bool:
    return key in Training.model_fields or key in method.options or method.takes_any


def require_taker(key: str, methods: Mapping[str, Description]) -> None:
    if not any(takes(method, key) for method in methods.values()):
        known = {*Training.model_fields, *(option for method in methods.values() for option in method.options)}
        raise unknown(f"setting for {', '.join(methods)}:", key, known)


def _as_typed(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool | None) else str(value).replace(", ", ",")
