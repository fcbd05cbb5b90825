"""The forms of `labelled` and `unlabelled`, and the decoder that serves both."""

import struct
import weakref
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import FakeData, ImageFolder
from torchvision.transforms import v2
from torchvision.transforms.functional import to_tensor

from hintaug_transforms.pseudolabel.images import DataError, open_image
from hintaug_transforms.pseudolabel.loading import PreprocessedImages, count_default_workers
from hintaug_transforms.pseudolabel.samples import ImageSource
from tests.pool_helpers import (
    CLASS_NAMES,
    POOL_LABELS,
    create_dataset,
    create_images,
    create_shots,
    create_vit,
    get_state,
    write_directories,
)

GRADIENT = Image.linear_gradient("L").resize((6, 16))


def create_exif(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


def list_files(directory):
    return sorted(directory.rglob("*.png"))


LABELLED_FORMS = {
    "directory": str,
    "paths": list_files,
    "generator": lambda root: (str(path) for path in list_files(root)),
    "named pairs": lambda root: [(path, path.parent.name) for path in list_files(root)],
    "dicts": lambda root: [{"photo": Image.open(path), "label": path.parent.name} for path in list_files(root)],
    "ImageFolder": ImageFolder,
    "ImageFolder with a transform": lambda root: ImageFolder(root, transform=v2.Resize(4)),
    "Subset": lambda root: ConcatDataset([Subset(ImageFolder(root), part) for part in ([0], torch.tensor([1, 2]))]),
}
POOL_FORMS = {
    "directory": Path,
    "strings": lambda root: np.array([str(path) for path in list_files(root)]),
    "lazy images": lambda root: [Image.open(path) for path in list_files(root)],
    "dicts": lambda root: [{"image": {"bytes": None, "path": str(path)}, "label": -1} for path in list_files(root)],
    "ImageFolder": lambda root: Subset(ImageFolder(root.parent), range(len(POOL_LABELS))),
}


@pytest.fixture(scope="module")
def rotated_directories(tmp_path_factory):
    """The files are stored rotated, with an EXIF orientation that restores them."""
    root = tmp_path_factory.mktemp("rotated")
    return write_directories(root, convert=lambda image: image.rotate(90), exif=create_exif(6))


@pytest.mark.parametrize("form", LABELLED_FORMS)
def test_forms_of_labelled_give_the_same_result(form, rotated_directories):
    train = create_dataset(LABELLED_FORMS[form](rotated_directories[0]))
    assert get_state(train) == get_state(create_dataset())
    assert train.classes == list(CLASS_NAMES)
    assert train.labelled.paths == list_files(rotated_directories[0])
    assert train[0][0].tobytes() == create_shots()[0][0].tobytes()


@pytest.mark.parametrize("form", POOL_FORMS)
def test_forms_of_unlabelled_give_the_same_result(form, rotated_directories):
    train = create_dataset(unlabelled=POOL_FORMS[form](rotated_directories[1]))
    assert get_state(train) == get_state(create_dataset())
    assert train.paths == list_files(rotated_directories[1])


def test_hugging_face_data_sets(rotated_directories):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"img": datasets.Image(), "labels": datasets.ClassLabel(names=CLASS_NAMES)})
    shots, pool = map(list_files, rotated_directories)
    labelled = datasets.Dataset.from_dict({"img": [path.read_bytes() for path in shots], "labels": [0, 1, 2]}, features)
    unlabelled = datasets.Dataset.from_dict({"img": list(map(str, pool)), "labels": [-1] * len(pool)}, features)
    train = create_dataset(labelled, unlabelled)
    assert get_state(train) == get_state(create_dataset())
    assert (train.classes, train.paths) == (list(CLASS_NAMES), pool)
    assert isinstance(labelled[0]["img"], Image.Image)


def test_target_transform_is_applied_and_discards_the_names(rotated_directories):
    train = create_dataset(ImageFolder(rotated_directories[0], target_transform=lambda label: 2 - label))
    assert (train.predictions.tolist(), train.classes) == ([2 - label for label in POOL_LABELS], None)


def test_tensors_are_accepted_with_preprocess():
    labelled = [(to_tensor(image), torch.tensor(label)) for image, label in create_shots()]
    pool = torch.stack([to_tensor(image) for image in create_images(POOL_LABELS)])
    assert get_state(create_dataset(labelled, pool, preprocess=torch.clone)) == get_state(create_dataset())
    assert get_state(create_dataset(unlabelled=map(np.array, create_images(POOL_LABELS)))) == get_state(
        create_dataset()
    )


def test_tensor_labels_do_not_exhaust_file_descriptors_in_a_worker():
    resource = pytest.importorskip("resource")
    labelled = [(image, torch.tensor(label)) for image, label in create_shots()] * 200
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, limits[1]))
    try:
        train = create_dataset(labelled, num_workers=1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert train.labelled.labels.tolist() == [0, 1, 2] * 200


@pytest.mark.parametrize(
    ("data", "device_type", "start_method", "expected"),
    [
        (["a.png"] * 96, "cuda", "fork", 3),
        (["a.png"] * 9600, "cuda", "fork", 7),
        (["a.png"] * 96, "cpu", "fork", 0),
        (["a.png"] * 96, "cuda", "spawn", 0),
        (Subset(FakeData(96), range(96)), "cuda", "fork", 0),
    ],
)
def test_default_worker_count(data, device_type, start_method, expected, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr("multiprocessing.get_start_method", lambda allow_none: start_method)
    images = PreprocessedImages(ImageSource(data, "unlabelled"), to_tensor)
    assert count_default_workers(images, 8, torch.device(device_type)) == expected


def test_relative_paths_survive_a_change_of_directory(tmp_path, monkeypatch):
    write_directories(tmp_path)
    monkeypatch.chdir(tmp_path)
    train = create_dataset(ImageFolder("shots"), "pool")
    monkeypatch.chdir(tmp_path / "shots")
    assert {image.size for image, _ in train} == {(4, 4)}


def test_rare_extensions_are_listed(tmp_path):
    labelled, pool = write_directories(tmp_path)
    for name in ("x.jpe", "y.JP2"):
        create_images([0])[0].save(pool / name)
    assert [path.name for path in create_dataset(labelled, pool).paths[-2:]] == ["x.jpe", "y.JP2"]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_unreadable_pool_files_are_skipped_with_one_warning(tmp_path, num_workers):
    labelled, pool = write_directories(tmp_path)
    expected = create_dataset(labelled, pool)
    contents = {"0.heic": b"\0\0\0\x18ftypheic", "0.jpg": b"", "0.png": (pool / "00.png").read_bytes()[:60]}
    for name, content in contents.items():
        (pool / name).write_bytes(content)
    with pytest.warns(UserWarning, match=r"(?s)3 unreadable.*0\.heic.*0\.jpg.*0\.png") as caught:
        train = create_dataset(labelled, pool, batch_size=2, num_workers=num_workers)
    assert len(caught) == 1
    assert train.labels.tolist() == [-100] * 3 + expected.labels.tolist()
    assert (train.statuses[:3], train.predictions[:3].tolist()) == (["unreadable"] * 3, [-100] * 3)
    assert train.suggest(100).min() == 3
    with pytest.raises(ValueError, match=r"Pool image 1 cannot have a class.*0\.jpg"):
        train.relabel({1: 0})
    train.save_csv(tmp_path / "labels.csv")
    train.load_csv(tmp_path / "labels.csv")
    assert "corrected" not in train.statuses


def test_unreadable_image_of_a_data_set_is_skipped(tmp_path):
    labelled, pool = write_directories(tmp_path)
    (pool / "05.png").write_bytes(b"")
    unlabelled = ImageFolder(tmp_path, loader=lambda path: Image.open(path).copy())
    with pytest.warns(UserWarning, match=r"unlabelled\[5\].*05\.png"):
        assert list(create_dataset(labelled, unlabelled).unreadable) == [5]


def test_one_full_size_image_is_alive_at_a_time(tmp_path):
    images, alive_counts = [], []

    def count_alive_images(image):
        images.append(weakref.ref(image))
        alive_counts.append(sum(reference() is not None for reference in images))
        return to_tensor(image)

    create_dataset(*write_directories(tmp_path), preprocess=count_alive_images)
    assert max(alive_counts) == 1


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_pil_mode_keeps_its_content(mode):
    if mode.startswith("I;16"):
        levels = np.asarray(GRADIENT).astype(">u2" if mode == "I;16B" else "<u2")
        image = Image.frombytes(mode, GRADIENT.size, levels.tobytes())
    else:
        image = GRADIENT.convert({"La": "LA", "RGBa": "RGBA", "LAB": "RGB"}.get(mode, mode)).convert(mode)
    expected = image.convert("L") if mode == "1" else GRADIENT
    np.testing.assert_allclose(np.array(open_image(image), int), np.array(expected.convert("RGB"), int), atol=3)


@pytest.mark.parametrize(("name", "bit_depth"), [("a.png", 10), ("a.png", 12), ("a.png", 16), ("a.pgm", 16)])
def test_bit_depths_give_the_same_pixels(tmp_path, name, bit_depth):
    Image.fromarray((np.asarray(GRADIENT) / 255 * (2**bit_depth - 1)).astype(np.uint16)).save(tmp_path / name)
    np.testing.assert_allclose(np.array(open_image(tmp_path / name, "L"), int), np.array(GRADIENT, int), atol=1)


def test_image_folder_does_not_clip_16_bit_files(tmp_path):
    def convert_to_uint16(image):
        return Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257)

    labelled, pool = write_directories(tmp_path, convert=convert_to_uint16)
    assert create_dataset(ImageFolder(labelled), pool).predictions.tolist() == POOL_LABELS


@pytest.mark.parametrize(("colour", "expected"), [("black", ImageOps.invert(GRADIENT)), ("white", GRADIENT)])
def test_drawing_on_a_transparent_background_is_visible(colour, expected):
    image = Image.new("RGB", GRADIENT.size, colour)
    image.putalpha(GRADIENT)
    assert open_image(image, "L").tobytes() == expected.tobytes()


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(tmp_path, orientation, suffix):
    create_images([0])[0].save(path := tmp_path / f"a.{suffix}", exif=create_exif(orientation))
    with Image.open(path) as image:
        expected = ImageOps.exif_transpose(image).tobytes()
    assert open_image(path).tobytes() == open_image(open_image(path)).tobytes() == expected


def test_orientation_is_applied_beside_a_malformed_tag(tmp_path):
    entries = struct.pack("<HHIHH", 274, 3, 1, 8, 0) + struct.pack("<HHI4s", 283, 2, 3, b"96")
    GRADIENT.save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4))
    assert open_image(tmp_path / "a.jpg").size == GRADIENT.size[::-1]


@pytest.mark.parametrize(("size", "message"), [((14000, 14000), "limit of 178956970 pixels"), ((1, 9000), "ratio")])
def test_oversized_image_is_refused_from_its_header(tmp_path, size, message):
    GRADIENT.save(path := tmp_path / "huge.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", *size) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(DataError, match=rf"huge\.png.*{message}"):
        open_image(path)


IMAGE = create_images([0])[0]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"labelled": []}, ValueError, "at least one labelled image"),
        ({"labelled": [(IMAGE, 4)] * 2}, ValueError, "two classes, got only class 4"),
        ({"labelled": [(IMAGE, 0), (IMAGE, 0.5)]}, TypeError, r"labelled\[1\] has the label 0.5"),
        ({"labelled": [IMAGE] * 2}, TypeError, r"labelled\[0\] has the label None"),
        ({"labelled": [(IMAGE, 0), (IMAGE, -100)]}, ValueError, "Put such images in the pool"),
        ({"labelled": [(IMAGE, 0), ("missing.png", 1)]}, ValueError, r"Cannot read .*missing\.png"),
        ({"labelled": {"train": []}}, TypeError, "labelled must be a directory.* got dict"),
        ({"unlabelled": "missing"}, ValueError, "missing is not a directory"),
        ({"unlabelled": [{"text": "a"}]}, TypeError, r"unlabelled needs one of the keys.*\['text'\]"),
        ({"unlabelled": [to_tensor(IMAGE)]}, TypeError, r"Expected PIL images.*unlabelled\[0\] gives Tensor"),
        ({"unlabelled": [GRADIENT]}, ValueError, r"one shape.*unlabelled\[0\]"),
        ({"preprocess": v2.Resize(4)}, ValueError, r"preprocess must convert labelled\[0\] to a tensor"),
        ({"reference": "resnet18"}, TypeError, "reference must be an nn.Module"),
        ({"batch_size": 0}, ValueError, "batch_size must be a positive int"),
    ],
)
def test_bad_input_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        create_dataset(**arguments)


def test_labelled_tensors_need_preprocess():
    with pytest.raises(TypeError, match="Give the transform to HintedDataset"):
        create_dataset([(to_tensor(IMAGE), 0)], reference=create_vit(), preprocess=None)


def test_bad_directory_layouts_are_refused(tmp_path):
    labelled, pool = write_directories(tmp_path)
    with pytest.raises(DataError, match=r"00\.png is in none"):
        create_dataset(pool)
    (labelled / "empty").mkdir()
    with pytest.raises(DataError, match="empty has no image file"):
        create_dataset(labelled)
    labelled.rename(tmp_path / "train")
    with pytest.raises(DataError, match=r"not per split\. Pass .*train"):
        create_dataset(tmp_path)
