"""The names that the command line knows. Imports nothing heavy, so that a wrong name is answered at once."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from avalanche_ext.errors import InputError


class Entry(NamedTuple):
    path: str
    options: tuple[str, ...] = ()
    fixed: dict[str, Any] = {}


_BASELINES = "avalanche_ext.experiments.baselines"
_ROUTING = ("infer_task", "router_size")
_COMMON = ("pretrained", "allow_revisit", *_ROUTING)
_BASES = (*_COMMON, "energy", "energy_step", "centred", "basis_samples")
_DETECTOR = ("kept_samples", "similarity_threshold", "top_k", "similarity_rule", "layer_wise", "compared_tasks")
_TRANSFER = ("similarity_loss", "transfer_head", "open_similar", "patience", "refresh_statistics")
_MASKS = (*_COMMON, "density", "score_lr")
_SHARING = (*_MASKS, "shared_fraction", "rho", "mixup_weight", "mixup_alpha", "ascent_every")
_CHANGES = ("task_bytes", "forward_transfer", "head_from_means")
_RELATED = ("backward_transfer", "kept_samples", "blend", "similarity_threshold")

STRATEGIES = {
    "stil": Entry("avalanche_ext.STIL", (*_BASES, *_DETECTOR, *_TRANSFER)),
    "osn": Entry("avalanche_ext.OSN", (*_SHARING, "energy", "centred", "basis_samples", "kept_directions")),
    "stil+": Entry("avalanche_ext.STILPlus", (*_COMMON, *_CHANGES, *_RELATED)),
    "osn+": Entry("avalanche_ext.OSNPlus", (*_SHARING, *_CHANGES)),
    "gpm": Entry("avalanche_ext.GPM", _BASES),
    "wsn": Entry("avalanche_ext.WSN", _MASKS),
    "one": Entry("avalanche_ext.ONE", _ROUTING),
    "one-warm": Entry("avalanche_ext.ONE", _ROUTING, {"warm_start": True}),
    "one-rounded": Entry(
        "avalanche_ext.STILPlus", ("task_bytes", *_ROUTING), {"forward_transfer": False, "head_from_means": False}
    ),
    "joint": Entry(f"{_BASELINES}.Naive"),
    "prototypes": Entry("avalanche_ext.experiments.prototypes.Prototypes"),
    "router": Entry("avalanche_ext.experiments.router_alone.RouterAlone", ("pretrained", "head_from_means", *_ROUTING)),
    "naive": Entry(f"{_BASELINES}.Naive"),
    "ewc": Entry(f"{_BASELINES}.EWC", ("ewc_lambda", "mode", "decay_factor"), {"ewc_lambda": 100.0}),
    "lwf": Entry(f"{_BASELINES}.LwF", ("alpha", "temperature"), {"alpha": 1.0, "temperature": 2.0}),
    "gem": Entry(f"{_BASELINES}.GEM", ("patterns_per_exp", "memory_strength"), {"patterns_per_exp": 200}),
    "agem": Entry(f"{_BASELINES}.AGEM", ("patterns_per_exp", "sample_size"), {"patterns_per_exp": 200}),
    "replay": Entry(f"{_BASELINES}.Replay", ("mem_size",), {"mem_size": 200}),
    "der": Entry(f"{_BASELINES}.DER", ("mem_size", "alpha", "beta"), {"mem_size": 200}),
    "si": Entry(f"{_BASELINES}.SI", ("si_lambda", "eps"), {"si_lambda": 100.0, "eps": 1e-3}),
    "mas": Entry(f"{_BASELINES}.MAS", ("lambda_reg", "alpha")),
    "packnet": Entry(f"{_BASELINES}.PackNet", ("prune_proportion", "post_prune_epochs"), {"prune_proportion": 0.75}),
    "pnn": Entry(f"{_BASELINES}.PNN"),
}
_TITLES = {"stil+": "STILPlus", "osn+": "OSNPlus", "one-warm": "ONE, warm start", "one-rounded": "ONE, rounded"}
_TITLES |= {"lwf": "LwF", "agem": "A-GEM", "packnet": "PackNet", "joint": "Joint", "naive": "Naive", "replay": "Replay"}
_TITLES |= {"prototypes": "Class means", "router": "Router alone"}
TEXT_OPTIONS = ("similarity_rule", "mode")
DEFAULT_STRATEGIES = ["stil", "osn", "stil+", "osn+", "one", "naive", "ewc", "lwf", "gem"]

_STREAMS = "avalanche_ext.streams"
BENCHMARKS = {
    "permuted-digits": Entry(f"{_STREAMS}.permuted_digits"),
    "pmnist": Entry(f"{_STREAMS}.pmnist"),
    "split-mnist": Entry(f"{_STREAMS}.split_mnist"),
    "cifar100": Entry(f"{_STREAMS}.cifar100"),
    "cifar100-superclass": Entry(f"{_STREAMS}.cifar100_superclass"),
    "cifar100-50": Entry(f"{_STREAMS}.cifar100", fixed={"classes_per_task": 2}),
    "mini-imagenet": Entry(f"{_STREAMS}.mini_imagenet"),
    "tiny-imagenet": Entry(f"{_STREAMS}.tiny_imagenet"),
    "5-datasets": Entry(f"{_STREAMS}.five_datasets"),
    "femnist10": Entry(f"{_STREAMS}.femnist10"),
    "mixed": Entry(f"{_STREAMS}.mixed"),
    "femnist-1": Entry(f"{_STREAMS}.femnist"),
    "femnist-2": Entry(f"{_STREAMS}.femnist", fixed={"tasks": 35}),
    "fceleba-1": Entry(f"{_STREAMS}.fceleba"),
    "fceleba-2": Entry(f"{_STREAMS}.fceleba", fixed={"tasks": 20}),
    "emnist-femnist": Entry(f"{_STREAMS}.emnist_femnist"),
    "cifar100-fceleba": Entry(f"{_STREAMS}.cifar100_fceleba"),
    "folder": Entry(f"{_STREAMS}.from_folder"),
    "texts": Entry(f"{_STREAMS}.from_csv"),
}

MODELS = {
    "mlp": Entry("avalanche_ext.models.mlp"),
    "convnet": Entry("avalanche_ext.models.convnet"),
    "alexnet": Entry("avalanche_ext.models.alexnet"),
    "lenet5": Entry("avalanche_ext.models.lenet5"),
    "reduced-resnet18": Entry("avalanche_ext.models.reduced_resnet18"),
    "strided-resnet18": Entry("avalanche_ext.models.reduced_resnet18", fixed={"stride": 2}),
    "tiny-imagenet-net": Entry("avalanche_ext.models.tiny_imagenet_net"),
}

PROTOCOLS = ["quick", "paper", "stil-paper", "osn-paper"]
FOLLOW_STIL = ("stil", "stil+", "gpm")


def resolve(kind: str, name: str, known: dict[str, Entry]) -> Callable[..., Any]:
    if str(Path.cwd()) not in sys.path:  # An installed command does not look in the current folder.
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(known[name].path if name in known else name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import the {kind} {name} ({error}). Write it as package.module.name.") from None


def call(name: str, make: Callable[..., Any], offered: dict[str, Any], given: dict[str, Any]) -> Any:
    """Pass all that is `given`, and whatever is `offered` that `make` names."""
    signature = inspect.signature(make)
    arguments = {**{key: value for key, value in offered.items() if key in signature.parameters}, **given}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"Cannot call {name}: {error}. It takes: {', '.join(signature.parameters)}.") from None
    return make(**arguments)


def named_arguments(path: str) -> set[str] | None:
    """The arguments that a user's own strategy names, which this imports. None for a function that takes any."""
    make = resolve("strategy", path, STRATEGIES)
    callables = [kind.__init__ for kind in make.__mro__] if isinstance(make, type) else [make]  # type: ignore[misc]
    parameters = [parameter for each in callables for parameter in inspect.signature(each).parameters.values()]
    takes_any = not isinstance(make, type) and any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    return None if takes_any else {parameter.name for parameter in parameters}


def default_options(strategy: str) -> dict[str, Any]:
    """The defaults of one of our own methods, which this imports. It is empty for any other strategy."""
    made = pkgutil.resolve_name(STRATEGIES[strategy].path) if strategy in STRATEGIES else None
    declared = fields(made.plugin_type) if made and hasattr(made, "plugin_type") else ()
    return {field.name: field.default for field in declared if field.name != "extra_parts"}


def title(strategy: str) -> str:
    is_known = strategy in STRATEGIES
    return _TITLES.get(strategy, strategy.upper()) if is_known else strategy.replace(":", ".").rpartition(".")[2]


def is_hub_model(name: str) -> bool:
    """Such as facebook/dinov2-small, or the path of a folder that holds such a model."""
    return "/" in name


def is_import_path(name: str) -> bool:
    return ("." in name or ":" in name) and all(part.isidentifier() for part in name.replace(":", ".", 1).split("."))
