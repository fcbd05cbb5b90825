"""Corrections, suggestions and the CSV round trip of `HintedDataset`."""

import csv
import shutil

import pytest
import torch
from torchvision.transforms.functional import to_tensor

from hintaug_transforms.pseudolabel import dataset as dataset_module
from tests.pool_helpers import (
    POOL_LABELS,
    create_dataset,
    create_images,
    create_pixel_network,
    create_shots,
    get_state,
    write_directories,
)


@pytest.fixture
def train(tmp_path):
    return create_dataset(*write_directories(tmp_path))


@pytest.fixture
def csv_path(train, tmp_path):
    train.save_csv(path := tmp_path / "review/labels.csv")
    return path


def read_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def write_rows(path, rows, encoding="utf-8", title="", **options):
    with path.open("w", encoding=encoding, newline="") as file:
        file.write(title)
        writer = csv.DictWriter(file, rows[0], **options)
        writer.writeheader()
        writer.writerows(rows)


def edit_rows(path, edits, **options):
    write_rows(path, [row | edits.get(index, {}) for index, row in enumerate(read_rows(path))], **options)


def get_corrections(dataset):
    is_edited = [status in ("corrected", "excluded") for status in dataset.statuses]
    return {index: label for index, label in enumerate(dataset.labels.tolist()) if is_edited[index]}


def test_correction_acts_as_a_labelled_image_without_a_feature_pass():
    shots, pool, network, passes = create_shots(), create_images(POOL_LABELS), create_pixel_network(), []
    train = create_dataset(shots, pool, network)
    network.register_forward_hook(lambda *_: passes.append(1))
    train.relabel({torch.tensor(0): torch.tensor(1), 1: -100})
    expected = create_dataset([*shots, (pool[0], 1)], pool[2:])
    assert train.labels.tolist() == [1, -100, *expected.labels.tolist()]
    torch.testing.assert_close(train.confidence[2:], expected.confidence)
    assert (train.predictions[:2].tolist(), train.confidence[0], passes) == ([1, 0], 1, [])
    assert "1 corrected, 1 excluded" in repr(train)


def test_corrections_accumulate_and_can_be_withdrawn(train):
    expected = get_state(train)
    train.relabel({0: "bee"})
    train.relabel({1: -100})
    assert get_corrections(train) == {0: 1, 1: -100}
    train.relabel({0: None, 1: None})
    assert get_state(train) == expected


def test_whole_pool_can_be_corrected(train):
    train.relabel(dict(enumerate(POOL_LABELS)))
    assert (train.labels.tolist(), len(train), train.suggest(5).tolist()) == (POOL_LABELS, 39, [])


@pytest.mark.parametrize(
    ("corrections", "message"),
    [({36: 0}, "0 to 35, got 36"), ({-1: 0}, "got -1"), ({"a": 0}, "got 'a'"), ({2: 3}, "image 2"), ({2: "x"}, "'x'")],
)
def test_invalid_correction_changes_nothing(train, corrections, message):
    expected = get_state(train)
    with pytest.raises(ValueError, match=message):
        train.relabel({0: 1} | corrections)
    assert (get_state(train), get_corrections(train)) == (expected, {})


def test_failure_of_the_labeller_changes_nothing(train, monkeypatch):
    expected = get_state(train)
    monkeypatch.setattr(dataset_module, "label_pool", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train.relabel({0: 1})
    assert (get_state(train), get_corrections(train)) == (expected, {})


def test_suggestions_are_pool_indices_that_have_not_been_reviewed(device):
    train = create_dataset(reference=create_pixel_network().to(device))
    first = train.suggest(4).tolist()
    train.relabel({index: POOL_LABELS[index] for index in first[:3]} | {first[3]: -100})
    assert sorted(train.suggest(100).tolist() + first) == list(range(len(POOL_LABELS)))
    with pytest.raises(ValueError, match="count must be a non-negative int, got -1"):
        train.suggest(-1)


def test_csv_has_a_row_for_each_pool_image(train, csv_path):
    rows = read_rows(csv_path)
    assert [row["path"] for row in rows] == list(map(str, train.paths))
    assert [row["class"] for row in rows] == [train.classes[label] for label in POOL_LABELS]
    assert [float(row["confidence"]) for row in rows] == pytest.approx(train.confidence.tolist(), abs=1e-4)
    assert [row["status"] == "added" for row in rows] == (train.labels != -100).tolist()


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ({}, {}),
        ({"confidence": "87 %"}, {}),
        ({"class": " Bee "}, {3: 1}),
        ({"class": ""}, {3: -100}),
        ({"status": "Excluded"}, {3: -100}),
        ({"status": "left out"}, {3: -100}),
        ({"status": "corrected"}, {3: 0}),
        ({"status": "excluded", "class": "bee"}, {3: -100}),
    ],
)
def test_edits_become_corrections(train, csv_path, edit, expected):
    edit_rows(csv_path, {3: edit})
    train.load_csv(csv_path)
    assert get_corrections(train) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": ";", "encoding": "utf-8-sig"},
        {"delimiter": "\t", "lineterminator": "\r"},
        {"quoting": csv.QUOTE_ALL, "title": "My review,,\n,,\n"},
    ],
)
def test_sorted_and_filtered_file_from_a_spreadsheet_loads(train, csv_path, options):
    edit_rows(csv_path, {20: {"class": "cricket"}})
    rows = [{"note": "a, b"} | {key.title(): row[key] for key in reversed(row)} for row in read_rows(csv_path)]
    write_rows(csv_path, [*rows[:10:-1], {}], **options)
    train.load_csv(csv_path)
    assert get_corrections(train) == {20: 2}


def test_file_with_paths_and_classes_alone_gives_labels(train, csv_path):
    csv_path.write_text("path,class\n00.png,ant\n13.png,cricket\n")
    train.load_csv(csv_path)
    assert get_corrections(train) == {0: 0, 13: 2}


def test_unedited_rows_are_not_corrections_when_predictions_have_changed(tmp_path, csv_path):
    edit_rows(csv_path, {3: {"class": "bee"}})
    names = ("bee", "cricket", "ant")
    other = create_dataset([(image, names[label]) for image, label in create_shots()], tmp_path / "pool")
    other.load_csv(csv_path)
    assert get_corrections(other) == {3: 1}


@pytest.mark.parametrize("has_paths", [True, False])
def test_second_round_restores_the_state_in_a_new_data_set(tmp_path, has_paths):
    first = create_dataset(*write_directories(tmp_path / "first") if has_paths else ())
    first.relabel({0: 2, 13: -100, 14: -100})
    first.save_csv(csv_path := tmp_path / "labels.csv")
    edit_rows(csv_path, {14: {"class": "ant" if has_paths else "0.0"}})
    first.relabel({14: 0})
    shutil.rmtree(tmp_path / "first", ignore_errors=True)
    second = create_dataset(*write_directories(tmp_path / "moved") if has_paths else ())
    for _ in range(2):
        second.load_csv(csv_path)
        assert (get_state(second), second.statuses) == (get_state(first), first.statuses)


@pytest.mark.parametrize(
    ("names", "expected_cells"),
    [
        (("007", "7", "1e5"), ("'007", "7", "'1e5")),
        (("=1+1", "MARCH1", "3-1"), ("'=1+1", "'MARCH1", "'3-1")),
        (("True", "'a", "a"), ("'True", "''a", "a")),
        (('crème, "brûlée"; a: b', "001.Albatross", "may"), ('crème, "brûlée"; a: b', "001.Albatross", "may")),
    ],
)
def test_class_names_stay_text(tmp_path, names, expected_cells):
    train = create_dataset([(image, names[label]) for image, label in create_shots()])
    train.save_csv(csv_path := tmp_path / "labels.csv")
    assert tuple(row["class"] for row in read_rows(csv_path)[::12]) == expected_cells
    edit_rows(csv_path, {12 * label: {"class": expected_cells[label - 1]} for label in range(3)})
    train.load_csv(csv_path)
    assert get_corrections(train) == {12 * label: train.classes.index(names[label - 1]) for label in range(3)}


def test_classes_with_one_name_stay_distinct(tmp_path):
    labelled = type("Shots", (list,), {"classes": ["crane", "crane", "heron"]})(create_shots())
    (train := create_dataset(labelled)).save_csv(csv_path := tmp_path / "labels.csv")
    edit_rows(csv_path, {0: {"class": read_rows(csv_path)[12]["class"]}})
    train.load_csv(csv_path)
    assert get_corrections(train) == {0: 1}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"class": "wasp"}, "row 7: unknown class 'wasp'.*'ant', 'bee'"),
        ({"path": "/elsewhere/05.png"}, "row 7: the path '/elsewhere/05.png' is not in the pool"),
        ({"status": "maybe"}, "row 7: unknown status 'maybe'"),
        ({"path": "00.png", "class": "cricket"}, "row 7: row 2 has another correction"),
    ],
)
def test_error_names_the_row_and_changes_nothing(train, csv_path, edit, message):
    expected = get_state(train)
    edit_rows(csv_path, {0: {"class": "bee"}, 5: edit})
    with pytest.raises(ValueError, match=message):
        train.load_csv(csv_path)
    assert (get_state(train), get_corrections(train)) == (expected, {})


def test_file_of_another_pool_with_the_same_file_names_is_refused(tmp_path, csv_path):
    with pytest.raises(ValueError, match=r"row 2: the path .* is not in the pool"):
        create_dataset(*write_directories(tmp_path / "other")).load_csv(csv_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header row"),
        (b"path,class", "no rows"),
        ("path,class".encode("utf-16"), "not UTF-8"),
        (b"path,class\n00.png", "row 2: expected"),
    ],
)
def test_malformed_file_is_refused(train, csv_path, content, message):
    csv_path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        train.load_csv(csv_path)


def test_reviewed_labels_reach_a_tuned_classifier(tmp_path, csv_path):
    """Export, correct, load, tune and predict. The review swaps two classes, against their one shot each."""
    edit_rows(csv_path, {index: {"class": "bee" if index < 12 else "ant"} for index in range(24)})
    train = create_dataset(tmp_path / "shots", tmp_path / "pool", transform=lambda image: to_tensor(image).flatten())
    train.load_csv(csv_path)
    images, labels = torch.utils.data.default_collate(list(train))
    model = torch.nn.Linear(48, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(50):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images - 0.5), labels).backward()
        optimizer.step()
    held_out = torch.stack([to_tensor(image).flatten() for image in create_images([0, 1, 2], seed=3)])
    assert model(held_out - 0.5).argmax(dim=1).tolist() == [1, 0, 2]
