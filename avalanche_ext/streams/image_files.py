"""Folders of images as people keep them."""

import re
import unicodedata
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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
WHITE_LEVELS = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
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
    """The files in each class folder. `white_level` checks that they are images."""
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
            yield path


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        if not path.is_file():
            raise OSError("not a regular file")
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path) as stored:
                yield stored
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombWarning, Image.DecompressionBombError) as error:
        raise InputError(
            f"Cannot read the image {path} ({error}). Save it again as PNG or JPEG, or remove it."
        ) from None


def _brightest_deep_pixel(image: Image.Image) -> int | None:
    """None for an image of 8 bits, of which only the header is read."""
    if image.mode == "F":
        raise ValueError("floating-point pixels have no known range")
    if not image.mode.startswith("I"):
        return None
    pixels = np.asarray(image)
    if not 0 <= pixels.min() <= pixels.max() <= WHITE_LEVELS[-1]:
        raise ValueError("pixels below 0 or above 16 bits have no known range")
    return int(pixels.max())


def white_level(splits: Iterable[Mapping[str, Sequence[Path]]]) -> int | None:
    """One for all the 16-bit images, so that a dim one stays dim. Sensors often fill only some of the bits.

    Every file's header is read, so that a bad one is named before training.
    """
    found = []
    for path in (path for files in splits for paths in files.values() for path in paths):
        with _opened(path) as stored:
            found.append(_brightest_deep_pixel(stored))
    deep = [brightest for brightest in found if brightest is not None]
    return min(level for level in WHITE_LEVELS if level >= max(deep)) if deep else None


def read_image(path: Path, size: int, white: int | None = None) -> Tensor:
    """Upright, in RGB on white, as (3, size, size) from 0 to 255.

    An image of 16 bits gives floats, of which 255 stands for `white`. Any other gives uint8.
    """
    with _opened(path) as stored:
        is_deep = _brightest_deep_pixel(stored) is not None
        image = ImageOps.exif_transpose(stored)
        if is_deep:  # Pillow would clip its values to 255.
            image = Image.fromarray((np.asarray(image) * (255 / (white or WHITE_LEVELS[-1]))).astype(np.float32))
        else:
            image = (_on_a_ground(image.convert("RGBA")) if image.has_transparency_data else image).convert("RGB")
        pixels = torch.from_numpy(np.array(image.resize((size, size), Image.Resampling.BILINEAR)))
    return pixels.expand(3, size, size) if is_deep else pixels.permute(2, 0, 1)


def _on_a_ground(image: Image.Image) -> Image.Image:
    """White, unless that would hide the drawing."""
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.asarray(on_white).min() < NEARLY_WHITE or not image.getchannel("A").getbbox():
        return on_white
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)


class ImageFiles(WholeBatchDataset):
    """The images of `classes`, labelled by their place in `classes`, whether or not `files` has them all."""

    _white: int | None = None  # Stored checkpoints may hold a dataset without one.

    def __init__(
        self,
        files: Mapping[str, Sequence[Path]],
        classes: Sequence[str],
        decoded: DecodedImages,
        white: int | None,
    ) -> None:
        self.classes, self._decoded, self._white = list(classes), decoded, white
        self.paths = [path for name in classes for path in files.get(name, ())]
        self.y = torch.tensor(
            [label for label, name in enumerate(classes) for _ in files.get(name, ())], dtype=torch.long
        )

    def __len__(self) -> int:
        return len(self.paths)

    def fetch(self, indices: Tensor) -> list[Tensor]:
        y = self.y[indices]
        dtype = torch.float32 if self._white else torch.uint8
        x = self._decoded.read(self, len(self), indices % len(self), self._decode, dtype)
        return [x.float().sub_(127.5).div_(64), y]

    def _decode(self, index: int) -> Tensor:
        return read_image(self.paths[index], self._decoded.size, self._white)

    def checksum(self) -> int:
        value = zlib.crc32(self.y.numpy().data, self._decoded.size | (self._white or 0) << 16)
        for path in self.paths:
            value = zlib.crc32(path.read_bytes(), value)
        return value
