"""The example program, on a tiny checkpoint and images whose class is their colour."""

import ast
import csv
import re
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.models._hub import save_for_hf

from examples import tune_lora

COLORS = {"=red": (200, 50, 50), "blue": (50, 50, 200), "vert pâle": (90, 200, 90)}


def write_images(directory, count, seed):
    rng = np.random.default_rng(seed)
    for name, color in COLORS.items():
        (directory / name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.normal(rng.normal(color, 12), 20, (40, 40, 3)).clip(0, 255)
            Image.fromarray(pixels.astype("uint8")).save(directory / name / f"{index}.png")


def read_rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    torch.manual_seed(0)
    directory, options = tmp_path_factory.mktemp("checkpoint"), {"embed_dim": 32, "depth": 2, "num_heads": 2}
    save_for_hf(
        timm.create_model("vit_tiny_patch16_224", **options), directory, model_args=options, safe_serialization=True
    )
    return f"local-dir:{directory}"


@pytest.fixture
def run_example(checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "shots", 3, seed=0)

    def run_command(options):
        tune_lora.main(["--model", checkpoint, "--size", "32", "--lr", "0.01", *options.split()])
        return capsys.readouterr().out

    return run_command


@pytest.mark.filterwarnings("ignore:Skipped 1 unreadable")
def test_round_trip_through_a_spreadsheet(run_example, monkeypatch):
    write_images(Path("pool"), 8, seed=1)
    Path("pool/zero.jpg").touch()
    output = run_example("--data shots --unlabelled pool --out round1 --steps 2")
    assert "9 labelled and 0 held-out" in output
    *rows, unreadable = read_rows("round1/labels.csv")
    assert (len(rows), unreadable["status"]) == (24, "unreadable")
    assert [row["class"].lstrip("'") for row in rows] == [Path(row["path"]).parent.name for row in rows]
    assert all(0 < float(row["confidence"]) <= 1 for row in rows)

    # The edits contradict the colours, so only load_csv can produce them.
    rows[0]["class"], rows[1]["class"] = "blue", ""
    with open("round1/labels.csv", "w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
        writer.writeheader()
        writer.writerows(row | {"confidence": row["confidence"].replace(".", ",")} for row in reversed(rows))
    edited = Path("round1/labels.csv").read_bytes()
    with pytest.raises(SystemExit):
        run_example("--data shots --unlabelled pool --out round1 --steps 2")
    assert Path("round1/labels.csv").read_bytes() == edited

    training_labels, tune_model = defaultdict(set), tune_lora.tune_model

    def record_training_labels(model, train, *arguments):
        transform, train.transform = train.transform, Image.Image.tobytes
        for pixels, label in train:
            training_labels[pixels].add(train.classes[label])
        train.transform = transform
        tune_model(model, train, *arguments)

    monkeypatch.setattr(tune_lora, "tune_model", record_training_labels)
    run_example("--data shots --unlabelled pool --corrections round1/labels.csv --out round2 --steps 25")
    assert [training_labels[Image.open(row["path"]).tobytes()] for row in rows[:2]] == [{"blue"}, set()]
    assert [row["status"] for row in read_rows("round2/labels.csv")[:2]] == ["corrected", "excluded"]
    predictions = read_rows("round2/predictions.csv")
    assert [(row["path"], row["predicted_class"]) for row in predictions[2:]] == [
        (row["path"], row["class"]) for row in rows[2:]
    ]
    assert predictions[2]["predicted_class"] == "'=red"

    # The manual's code loads the saved weights, and reproduces the exported prediction.
    shutil.copy(predictions[-1]["path"], "photo.png")
    manual = (Path(__file__).parents[1] / "docs/example.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], namespace := {})
    confidence, label = namespace["probabilities"].max(dim=0)
    assert namespace["classes"][label] == "vert pâle"
    assert float(confidence) == pytest.approx(float(predictions[-1]["confidence"]), abs=0.02)


def test_held_out_split_prints_both_accuracies(run_example):
    write_images(Path("data/train"), 3, seed=0)
    write_images(Path("data/val"), 4, seed=1)
    Path("data/val/blue/0.png").rename("data/val/=red/mislabelled.png")
    output = run_example("--data data --epochs 20")
    assert "Held-out accuracy: 91.7% of 12 images (frozen features: 91.7%)" in output
    assert float(re.search(r"perturbation was ([\d.]+) levels", output)[1]) > 0


@pytest.mark.parametrize(
    ("options", "labelled_count", "held_out_count"),
    [("", 40, 500), ("--data shots --shots 2", 6, 3), ("--data shots --shots 3", 9, 0)],
)
def test_shots_and_the_default_data(run_example, options, labelled_count, held_out_count):
    output = run_example(f"{options} --epochs 1")
    assert f"{labelled_count} labelled and {held_out_count} held-out" in output
    assert (f"of {held_out_count} images" in output) == (held_out_count > 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data missing", "No such file.*missing"),
        ("--data shots/blue", "subdirectory of images per class"),
        ("--data shots --shots 4", "--shots is 4.*blue"),
        ("--data shots --unlabelled missing", "missing is not a directory"),
        ("--data shots --model missing", "--model must be a pretrained timm ViT"),
        ("--data shots --corrections labels.csv", "requires --unlabelled"),
        ("--steps 0", "--steps must be positive"),
    ],
)
def test_errors_name_the_cause(run_example, options, message, capsys):
    with pytest.raises(SystemExit) as error:
        run_example(options)
    assert re.search(message, f"{error.value} {capsys.readouterr().err}")


def test_example_imports_no_other_module_of_the_repository():
    nodes = list(ast.walk(ast.parse(Path(tune_lora.__file__).read_text("utf-8"))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {"benchmarks", "examples", "tests"}.isdisjoint(module.split(".")[0] for module in modules)
