"""Image directory layouts, and the published data sets on stub files."""

import json
import unicodedata

import numpy as np
import pytest
import scipy.io
from PIL import Image
from torchvision import datasets

from benchmarks.fewshot.published import read_published
from benchmarks.folders import DataError, open_image, read_folder


def write_image(path, colour=(200, 30, 30)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (40, 36), colour).save(path)
    return path


def write_classes(root, classes=("cat", "dog"), count=3):
    for label, name in enumerate(classes):
        for index in range(count):
            write_image(root / name / f"{index}.png", (40 + 160 * label % 256, 20 * index, 90))
    return root


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.JPG", "RGB"), ("a.jpeg", "L"), ("a.jpg", "CMYK"), ("a.png", "RGBA"), ("a.PNG", "LA"), ("a.png", "P"),
     ("a.webp", "RGB"), ("a.png", "I;16"), ("a.tif", "RGB"), ("a.gif", "P")],
)  # fmt: skip
def test_formats_give_the_same_pixels(tmp_path, name, mode):
    write_classes(tmp_path)
    grey = Image.new("RGB", (20, 10), (102, 102, 102))
    image = Image.fromarray(np.full((10, 20), 102 * 257, np.uint16)) if mode == "I;16" else grey.convert(mode)
    image.save(path := tmp_path / "cat" / name)
    assert (path, 0) in read_folder(tmp_path).train
    np.testing.assert_allclose(np.array(open_image(path), int), np.array(grey, int), atol=2)


@pytest.mark.parametrize(("dtype", "max_value"), [("<f4", 1), (">u2", 65535), ("<u2", 65535), ("<i4", 255)])
def test_high_bit_depth_tiffs_are_rescaled(tmp_path, dtype, max_value):
    levels = np.arange(256).reshape(16, 16)
    Image.fromarray((levels * (max_value / 255)).astype(dtype)).save(tmp_path / "scan.tif")
    np.testing.assert_allclose(np.array(open_image(tmp_path / "scan.tif"), int)[..., 1], levels, atol=1)


@pytest.mark.parametrize("value", [1200.0, -0.5, np.nan])
def test_out_of_range_float_tiff_error_names_the_file(tmp_path, value):
    Image.fromarray(np.full((4, 4), value, np.float32)).save(tmp_path / "scan.tif")
    with pytest.raises(DataError, match=r"scan\.tif has values"):
        open_image(tmp_path / "scan.tif")


@pytest.mark.parametrize(
    ("train", "held_out"),
    [("Training", "Testing"), ("seg_train/seg_train", "seg_test/seg_test"), ("train", "eval"), ("trainset", "dev "),
     ("Training Data", "hold-out")],
)  # fmt: skip
def test_common_split_names_are_recognised(tmp_path, train, held_out):
    write_classes(tmp_path / train), write_classes(tmp_path / held_out, count=1)
    image_set = read_folder(tmp_path)
    assert (image_set.classes, len(image_set.train), len(image_set.held_out)) == (["cat", "dog"], 6, 2)


@pytest.mark.parametrize("splits", [("lernen", "prüfen"), ("train", "other"), ("train_a", "train_b", "val")])
def test_ambiguous_splits_are_rejected(tmp_path, splits):
    for split in splits:
        write_classes(tmp_path / split)
    with pytest.raises(DataError, match=f"are ambiguous.*{splits[1]}"):
        read_folder(tmp_path)


def test_symlinks_and_trailing_spaces_are_resolved(tmp_path):
    link_target, root = write_classes(tmp_path / "link_target"), tmp_path / "set"
    write_classes(root / "train", ["dog "], count=1), write_classes(root / "val", count=1)
    (root / "train/cat").symlink_to(link_target / "cat")
    (root / "train/dog /more").symlink_to(link_target / "dog")
    (link_target / "dog/loop").symlink_to(link_target / "dog")
    image_set = read_folder(root)
    assert (image_set.classes, [label for _, label in image_set.train]) == (["cat", "dog"], [0] * 3 + [1] * 4)


def test_exif_rotation(tmp_path):
    upright, exif = Image.linear_gradient("L").resize((16, 32)), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "a.jpg", exif=exif)
    np.testing.assert_allclose(np.array(open_image(tmp_path / "a.jpg"), int)[..., 0], np.array(upright, int), atol=5)


@pytest.mark.parametrize("held_out", ["val", "Validation", "test"])
def test_splits_hidden_files_and_accents(tmp_path, held_out):
    names = ["Bouvier des Flandres", "crème brûlée"]
    write_classes(tmp_path / "train", names)
    write_classes(tmp_path / held_out, [unicodedata.normalize("NFD", names[1])], count=2)
    for ignored in (
        ".DS_Store",
        f"{names[0]}/._0.png",
        f"{names[0]}/Thumbs.db",
        ".ipynb_checkpoints/0.png",
        "__MACOSX/a.png",
    ):
        (tmp_path / "train" / ignored).parent.mkdir(exist_ok=True)
        (tmp_path / "train" / ignored).write_text("ignored")
    image_set = read_folder(tmp_path)
    train, remainder = image_set.sample_shots(3, seed=0)
    assert (image_set.classes, len(image_set.train)) == (names, 6)
    assert ([label for _, label in train], [label for _, label in remainder]) == ([0, 0, 0, 1, 1, 1], [1, 1])


def test_without_a_split_the_remainder_is_held_out(tmp_path):
    image_set = read_folder(write_classes(tmp_path, ("bus", "train"), count=5))
    train, remainder = image_set.sample_shots(2, seed=0)
    assert (len(train), sorted(train + remainder)) == (4, image_set.train)
    assert train == image_set.sample_shots(2, seed=0)[0] != image_set.sample_shots(2, seed=1)[0]


def test_messages_name_the_cause(tmp_path):
    with pytest.raises(DataError, match="nowhere is not a directory"):
        read_folder(tmp_path / "nowhere")
    with pytest.raises(DataError, match="at least two classes"):
        read_folder(tmp_path)
    write_classes(tmp_path / "train"), write_classes(tmp_path / "train", ["fox"], count=1)
    with pytest.raises(DataError, match=r"'fox' of .* has 1 images"):
        read_folder(tmp_path).sample_shots(1, seed=0)
    write_classes(tmp_path / "val", ["wolf"])
    with pytest.raises(DataError, match=r"'wolf'.*no training directory"):
        read_folder(tmp_path)
    encoded = write_image(tmp_path / "truncated.png").read_bytes()
    for content in (b"", encoded[:-40]):
        (tmp_path / "truncated.png").write_bytes(content)
        with pytest.raises(DataError, match=r"truncated\.png"):
            open_image(tmp_path / "truncated.png")


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


# Each stub data set has two classes, and images named by split and label.
def write_food101(root):
    for split in ("train", "test"):
        files = {name: [f"{name}/{split}{label}"] for label, name in enumerate(("pho", "ramen"))}
        write_text(root / f"food-101/meta/{split}.json", json.dumps(files))
        for (file,) in files.values():
            write_image(root / f"food-101/images/{file}.jpg")


def write_pets(root):
    for split in ("trainval", "test"):
        files = [f"beagle_{split}0", f"bengal_{split}1"]
        write_text(root / f"oxford-iiit-pet/annotations/{split}.txt", f"{files[0]} 1 2 1\n{files[1]} 2 1 1\n")
        for file in files:
            write_image(root / f"oxford-iiit-pet/images/{file}.jpg")


def write_cars(root):
    directory = root / "stanford_cars"
    (directory / "devkit").mkdir(parents=True)
    scipy.io.savemat(directory / "devkit/cars_meta.mat", {"class_names": np.array(["Audi", "BMW"], dtype=object)})
    for split, file in (("train", "devkit/cars_train_annos.mat"), ("test", "cars_test_annos_withlabels.mat")):
        rows = [(write_image(directory / f"cars_{split}/{split}{label}.jpg").name, label + 1) for label in range(2)]
        scipy.io.savemat(directory / file, {"annotations": np.array(rows, dtype=[("fname", "O"), ("class", "i4")])})


def write_flowers102(root):
    for number in range(10, 16):
        write_image(root / f"flowers-102/jpg/image_{number:05d}.jpg")
    scipy.io.savemat(root / "flowers-102/imagelabels.mat", {"labels": [2, 1] * 8})
    scipy.io.savemat(root / "flowers-102/setid.mat", {"trnid": [10, 11], "valid": [12, 13], "tstid": [14, 15]})


def write_aircraft(root):
    directory = root / "fgvc-aircraft-2013b/data"
    write_text(directory / "variants.txt", "A300\nDC-3\n")
    for split in ("trainval", "test"):
        write_text(directory / f"images_variant_{split}.txt", f"{split}0 A300\n{split}1 DC-3\n")
        for label in range(2):
            write_image(directory / f"images/{split}{label}.jpg")


@pytest.mark.parametrize("write_dataset", [write_food101, write_pets, write_cars, write_flowers102, write_aircraft])
def test_published_sets(write_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.Flowers102, "_check_integrity", lambda _: True)  # it checks the real files' hashes
    monkeypatch.setattr("torchvision.datasets.utils.download_url", pytest.fail)
    write_dataset(tmp_path)
    image_set = read_published(write_dataset.__name__.removeprefix("write_"), tmp_path)
    train, held_out = image_set.sample_shots(2 if write_dataset is write_flowers102 else 1, seed=0)
    assert (len(image_set.classes), len(held_out)) == (2, 2)
    assert not set(train) & set(held_out)
    for path, label in train + held_out:
        assert open_image(path).size == (40, 36)
        assert int(path.stem[-1]) % 2 == label


def test_missing_cars_data_raises(tmp_path):
    with pytest.raises(DataError, match="Cannot load cars"):
        read_published("cars", tmp_path)
