"""Writes tiny data sets in the formats that the streams read."""

import struct

import numpy as np
import torch
from PIL import Image

CLASSES = ("café au lait", "class2", "class10")


def write_images(folder, classes=CLASSES, count=5, seed=0):
    draws = np.random.default_rng(seed)
    for label, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = draws.integers(0, 60, (10, 14), np.uint8)
            pixels[:, 3 * label : 3 * label + 3] += 190
            Image.fromarray(pixels).save(folder / name / f"{index}.png")


def archive(path, x=None, y=None):
    x = np.arange(24 * 36, dtype=np.uint8).reshape(24, 6, 6) if x is None else x
    y = np.arange(24) % 4 if y is None else y
    np.savez(path, x_train=x[:16], y_train=y[:16], x_test=x[16:], y_test=y[16:])
    return path


def write_idx(folder, count=40, classes=10, names=("train", "t10k")):
    """MNIST's files, as torchvision keeps them."""
    folder.mkdir(parents=True)
    for prefix in names:
        images = torch.randint(256, (count, 28, 28), dtype=torch.uint8).numpy().tobytes()
        (folder / f"{prefix}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, count, 28, 28) + images)
        (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, count) + bytes(i % classes for i in range(count))
        )


def save_archive(path, classes, shape, **more):
    y = np.arange(2 * classes) % classes
    x = np.broadcast_to(y.reshape(-1, *[1] * len(shape)), (len(y), *shape)).astype(np.uint8)
    np.savez(path, x_train=x, y_train=y, x_test=x[:classes], y_test=y[:classes], **more)
