"""The frozen-feature benchmark of the labeller, on Gaussian classes and on a small random model."""

import io
import json

import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from sklearn.linear_model import RidgeClassifier
from torch.nn.functional import normalize

from benchmarks.labelling.__main__ import main
from benchmarks.labelling.calibration import create_gaussian_set
from benchmarks.labelling.labellers import LABELLERS
from benchmarks.labelling.tasks import POOL_KINDS, create_task
from hintaug_transforms.pseudolabel.coefficients import COEFFICIENTS

DATA = create_gaussian_set(0, 32, 1.5)


@pytest.mark.parametrize("kind", POOL_KINDS)
def test_each_kind_of_pool_has_its_class_sizes(kind):
    task = create_task(DATA, kind, shot_count=1, seed=0, class_count=4)
    foreign_count, *class_sizes = (task.pool.labels + 1).bincount(minlength=5).tolist()
    if kind == "burst":
        assert len(task.pool.features.unique(dim=0)) <= len(task.pool) - 39 == 61
        return
    assert class_sizes == {
        "long tail": [15, 6, 2, 1],
        "one class missing": [0, 15, 15, 15],
        "half missing": [15, 15, 0, 0],
        "all foreign": [0] * 4,
        "duplicates": [30] * 4,
        "shots in pool": [16] * 4,
    }.get(kind, [15] * 4)
    assert foreign_count == 60 * (kind in ("half foreign", "all foreign", "other domain"))
    assert (task.pool.features[:, None] == task.shots.features).all(dim=2).any() == (kind == "shots in pool")


def test_accuracy_is_that_of_a_class_balanced_ridge_classifier():
    task = create_task(DATA, "long tail", shot_count=1, seed=0)
    features = normalize(torch.cat([task.shots.features, task.pool.features]))
    labels = torch.cat([task.shots.labels, task.pool.labels])
    model = RidgeClassifier(alpha=0.1).fit(features.numpy(), labels.numpy(), (1 / labels.bincount()[labels]).numpy())
    expected = 100 * model.score(normalize(task.held_out.features).numpy(), task.held_out.labels.numpy())
    assert task.compute_accuracy(task.pool.labels) == pytest.approx(expected)


@pytest.mark.parametrize("name", LABELLERS)
def test_each_labeller_labels_separable_classes(name):
    if name == "PT-MAP":
        pytest.importorskip("easyfsl")
    task = create_task(create_gaussian_set(0, 32, 0.3), "clean", shot_count=1, seed=0)
    assert (LABELLERS[name](task) == task.pool.labels).float().mean() > 0.8


@pytest.fixture
def run_benchmark(tmp_path, monkeypatch, capsys):
    """Runs the command on two sets of colour patterns, with a random model in place of a pretrained one."""
    for name in ("first", "second"):
        patterns = 60 + 130 * torch.rand(4, 4, 4, 3)
        for split, count in (("train", 8), ("val", 2)):
            for label, pattern in enumerate(patterns):
                (directory := tmp_path / name / split / str(label)).mkdir(parents=True)
                for index in range(count):
                    pixels = (pattern + 40 * torch.randn_like(pattern)).clamp(0, 255).byte()
                    Image.fromarray(pixels.numpy()).resize((20, 20)).save(directory / f"{index}.png")
    model = timm.create_model("test_vit", num_classes=0, img_size=32, depth=1, global_pool="avg")
    monkeypatch.setattr("benchmarks.labelling.features.IMAGE_SIZE", 32)
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: model)

    def run(*arguments):
        paths = ["--data", tmp_path / "first", tmp_path / "second", "--cache", tmp_path / "cache"]
        main([*arguments, *map(str, paths), "--models", "random", "--shots", "1", "--seeds", "0", "1"])
        return capsys.readouterr().out

    return run


def test_the_command_reports_each_measurement(run_benchmark, tmp_path, monkeypatch, device):
    def read_summary(*arguments):
        output = run_benchmark(*arguments, "--device", str(device), "--kinds", "clean", "all foreign")
        return pd.read_csv(io.StringIO(output), index_col=["method", "condition"])

    gains = read_summary("--labellers", "label_pool", "true-labels", "--output", str(tmp_path / "rows.csv"))
    assert gains.loc[("true-labels", "clean"), "mean"] > gains.loc[("true-labels", "all foreign"), "mean"] == 0
    assert set(gains["count"]) == {4}
    assert len(pd.read_csv(tmp_path / "rows.csv")) == 4 * len(gains)
    monkeypatch.setattr(timm, "create_model", None)  # The remaining runs must read the cache.
    assert read_summary("confidence").loc[("quartile 4", "clean"), "mean"] > 25
    assert read_summary("suggest").loc[("suggest_images", "all foreign"), "mean"] == 0
    scale = read_summary("scale", "--pool-sizes", "100", "--classes", "5")["mean"]
    assert scale["added and correct, %"].item() > 90
    assert scale["peak MiB"].item() > 100 * 384 * 4 / 2**20


def test_calibration_fits_every_coefficient(run_benchmark):
    coefficients = json.loads(run_benchmark("calibrate", "--tasks", "40"))
    assert {name: list(model) for name, model in coefficients.items()} == {
        name: list(model) for name, model in COEFFICIENTS.items()
    }
    assert coefficients["correct"]["shot_margin"] > 0


@pytest.mark.parametrize("arguments", [["--data", "a"], ["--data", "a", "b", "--pool", "c", "d"]])
def test_inconsistent_directories_are_refused(arguments, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert f"error: {arguments[-3 if len(arguments) > 2 else 0]} " in capsys.readouterr().err
