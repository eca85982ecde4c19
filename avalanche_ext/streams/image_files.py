"""Folders of images as people keep them."""

import re
import unicodedata
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from avalanche_ext.datasets.batches import WholeBatchDataset
from avalanche_ext.errors import InputError
from avalanche_ext.streams.image_cache import DecodedImages

MAX_DEPTH = 8
NEARLY_WHITE = 240
LEFT_BEHIND = {
    "thumbs.db",
    "ehthumbs.db",
    "desktop.ini",
    "icon\r",
    "__macosx",
    "@eadir",
    "$recycle.bin",
    "readme",
    "license",
}
NOT_IMAGES = {".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".xmp", ".aae", ".yaml", ".yml", ".lnk"}
DRAFTS = (".bak", ".tmp", ".swp", ".orig", "~", "#", ":zone.identifier")


def plain_name(path: Path) -> str:
    """macOS spells accents with two code points, and other systems with one."""
    return unicodedata.normalize("NFC", path.name)


def natural_key(name: str) -> tuple[list[int | str], str]:
    """`task2` before `task10`, whatever the letter case."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name.casefold()))], name


def entries(folder: Path) -> list[Path]:
    try:
        kept = [path for path in folder.iterdir() if not _is_clutter(path)]
    except OSError as error:
        raise InputError(
            f"Cannot read the folder {folder}: {error.strerror}. Check the path and its permissions."
        ) from None
    # By stem, so that converting an image to another format keeps its place.
    return sorted(kept, key=lambda p: (natural_key(plain_name(p if p.is_dir() else Path(p.stem))), p.name))


def _is_clutter(path: Path) -> bool:
    name = path.name.lower()
    if name.startswith((".", "~$")) or name in LEFT_BEHIND:
        return True
    return (name.endswith(DRAFTS) or path.suffix.lower() in NOT_IMAGES) and not path.is_dir()


def subfolders(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in entries(folder):
        if not path.is_dir():
            if path.suffix.lower() in Image.registered_extensions() and path.suffix.lower() != ".pdf":
                raise InputError(f"{path} is in no class folder. Move it into one, or out of the data folder.")
        elif found.setdefault(plain_name(path), path) != path:
            raise InputError(f"{folder} has two folders named {plain_name(path)!r}. Merge them.")
    return found


def class_files(folder: Path, skip_empty: bool = False) -> dict[str, list[Path]]:
    """The images in each class folder. Every file's header is read, so that a bad one is named before training."""
    classes = {name: list(images_below(path, skip_empty)) for name, path in subfolders(folder).items()}
    if not classes:
        raise InputError(f"{folder} has no class folders. Put each class's images in a folder of its own.")
    for name, files in classes.items():
        if not files:
            raise InputError(f"The class folder {folder / name} has no images. Add some, or remove it.")
    return classes


def images_below(folder: Path, skip_empty: bool = False, depth: int = 0) -> Iterator[Path]:
    if depth > MAX_DEPTH:
        raise InputError(f"{folder} is over {MAX_DEPTH} folders deep in its class. Flatten it, or remove a link loop.")
    for path in entries(folder):
        if path.is_dir():
            yield from images_below(path, skip_empty, depth + 1)
        elif not skip_empty or path.stat().st_size:
            read_image(path, None)
            yield path


def read_image(path: Path, size: int | None) -> Tensor:
    """Upright, in RGB on white, as uint8 (3, size, size). With no size, only the header is checked."""
    try:
        if not path.is_file():
            raise OSError("not a regular file")
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path) as stored:
                if size is None:
                    if stored.mode in ("I", "F"):  # Only their pixels show whether they can be read.
                        _as_rgb(stored)
                    return torch.empty(0)
                image = _as_rgb(ImageOps.exif_transpose(stored)).resize((size, size), Image.Resampling.BILINEAR)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombWarning, Image.DecompressionBombError) as error:
        raise InputError(
            f"Cannot read the image {path} ({error}). Save it again as PNG or JPEG, or remove it."
        ) from None
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no known range")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit values to 255.
        pixels = np.asarray(image)
        if not 0 <= pixels.min() <= pixels.max() < 2**16:
            raise ValueError("pixels below 0 or above 16 bits have no known range")
        image = Image.fromarray((pixels / (257 if pixels.max() > 255 else 1)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = _on_a_ground(image.convert("RGBA"))
    return image.convert("RGB")


def _on_a_ground(image: Image.Image) -> Image.Image:
    """White, unless that would hide the drawing."""
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.asarray(on_white).min() < NEARLY_WHITE or not image.getchannel("A").getbbox():
        return on_white
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)


class ImageFiles(WholeBatchDataset):
    """The images of `classes`, labelled by their place in `classes`, whether or not `files` has them all."""

    def __init__(self, files: Mapping[str, Sequence[Path]], classes: Sequence[str], decoded: DecodedImages) -> None:
        self.classes, self._decoded = list(classes), decoded
        self.paths = [path for name in classes for path in files.get(name, ())]
        self.y = torch.tensor(
            [label for label, name in enumerate(classes) for _ in files.get(name, ())], dtype=torch.long
        )

    def __len__(self) -> int:
        return len(self.paths)

    def fetch(self, indices: Tensor) -> list[Tensor]:
        y = self.y[indices]
        x = self._decoded.read(self, len(self), indices % len(self), self._decode)
        return [x.float().sub_(127.5).div_(64), y]

    def _decode(self, index: int) -> Tensor:
        return read_image(self.paths[index], self._decoded.size)

    def checksum(self) -> int:
        value = zlib.crc32(self.y.numpy().data, self._decoded.size)
        for path in self.paths:
            value = zlib.crc32(path.read_bytes(), value)
        return value
