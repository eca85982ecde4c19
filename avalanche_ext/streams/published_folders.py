"""Published sets of image files, in the layouts that they are passed around in."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

from avalanche_ext.errors import InputError
from avalanche_ext.streams.checks import compare_with_published
from avalanche_ext.streams.image_files import class_files, images_below, natural_key, subfolders
from avalanche_ext.streams.own_data import SPLITS
from avalanche_ext.streams.sources import Data, locate

Files = dict[str, list[Path]]


def not_mnist(data: Data) -> Files:
    root = locate(data, "notMNIST_small", "Unpack notMNIST_small.tar.gz from yaroslavvb.com/upload/notMNIST there.")
    files = class_files(root, skip_empty=True)  # It is published with two empty files.
    compare_with_published("notMNIST_small", root, map(len, files.values()), 10, 18_724)
    return files


def mini_imagenet(data: Data) -> Files:
    """A folder per class, such folders under train, val and test, or `images` beside CSV files. Splits are merged."""
    hint = "Put its 100 ImageNet classes (image-net.org) there, as one folder of 600 images per class."
    root = locate(data, "mini-imagenet", hint)
    folders = subfolders(root)
    if "images" in folders:
        files = _by_class(images_below(folders["images"]), folders["images"], _labels_in_tables(root))
    elif folders and all(name.lower() in SPLITS for name in folders):
        files = _merged(_by_class(images_below(folder), folder, {}) for folder in folders.values())
    else:
        files = class_files(root)
    compare_with_published("MiniImageNet", root, map(len, files.values()), 100, 60_000)
    return files


def tiny_imagenet(data: Data) -> tuple[Files, Files]:
    """The training and the validation images. The latter may have been sorted into a folder per class."""
    root = locate(data, "tiny-imagenet-200", "Unpack cs231n.stanford.edu/tiny-imagenet-200.zip there.", "tinyimagenet")
    train, annotations = class_files(root / "train"), root / "val" / "val_annotations.txt"
    lines = annotations.read_text(encoding="utf-8-sig", errors="replace").splitlines() if annotations.exists() else []
    named = {columns[0]: columns[1] for columns in map(str.split, lines) if len(columns) > 1}
    test = _by_class(images_below(root / "val"), root / "val", named)
    if unknown := sorted(test.keys() - train.keys()):
        raise InputError(
            f"{test[unknown[0]][0]} has no class among those of {root / 'train'}. Restore {annotations}, or sort the "
            "validation images into a folder per class."
        )
    sizes = (len(paths) + len(test.get(name, ())) for name, paths in train.items())
    compare_with_published("TinyImageNet", root, sizes, 200, 110_000)
    return train, test


def _labels_in_tables(root: Path) -> dict[str, str]:
    labels: dict[str, str] = {}
    for table in sorted(path for path in root.glob("*.csv") if not path.name.startswith(".")):
        rows = csv.reader(table.read_text(encoding="utf-8-sig", errors="replace").splitlines())
        labels |= {row[0].strip(): row[1].strip() for row in rows if len(row) > 1}
    return labels


def _by_class(paths: Iterable[Path], folder: Path, named: dict[str, str]) -> Files:
    """A table's word counts first, then the folder that an image lies in, then the ImageNet id in its name."""

    def class_of(path: Path) -> str:
        parts, imagenet_id = path.relative_to(folder).parts, re.match(r"n\d{8}", path.name)
        return named.get(path.name) or (parts[0] if len(parts) > 1 else imagenet_id[0] if imagenet_id else folder.name)

    return _merged({class_of(path): [path]} for path in paths)


def _merged(parts: Iterable[Files]) -> Files:
    """In the order of one folder per class, so that every layout gives the same tasks."""
    files: Files = {}
    for part in parts:
        for name, paths in part.items():
            files.setdefault(name, []).extend(paths)
    return {name: sorted(files[name], key=lambda p: natural_key(p.stem)) for name in sorted(files, key=natural_key)}
