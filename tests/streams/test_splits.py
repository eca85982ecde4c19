"""Splits that disagree, and pixels that are easy to misread."""

import numpy as np
import pytest
import torch
from PIL import Image

from avalanche_ext.errors import InputError
from avalanche_ext.streams import from_archive, from_folder
from avalanche_ext.streams.image_files import read_image, white_level
from tests.helpers.data_files import write_images

X, Y = np.random.default_rng(0).integers(256, size=(80, 6, 6)), np.arange(80) % 4


def read(tmp_path, **changes):
    np.savez(tmp_path / "data.npz", **{"x_train": X, "y_train": Y, "x_test": X, "y_test": Y} | changes)
    return from_archive(tmp_path / "data.npz", tasks=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_train": Y + 1}, "only the test split has the class 0, and only the training split has the class 4"),
        ({"x_test": X / 255}, "x_train runs from 0 to 255, and x_test from 0 to 1. Scale both alike"),
    ],
)
def test_splits_that_disagree_are_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"y_train": Y.clip(1)}, "only the test split has the class 0, so"), ({"x_test": X - 128}, "means lie far apart")],
)
def test_splits_that_may_disagree_are_named(tmp_path, changes, message):
    with pytest.warns(UserWarning, match=message):
        assert len(read(tmp_path, **changes).train_stream) == 2


def test_class_folders_that_are_named_differently_are_refused(tmp_path):
    write_images(tmp_path / "train", ["c1", "c2", "c3"])
    write_images(tmp_path / "test", ["c1", "c2", "c3s"])
    with pytest.raises(InputError, match="test split has the class 'c3s'.*training split has the class 'c3'"):
        from_folder(tmp_path, tasks=1)


@pytest.mark.parametrize(("dtype", "scale"), [(np.int32, 1), (np.int32, 257), (np.uint16, 1), (np.uint16, 257)])
def test_deep_pixels_give_the_same_image(tmp_path, dtype, scale):
    Image.fromarray((X[0] // 2).astype(np.uint8)).save(tmp_path / "plain.png")
    Image.fromarray((X[0] // 2 * scale).astype(dtype)).save(tmp_path / "deep.tif")
    deep = read_image(tmp_path / "deep.tif", 6, white_level([{"class": [tmp_path / "deep.tif"]}]))
    assert torch.equal(deep, read_image(tmp_path / "plain.png", 6).float())


def test_pixels_of_no_known_range_are_refused_at_the_start(tmp_path):
    Image.fromarray((X[0] << 20).astype(np.int32)).save(tmp_path / "deep.tif")
    with pytest.raises(InputError, match="no known range"):
        white_level([{"class": [tmp_path / "deep.tif"]}])


@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_a_transparent_ground_stays_visible(tmp_path, ink):
    drawn = np.eye(6, dtype=np.uint8) * 255
    Image.fromarray(np.stack([np.full_like(drawn, ink), drawn], -1)).save(tmp_path / "drawing.png")
    assert (read_image(tmp_path / "drawing.png", 6)[0].numpy() == (drawn if ink else 255 - drawn)).all()
