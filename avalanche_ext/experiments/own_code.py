"""A checksum of the code behind a user's strategy, model or benchmark, so that no edit gets an old run's result."""

import ast
import hashlib
import importlib
from collections.abc import Iterator
from pathlib import Path

from avalanche_ext.experiments import catalog


def code_checksum(name: str | None) -> str:
    """Of the module in an import path, and of all that it imports from its own folder or the current one. Comments and
    layout do not count. It is empty for any other name.
    """
    if name is None or not catalog.is_import_path(name) or name.startswith("avalanche_ext."):
        return ""
    parts = name.replace(":", ".").split(".")
    top = importlib.import_module(parts[0])
    places = [Path(place) for place in getattr(top, "__path__", None) or [getattr(top, "__file__", None) or "."]]
    # A library's version stands for its code, and reading all of one would take long.
    own = [place.parent for place in places if not {"site-packages", "dist-packages"} & {*place.parts}]
    if not own:
        return str(getattr(top, "__version__", ""))
    trees: dict[Path, str] = {}
    pending = [path for root in own for path in _files(root, parts)]
    while pending:
        if (path := pending.pop()) not in trees:
            trees[path] = ast.dump(tree := ast.parse(path.read_bytes()))
            pending += _imported_files(tree, path, [*own, Path.cwd()])
    return hashlib.sha256(repr(sorted(trees.values())).encode()).hexdigest()[:16]


def _imported_files(tree: ast.AST, path: Path, roots: list[Path]) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package, level = (node.module or "", node.level) if isinstance(node, ast.ImportFrom) else ("", 0)
            for root in path.parents[level - 1 : level] if level else roots:
                for alias in node.names:
                    yield from _files(root, f"{package}.{alias.name}".strip(".").split("."))


def _files(root: Path, parts: list[str]) -> list[Path]:
    """Importing `a.b` also runs `a`."""
    stems = [root.joinpath(*parts[:end]) for end in range(1, len(parts) + 1) if parts[0] != "avalanche_ext"]
    return [
        path.resolve() for stem in stems for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file()
    ]
