"""NumPy archives with Keras's keys."""

import math
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch

from avalanche_ext.core.codec import MAX_RATIO
from avalanche_ext.errors import InputError
from avalanche_ext.streams.checks import compare_classes, compare_scales
from avalanche_ext.streams.tasks import Images, Task, normalised

KEYS = ("x_train", "y_train", "x_test", "y_test")
MAX_ARRAY_BYTES = 16 * 2**30


def read_arrays(path: Path, keys: tuple[str, ...] = KEYS) -> list[np.ndarray]:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path given as data.")
    try:
        with zipfile.ZipFile(path) as archive:
            held = [name.removesuffix(".npy") for name in archive.namelist()]
            if missing := [key for key in keys if key not in held]:
                raise InputError(f"{path} lacks {', '.join(missing)}. Save it with the keys {', '.join(keys)}.")
            return [_read_array(path, archive, key) for key in keys]
    except InputError:
        raise
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is cut short or is not a plain .npz archive ({error}). Copy or save it again."
        ) from None


def _read_array(path: Path, archive: zipfile.ZipFile, key: str) -> np.ndarray:
    with archive.open(f"{key}.npy") as member:
        version = np.lib.format.read_magic(member)
        header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, _, dtype = header(member)
        if math.prod(shape) * dtype.itemsize > MAX_ARRAY_BYTES:
            raise InputError(f"{key} in {path} is over {MAX_ARRAY_BYTES >> 30} GiB. Use a folder of images instead.")
        if math.prod(shape) * dtype.itemsize > min(
            archive.getinfo(member.name).file_size, MAX_RATIO * path.stat().st_size
        ):
            raise EOFError(f"{key} declares the shape {shape}, but holds fewer values")
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)


def read_archive(path: Path) -> Task:
    return from_arrays(str(path), *read_arrays(path))


def from_arrays(source: str, x_train: np.ndarray, y_train: np.ndarray, x_test: np.ndarray, y_test: np.ndarray) -> Task:
    """Labels may be numbers, text or one-hot rows. They are numbered in sorted order, over both parts."""
    labels = [_labels(source, "y_train", y_train, len(x_train)), _labels(source, "y_test", y_test, len(x_test))]
    if (labels[0].dtype.kind in "US") != (labels[1].dtype.kind in "US"):
        raise InputError(f"In {source}, one of y_train and y_test is text and the other numbers. Use one kind.")
    compare_classes(source, *(np.unique(part).tolist() for part in labels))
    numbered = torch.from_numpy(np.unique(np.concatenate(labels), return_inverse=True)[1]).split(len(labels[0]))
    train, test = _images(source, "x_train", x_train), _images(source, "x_test", x_test)
    if train.shape[1:] != test.shape[1:]:
        raise InputError(
            f"In {source}, x_train is {x_train.shape} but x_test is {x_test.shape}. Give samples one shape."
        )
    compare_scales(source, train, test)
    return normalised(Images(train, numbered[0]), Images(test, torch.cat(numbered[1:])))


def _labels(source: str, key: str, y: np.ndarray, samples: int) -> np.ndarray:
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and y.dtype.kind in "biuf" and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    if y.shape != (samples,) or not samples or (y.dtype.kind == "f" and not (np.isfinite(y) & (y == y.round())).all()):
        raise InputError(f"{key} in {source} must give one class to each of its {samples} samples, and at least one.")
    return y


def _images(source: str, key: str, x: np.ndarray) -> torch.Tensor:
    """(n, h, w), (n, h, w, c) and (n, c, h, w) become (n, c, h, w). Rows of features stay as they are."""
    if x.dtype.kind not in "biuf" or not 2 <= x.ndim <= 4 or (x.dtype.kind == "f" and not np.isfinite(x).all()):
        raise InputError(
            f"{key} in {source} must be finite numbers with 2 to 4 axes, not {x.dtype} of shape {x.shape}."
        )
    if not x.size:
        raise InputError(f"{key} in {source} has the shape {x.shape}, and so no values. Save the samples' features.")
    images = torch.from_numpy(np.ascontiguousarray(x, np.uint8 if x.dtype == np.uint8 else np.float32))
    if images.dim() == 3:
        return images[:, None]
    return images.permute(0, 3, 1, 2).contiguous() if images.dim() == 4 and images.shape[-1] <= 4 else images
