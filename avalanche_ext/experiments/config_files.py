"""Read YAML and JSON as people save them."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

import yaml

from avalanche_ext.errors import InputError
from avalanche_ext.experiments.catalog import STRATEGIES

MAX_BYTES = 2**20
MAX_DEPTH = 16
MAX_VALUES = 100_000


class _Loader(yaml.SafeLoader):
    """Numbers as in YAML 1.2: PyYAML would read 1e-3 as text, 010 as eight and 1:30 as ninety."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith((":int", ":float", ":timestamp"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _without_repeats([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("!whole", re.compile(r"[-+]?[0-9][0-9_]*$"), "-+0123456789")
_Loader.add_implicit_resolver(
    "!real", re.compile(r"[-+]?(\.[0-9]+|[0-9]+\.?[0-9]*)([eE][-+]?[0-9]+)?$"), "-+.0123456789"
)
_Loader.add_constructor("!whole", lambda _, node: int(node.value))
_Loader.add_constructor("!real", lambda _, node: float(node.value))


def parse_value(text: str) -> Any:
    """A value typed on the command line."""
    try:
        return None if text.lower() == "none" else _parse_yaml(text)
    except (yaml.YAMLError, ValueError):
        return text


def decode(raw: bytes) -> str:
    return raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")


def read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES >> 20} MiB")
        text = decode(raw)
        try:
            content = json.loads(text, object_pairs_hook=_without_repeats)
        except (json.JSONDecodeError, RecursionError):
            content = _parse_yaml(text)
        _check_size(content)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"Cannot read {path}: {cause}. Correct it, and save it as UTF-8 YAML or JSON.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no settings. Write lines such as `benchmark: pmnist`.")
    return content


def migrated(job: dict[str, Any]) -> dict[str, Any]:
    """Up to version 0.3, `stil+` took a `similarity_threshold` that did nothing. A job's file may still set it."""
    listed = job.get("strategies", ["stil"])
    names = [str(name) for name in (listed if isinstance(listed, list) else [listed])]
    kinds = {name.partition("@")[0] for name in names}
    if "stil+" not in kinds:
        return job
    for settings in (job.get("set"), job.get("sweep")) if kinds <= STRATEGIES.keys() - {"stil"} else ():
        if isinstance(settings, dict):
            settings.pop("similarity_threshold", None)
    unused = r"(?<=^stil\+)(@(?:.*,)?)similarity_threshold=[^,]*,?"
    return job | {"strategies": [re.sub(unused, r"\1", name).rstrip("@,") for name in names]}


def _parse_yaml(text: str) -> Any:
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested over {MAX_DEPTH} deep")
    root = yaml.compose(text, _Loader)
    _check_size(root)  # before merge keys multiply what aliases refer to
    return yaml.load(text, _Loader)


def _check_size(content: Any) -> None:
    pending, seen = [(content, 0)], 0
    while pending:
        value, depth = pending.pop()
        seen += 1
        if depth > MAX_DEPTH or seen > MAX_VALUES:
            raise ValueError(f"it is nested over {MAX_DEPTH} deep, or holds over {MAX_VALUES} values")
        if isinstance(value, yaml.MappingNode):
            value = [child for _, child in value.value]
        elif isinstance(value, yaml.SequenceNode):
            value = value.value
        children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        pending += [(child, depth + 1) for child in children]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} appears twice")
        mapping[key] = value
    return mapping
