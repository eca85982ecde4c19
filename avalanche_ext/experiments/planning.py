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
from avalanche_ext.experiments.settings import Job, Run, Shared, Training

MAX_RUNS = 10_000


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
    given = {**{key: value for key in ("model", "epochs") if (value := getattr(job, key))}, **job.set}
    names = [strategy for strategy, _ in variants]
    for key in (*given, *job.sweep):
        _require_taker(key, names)
    if not all(job.sweep.values()):
        raise InputError("A swept setting has no values. Give each at least one.")
    if math.prod(map(len, job.sweep.values())) * len(variants) * len(job.seeds) > MAX_RUNS:
        raise InputError(f"This sweep has over {MAX_RUNS} runs. Split it into several.")
    runs = []
    for strategy, own in variants:
        swept = {key: values for key, values in job.sweep.items() if _takes(strategy, key, names) and key not in own}
        for point in itertools.product(*swept.values()):
            marked = {**dict(zip(swept, point, strict=True)), **own}
            label = strategy + ("@" + ",".join(f"{k}={_as_typed(v)}" for k, v in marked.items()) if marked else "")
            taken = {key: value for key, value in given.items() if _takes(strategy, key, names)}
            label = row_name(label, taken)
            chosen = {**(tuned or {}).get(label, {}), **taken, **marked}
            for protocol in _protocols(job, strategy, names):
                runs += [_run(job, protocol, label, strategy, chosen, seed) for seed in dict.fromkeys(job.seeds)]
    return list({run.model_dump_json(): run for run in runs}.values())


def row_name(label: str, settings: Mapping[str, Any]) -> str:
    """`osn` stands for the paper's whole method, so a row that leaves out Eq. 8 or 9 says so."""
    strategy, _, pairs = label.partition("@")
    named = split_values(pairs) if pairs else []
    for key in ("rho", "mixup_weight") if strategy == "osn" else ():
        if key in settings and _typed(key, settings[key]) == 0 and key not in parse_pairs(named):
            named.append(f"{key}=0")
    return f"{strategy}@{','.join(named)}" if named else label


def trials(strategy: str, count: int) -> list[dict[str, Any]]:
    """The strategy's whole search, of which `count` trials are wanted."""
    search = protocol_file("search")
    listed = search.get(strategy, search["default"])
    if count > len(listed):
        raise InputError(f"--tune takes at most {len(listed)} trials. For more, use --sweep with --split validation.")
    return listed


def is_tuned(record: dict[str, Any]) -> bool:
    """Whether a run's settings won its job's trials, or won on the same network and schedule in the quick protocol."""
    settings = record["settings"]
    quick = protocol_file("quick")
    section = quick.get(record["benchmark"], {}) if settings.get("protocol") == "quick" else {}
    shared = quick["all"] | section
    tuned_on = {key: shared[key] for key in ("model", "width", "epochs", "batch_size", "schedule") if key in shared}
    section = section.get(settings["scenario"], {}) if "scenario" in settings else section
    won = section.get("strategies", {}).get(record["strategy"])
    used = {**settings, **settings.get("options", {})}
    is_held = won is not None and all(used.get(key) == value for key, value in (won | tuned_on).items())
    return bool(record.get("tuned")) or is_held


def _protocols(job: Job, strategy: str, all_strategies: list[str]) -> list[str]:
    """Under `paper`, each method follows its own paper, and each paper's protocol gets its own ONE."""
    if job.protocol != "paper":
        return [job.protocol]
    methods = [name for name in all_strategies if name != "one"] if strategy == "one" else []
    return sorted({"stil-paper" if name in catalog.FOLLOW_STIL else "osn-paper" for name in methods or [strategy]})


def _run(job: Job, protocol: str, label: str, strategy: str, chosen: dict[str, Any], seed: int) -> Run:
    sections = protocol_file(protocol)
    if job.benchmark not in sections and protocol != "quick":
        listed = [name for name in sections if name in catalog.BENCHMARKS]
        raise InputError(f"{protocol} has no settings for {job.benchmark}, only for {', '.join(listed)}. Use quick.")
    values: dict[str, Any] = {}
    general = [sections.get("all", {}), sections.get(job.benchmark, {})]
    general.append(general[-1].get(job.scenario, {}))
    for section in general + [part.get("strategies", {}).get(strategy, {}) for part in general]:
        values |= section
    stream = values.get("benchmark_args", {}) | job.benchmark_args
    values = {
        key: value for key, value in values.items() if key in Training.model_fields or _takes_option(strategy, key)
    }
    departs = any(key in Training.model_fields and value != values.get(key) for key, value in chosen.items())
    is_part = job.tasks or job.shots or job.test_shots
    if protocol != "quick" and (departs or is_part or job.benchmark_args or job.scenario == "class"):
        protocol += "-modified"  # A shortened run must not pass for the paper's.
    if job.scenario != "task":
        values |= {"heads": "one"} | ({"infer_task": True} if _infers_tasks(strategy) else {})
    if strategy == "der":  # Avalanche's calls the model without a task.
        values["heads"] = "one"
    if catalog.is_hub_model(str(chosen.get("model"))):
        values.pop("width", None)  # The protocol's width belongs to the protocol's model.
    values |= chosen
    fixed = catalog.STRATEGIES[strategy].fixed if strategy in catalog.STRATEGIES else {}
    options = {**fixed, **{key: value for key, value in values.items() if key not in Training.model_fields}}
    if strategy in catalog.STRATEGIES:
        options = {key: _typed(key, value) for key, value in options.items()}
    training = {key: value for key, value in values.items() if key in Training.model_fields}
    shared = job.model_dump(include=set(Shared.model_fields)) | {"protocol": protocol, "benchmark_args": stream}
    return Run.checked({**shared, **training, "label": label, "strategy": strategy, "options": options, "seed": seed})


def _typed(key: str, value: Any) -> Any:
    """Text would pass for true, so a quoted number or flag is read, and any other text refused."""
    value = parse_value(value) if isinstance(value, str) else value
    require(key in catalog.TEXT_OPTIONS or not isinstance(value, str), key, value, "a number, true, false or none")
    return value


def _parse_variant(text: str) -> tuple[str, dict[str, Any]]:
    strategy, _, pairs = text.partition("@")
    if strategy not in catalog.STRATEGIES and not catalog.is_import_path(strategy):
        raise unknown("strategy", strategy, catalog.STRATEGIES)
    own = {key: parse_value(value) for key, value in parse_pairs(split_values(pairs) if pairs else []).items()}
    for key in own:
        _require_taker(key, [strategy])
    return strategy, own


def _options(strategy: str) -> tuple[str, ...]:
    return catalog.STRATEGIES[strategy].options if strategy in catalog.STRATEGIES else ()


def _takes_option(strategy: str, key: str) -> bool:
    return key in _options(strategy)


def _infers_tasks(strategy: str) -> bool:
    return "infer_task" in (
        _options(strategy) if strategy in catalog.STRATEGIES else catalog.named_arguments(strategy) or ()
    )


def _takes(strategy: str, key: str, all_strategies: Sequence[str] = ()) -> bool:
    """A user's own strategy is passed every argument, except one that is meant for ours and that it does not name."""
    if key in Training.model_fields or strategy in catalog.STRATEGIES:
        return key in Training.model_fields or _takes_option(strategy, key)
    is_for_ours = any(_takes_option(other, key) for other in all_strategies)
    return not is_for_ours or (named := catalog.named_arguments(strategy)) is None or key in named


def _require_taker(key: str, strategies: list[str]) -> None:
    if not any(_takes(strategy, key) for strategy in strategies):
        known = {*Training.model_fields, *(option for strategy in strategies for option in _options(strategy))}
        raise unknown(f"setting for {', '.join(dict.fromkeys(strategies))}:", key, known)


def _as_typed(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool | None) else str(value).replace(", ", ",")
