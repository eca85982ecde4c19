"""The names that the command line knows. Imports nothing heavy, so that a wrong name is answered at once."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from avalanche_ext.errors import InputError


class Entry(NamedTuple):
    path: str
    fixed: dict[str, Any] = {}


_BASELINES = "avalanche_ext.experiments.baselines"
_OURS = {"stil": "STIL", "osn": "OSN", "stil+": "STILPlus", "osn+": "OSNPlus", "gpm": "GPM", "wsn": "WSN", "one": "ONE"}
_OURS |= {kind.lower(): kind for kind in ("TRGP", "CUBER", "SGP", "DFGP", "SupSup")}
_OTHERS = "Naive EWC LwF GEM AGEM Replay DER SI MAS PackNet PNN"
STRATEGIES = {
    **{name: Entry(f"avalanche_ext.{kind}") for name, kind in _OURS.items()},
    "one-warm": Entry(f"{_BASELINES}.WarmONE"),
    "one-rounded": Entry(f"{_BASELINES}.RoundedONE"),
    "joint": Entry(f"{_BASELINES}.Joint"),
    "prototypes": Entry("avalanche_ext.experiments.prototypes.Prototypes"),
    "router": Entry("avalanche_ext.experiments.router_alone.RouterAlone"),
    **{kind.lower(): Entry(f"{_BASELINES}.{kind}") for kind in _OTHERS.split()},
}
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

PAPERS = ["stil-paper", "osn-paper", "gpm-paper"]
PROTOCOLS = ["quick", "paper", *PAPERS]


def resolve(kind: str, name: str, known: dict[str, Entry]) -> Callable[..., Any]:
    if str(Path.cwd()) not in sys.path:  # An installed command does not look in the current folder.
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(known[name].path if name in known else name)
    except AttributeError as error:
        raise InputError(f"Cannot import the {kind} {name} ({error}). Check its spelling.") from None
    except (ImportError, ValueError) as error:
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


def is_hub_model(name: str) -> bool:
    """Such as facebook/dinov2-small, or the path of a folder that holds such a model."""
    return "/" in name


def is_import_path(name: str) -> bool:
    return ("." in name or ":" in name) and all(part.isidentifier() for part in name.replace(":", ".", 1).split("."))
