"""Users' folders, archives and settings files, clean and as people really keep them."""

import json
import shutil
import unicodedata
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from avalanche_ext.errors import InputError
from avalanche_ext.experiments.cli import main
from avalanche_ext.experiments.config_files import read_config
from avalanche_ext.experiments.settings import Job
from avalanche_ext.streams import from_archive, from_folder, image_cache
from tests.helpers import data_of
from tests.helpers.data_files import CLASSES, archive, write_images


@pytest.fixture
def clean(tmp_path):
    for seed, task in enumerate(("task2", "task10")):
        for split in ("train", "test"):
            write_images(tmp_path / "clean" / task / split, seed=seed)
    return tmp_path / "clean"


def contents(benchmark):
    return [data_of(experience) for experience in (*benchmark.train_stream, *benchmark.test_stream)]


def assert_same(a, b, levels=0):
    torch.testing.assert_close(contents(a), contents(b), atol=levels / 64, rtol=0)


def save_rotated(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path.with_suffix(".png"), exif=exif)


RESAVE = {
    "rgb": lambda image, path: image.convert("RGB").save(path.with_suffix(".BMP")),
    "alpha": lambda image, path: image.convert("RGBA").save(path.with_suffix(".PNG")),
    "palette": lambda image, path: image.convert("P").save(path.with_suffix(".gif")),
    "16 bits": lambda image, path: Image.fromarray(np.asarray(image).astype(np.uint16) * 257).save(path),
    "cmyk": lambda image, path: image.convert("CMYK").save(path.with_suffix(".TIFF")),
    "webp": lambda image, path: image.save(path.with_suffix(".webp"), lossless=True),
    "no extension": lambda image, path: image.save(path.with_suffix(""), "PNG"),
    "exif": save_rotated,
}


@pytest.mark.parametrize("variant", RESAVE)
def test_any_format_gives_the_same_samples(clean, variant):
    messy = shutil.copytree(clean, clean.with_name("messy"))
    for path in sorted(messy.rglob("*.png"))[::2]:
        image = Image.open(path).copy()
        path.unlink()
        RESAVE[variant](image, path)
    assert_same(from_folder(messy), from_folder(clean), levels=variant == "16 bits")  # It is resized without rounding.


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_deep_images_keep_every_level_on_one_scale_that_no_other_task_changes(bits, tmp_path):
    levels = {"a": 200, "b": 201, "c": 2**bits - 1}
    for task, own in (("1", levels), ("2", {"a": 0, "b": 65535})):
        for split, names in (("train", list(own)), ("test", "ab")):
            for name in names:
                (folder := tmp_path / task / split / name).mkdir(parents=True)
                Image.fromarray(np.full((4, 4), own[name], np.uint16)).save(folder / "0.png")
    task = from_folder(tmp_path).parts[0]
    for part in (task.train, task.test, task.train):  # The last comes from the cache.
        x = part.fetch(torch.arange(len(part)))[0]
        read = (x.double().mean((1, 2, 3)) * 64 + 127.5) / 255 * (2**bits - 1)
        assert read.round().tolist() == list(levels.values())[: len(part)]


def test_copies_of_a_file_are_never_on_both_sides(tmp_path):
    write_images(tmp_path)
    for path in list(tmp_path.rglob("*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    (task,) = from_folder(tmp_path, tasks=1).parts
    train, test = ({path.read_bytes() for path in part.paths} for part in (task.train, task.test))
    assert not train & test and (len(task.train), len(task.test)) == (24, 6)


def test_clutter_letter_case_and_accents_change_nothing(clean):
    messy = shutil.copytree(clean, clean.with_name("messy [1]"))
    for folder in [messy, *filter(lambda path: path.is_dir(), messy.rglob("*"))]:
        for name in (
            ".DS_Store",
            "._0.png",
            "Thumbs.db",
            "desktop.ini",
            "notes.txt",
            "0.png~",
            "0.png:Zone.Identifier",
        ):
            (folder / name).write_text("x")
        for name in ("__MACOSX", ".ipynb_checkpoints"):
            (folder / name).mkdir()
    (messy / "task2/test" / CLASSES[0]).rename(messy / "task2/test" / unicodedata.normalize("NFD", CLASSES[0]))
    (messy / "task2/train").rename(messy / "task2/Train")
    assert_same(from_folder(messy), from_folder(clean))


def test_order_is_natural_and_a_class_keeps_its_label_when_a_split_lacks_it(clean):
    shutil.rmtree(clean / "task2/test/class2")
    Image.new("RGB", (300, 40)).save(clean / "task10/train/class2/other size.jpg")
    benchmark = from_folder(clean)
    assert benchmark.parts[0].train.classes == list(CLASSES)
    assert data_of(benchmark.test_stream[0])[1].tolist() == [0] * 5 + [2] * 5
    assert data_of(benchmark.train_stream[1])[0].shape == (16, 3, 32, 32)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "task2/train/class2/9.jpg").write_text("not an image"), "Cannot read the image .*9.jpg"),
        (lambda root: (root / "task2/train/class2/9.png").symlink_to("absent"), "Cannot read the image .*9.png"),
        (lambda root: (root / "task2/train/empty").mkdir(), "empty has no images"),
        (lambda root: shutil.rmtree(root / "task10/test"), "task10 has no test folder"),
        (lambda root: shutil.copy(root / "task2/train/class2/0.png", root / "task2/train"), "0.png is in no class"),
        (lambda root: shutil.copytree(root / "task2/test", root / "task2/val"), "task10 has no val folder"),
        (lambda root: (root / "task2/test/class2").rename(root / "task2/test/Class2"), "differ only in case"),
        (lambda root: (root / "task2/train/class2/loop").symlink_to("."), "folders deep"),
    ],
)
def test_faults_are_named(clean, damage, message):
    damage(clean)
    with pytest.raises(InputError, match=message):
        from_folder(clean)


def test_images_are_read_as_needed_and_a_cut_one_is_named_then(clean, monkeypatch):
    monkeypatch.setattr(image_cache, "MAX_BYTES", 0)
    first = from_folder(clean).train_stream[0]
    data_of(first)
    path = clean / "task2/train/class2/3.png"
    path.write_bytes(path.read_bytes()[:90])
    with pytest.raises(InputError, match="3.png"):
        data_of(first)


def test_a_flat_folder_is_dealt_into_tasks_with_a_test_split(tmp_path):
    write_images(tmp_path, ("bus", "car", "test", "train"), count=10)
    parts = from_folder(tmp_path, tasks=2).parts
    assert [task.train.classes for task in parts] == [["bus", "car"], ["test", "train"]]
    assert (len(parts[0].train), len(parts[0].test)) == (16, 4)
    assert not set(parts[0].train.paths) & set(parts[0].test.paths)
    with pytest.raises(InputError, match="--tasks with a number from 1 to 2"):
        from_folder(tmp_path)


def test_the_default_settings_learn_a_small_folder_and_changed_data_is_run_again(clean, tmp_path):
    def run():
        arguments = [
            "--benchmark",
            "folder",
            "--data",
            str(clean),
            "--strategies",
            "stil+",
            "--out",
            str(tmp_path / "out"),
        ]
        assert main(["compare", *arguments]) == 0
        return json.loads((tmp_path / "out/results.json").read_text())["runs"][0]

    assert run()["acc"] == 1
    shutil.copy(clean / "task2/test/class2/0.png", clean / "task2/test/class10/0.png")
    assert run()["acc"] < 1


def test_archives_in_kerass_shapes_mean_the_same(tmp_path):
    x, y = np.arange(24 * 36, dtype=np.uint8).reshape(24, 6, 6), np.arange(24) % 4
    expected = from_archive(archive(tmp_path / "a.npz"), 2)
    assert [data_of(e)[1].tolist() for e in expected.test_stream] == [[0, 1, 0, 1]] * 2
    labels = (y[:, None], np.eye(4)[y], 10.0 * y + 1, np.array(list("abcd"))[y])
    for other in [*({"y": v} for v in labels), *({"x": v} for v in (x[..., None], x[:, None], x.astype(">f8")))]:
        assert_same(from_archive(archive(tmp_path / "b.npz", **other), 2), expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "cut short"),
        (lambda path: np.savez(path, x=[1]), "lacks x_train"),
        (lambda path: archive(path, y=np.arange(20)), "y_test .* one class to each"),
        (lambda path: archive(path, y=np.linspace(0, 1, 24)), "y_train .* one class to each"),
        (lambda path: archive(path, x=np.full((24, 6), np.nan)), "finite"),
        (lambda path: archive(path, y=np.array([None] * 24)), "not a plain .npz"),
        (lambda path: path.unlink(), "no file"),
    ],
)
def test_bad_archives_are_named(tmp_path, damage, message):
    damage(path := archive(tmp_path / "a.npz"))
    with pytest.raises(InputError, match=message):
        from_archive(path, 2)


CONFIG = "benchmark: pmnist\nseeds: [1, 010]\nset:\n  lr: 1e-3\n  task_bytes: 20_000\n"
EXPECTED = {"benchmark": "pmnist", "seeds": [1, 10], "set": {"lr": 0.001, "task_bytes": 20000}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [CONFIG, CONFIG.replace("\n", "\r\n"), json.dumps(EXPECTED, indent="\t")])
def test_settings_files_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "config").write_bytes(text.encode(encoding))
    assert read_config(tmp_path / "config") == EXPECTED


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "Did you mean 'epochs'"),
        ("epochs: 3\nepochs: 4", "'epochs' appears twice"),
        ('{"epochs": 3, "epochs": 4}', "'epochs' appears twice"),
        ("epochs: yes", "epochs cannot be True"),
        ("epochs: [3", "line 1"),
        ("", "holds no settings"),
        ("a: !!python/object/apply:print [1]", "constructor"),
        pytest.param("a: " + "[" * 50_000, "nested over", id="deep"),
        pytest.param(ALIASES, "values", id="aliases"),
        pytest.param("#" * 2**21, "over 1 MiB", id="large"),
    ],
)
def test_bad_settings_files_are_named(tmp_path, text, message):
    (tmp_path / "config").write_text(text)
    with pytest.raises(InputError, match=message):
        Job.checked(read_config(tmp_path / "config"))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [({"x": np.zeros((24, 0))}, "and so no values"), ({"y": np.array([np.inf, 1, 2, 3] * 6)}, "must give one class")],
)
def test_an_archive_without_features_or_with_an_infinite_label_is_refused(arrays, message, tmp_path):
    with pytest.raises(InputError, match=message):
        from_archive(archive(tmp_path / "data.npz", **arrays), 2)


def test_an_archive_that_declares_more_values_than_it_holds_is_refused_before_they_are_allocated(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as file:
        for key in ("x_train", "y_train", "x_test", "y_test"):
            with file.open(f"{key}.npy", "w") as member:
                np.lib.format.write_array_header_1_0(
                    member, {"descr": "<f4", "fortran_order": False, "shape": (10**9,)}
                )
    with pytest.raises(InputError, match=r"declares the shape \(1000000000,\)"):
        from_archive(tmp_path / "data.npz", 2)
