"""All that the job knows of a strategy. It is read from the class, so every name for that class gets the same."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from functools import cache
from typing import Any

from avalanche_ext.errors import InputError, require
from avalanche_ext.experiments import catalog

# SupervisedTemplate's arguments and ours, which the job sets itself or which no file can hold.
_NO_OPTIONS = {"self", "model", "optimizer", "criterion", "train_mb_size", "train_epochs", "eval_mb_size", "device"}
_NO_OPTIONS |= {"plugins", "evaluator", "seed", "method", "extra_parts"}
_LOOP_OPTIONS = {"eval_every", "peval_mode"}


@dataclass(frozen=True)
class Description:
    make: Callable[..., Any]
    short_name: str | None
    family: str | None  # the short name of the class or of its nearest base, under which protocols hold its settings
    title: str
    paper: str
    needs_task_labels: bool
    search: dict[str, Any] | None  # None if it has nothing to tune
    departures: dict[str, list[Any]]
    additions: dict[str, dict[str, Any]]
    preset: dict[str, Any]  # what the job sets unless the user does
    options: set[str]  # the arguments that can be set
    fixed: set[object]  # those that its constructor sets itself, so that no protocol or search may
    defaults: dict[str, Any]  # of those that a result file can hold
    takes_any: bool

    @property
    def is_made_of_parts(self) -> bool:
        """Such a strategy keeps each task's head and statistics itself."""
        return hasattr(self.make, "plugin_type")


def describe(name: str) -> Description:
    return _describe(catalog.resolve("strategy", name, catalog.STRATEGIES))


@cache
def _describe(make: Any) -> Description:
    kind = getattr(make, "func", make)  # A partial is described by its class.
    if hasattr(kind, "parts") and hasattr(kind, "before_backward"):
        raise InputError(f"{kind.__name__} is a plugin. Name the ContinualStrategy whose plugin_type it is.")
    known = {catalog.resolve("strategy", name, catalog.STRATEGIES): name for name in catalog.STRATEGIES}
    bases = getattr(kind, "__mro__", ())
    inits = [inspect.unwrap(base.__init__) for base in bases[:-1]] or [kind]
    parameters = [parameter for init in reversed(inits) for parameter in inspect.signature(init).parameters.values()]
    named = {p.name: p.default for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    for field in fields(kind.plugin_type) if hasattr(kind, "plugin_type") else ():
        named |= {} if field.default_factory is MISSING else {field.name: field.default_factory()}
    fixed = set().union(*map(_keywords_passed_by, inits if bases else ()))
    named |= getattr(make, "keywords", {})
    titles = (vars(holder).get("title") for holder in (kind, vars(kind).get("plugin_type", kind)))
    search, paper = getattr(kind, "search", {}), getattr(kind, "paper", "osn-paper")
    require(search is None or isinstance(search, dict), f"{kind.__name__}.search", search, "a dict of ranges")
    require(paper in catalog.PAPERS, f"{kind.__name__}.paper", paper, " or ".join(catalog.PAPERS))
    return Description(
        make,
        short_name=known.get(make),
        family=next((known[base] for base in bases if base in known), None),
        title=next((title for title in titles if isinstance(title, str)), kind.__name__),
        paper=paper,
        needs_task_labels=getattr(kind, "needs_task_labels", False),
        search=search,
        departures=getattr(kind, "departures", {}),
        additions=getattr(kind, "additions", {}),
        preset=getattr(kind, "preset", {}),
        options=set(getattr(kind, "settable", named.keys() - _NO_OPTIONS)),
        fixed=fixed,
        defaults={
            key: v for key, v in named.items() if key not in _NO_OPTIONS | _LOOP_OPTIONS | fixed and _is_plain(v)
        },
        # Avalanche's templates refuse a keyword that none of their constructors names.
        takes_any=not hasattr(kind, "PLUGIN_CLASS") and any(p.kind == p.VAR_KEYWORD for p in parameters),
    )


def _keywords_passed_by(init: Any) -> set[object]:
    """The arguments that a user's constructor sets itself, as in `super().__init__(energy=0.9, **kwargs)`."""
    if not inspect.isfunction(init) or init.__module__.partition(".")[0] in ("avalanche", "avalanche_ext"):
        return set()
    constants = (each if isinstance(each, tuple) else (each,) for each in init.__code__.co_consts)
    return set().union(*constants) - inspect.signature(init).parameters.keys() - _NO_OPTIONS


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, [*value, *value.values()] if isinstance(value, dict) else value))
    return type(value) in (bool, int, float, str, type(None))
