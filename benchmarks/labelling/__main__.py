"""Measure the pool labeller on frozen features, or fit its coefficients."""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import pandas as pd
import torch
from tqdm import tqdm

from benchmarks.labelling.calibration import draw_tasks, fit_coefficients
from benchmarks.labelling.features import FeatureExtractor
from benchmarks.labelling.labellers import LABELLERS
from benchmarks.labelling.measurements import Row, measure_confidence, measure_gain, measure_scale, measure_suggestions
from benchmarks.labelling.tasks import POOL_KINDS, FeatureSet, Task, create_task

MODELS = ["vit_small_patch14_dinov2.lvd142m", "vit_small_patch16_224.augreg_in21k"]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.labelling", description=__doc__)
    add = parser.add_argument
    add("measurement", nargs="?", default="gain", choices=["gain", "confidence", "suggest", "scale", "calibrate"])
    add("--data", nargs="+", type=Path, default=[], help="two or more sets, each with train/<class> and val/<class>")
    add(
        "--pool",
        nargs=2,
        type=Path,
        action="append",
        default=[],
        metavar=("DATA", "POOL"),
        help="a further pool, POOL/<class>, for the set DATA",
    )
    add("--models", nargs="+", default=MODELS, help="pretrained timm models")
    add("--labellers", nargs="+", choices=list(LABELLERS), default=list(LABELLERS))
    add("--kinds", nargs="+", choices=POOL_KINDS, default=POOL_KINDS, help="kinds of pool")
    add("--shots", nargs="+", type=int, default=[1, 4])
    add("--seeds", nargs="+", type=int, default=list(range(200, 206)))
    add("--held-out", type=int, default=12, help="held-out images per class")
    add("--tasks", type=int, default=1400, help="calibrate: the number of tasks")
    add("--pool-sizes", nargs="+", type=int, default=[10_000, 100_000], help="scale: numbers of images")
    add("--classes", nargs="+", type=int, default=[10, 1000], help="scale: numbers of classes")
    add("--device", type=torch.device, default="cpu")
    add("--cache", type=Path, default=Path.home() / ".cache/hintaug_transforms/features", help="feature cache")
    add("--output", type=Path, help="a CSV file for the row of each task")
    arguments = parser.parse_args(argv)
    if arguments.measurement != "scale" and len(arguments.data) < 2:
        parser.error("--data needs two or more directories, since foreign images also come from another set")
    if unknown := [str(directory) for directory, _ in arguments.pool if directory not in arguments.data]:
        parser.error(f"--pool must name a directory of --data first, got {unknown}")
    return arguments


def load_sets(arguments: argparse.Namespace) -> dict[tuple[str, str], FeatureSet]:
    """The feature sets by model and name. The other domain of each set is the next one in `--data`."""
    sets = {}
    for model in arguments.models:
        extractor = FeatureExtractor(model, arguments.cache, arguments.device)
        for directory, other in zip(arguments.data, arguments.data[1:] + arguments.data[:1], strict=True):
            sets[model, str(directory)] = FeatureSet(
                extractor.load_split(directory / "train"),
                extractor.load_split(directory / "val", arguments.held_out),
                extractor.load_burst(directory / "train"),
                extractor.load_split(other / "train"),
            )
        for directory, pool in arguments.pool:
            sets[model, str(pool)] = replace(sets[model, str(directory)], pool=extractor.load_split(pool))
    return sets


def measure_tasks(arguments: argparse.Namespace, measure: Callable[[Task, str], Iterator[Row]]) -> pd.DataFrame:
    """Run `measure` on a task for each set, kind of pool, shot count and seed."""
    rows = []
    cases = product(enumerate(load_sets(arguments).items()), arguments.kinds, arguments.shots, arguments.seeds)
    for (index, ((model, name), data)), kind, shot_count, seed in tqdm(list(cases), disable=None):
        task = create_task(data, kind, shot_count, 100 * seed + index)
        rows += [(model, Path(name).name, seed, shot_count, *row) for row in measure(task, kind)]
    return pd.DataFrame(rows, columns=["model", "data", "seed", "shots", "method", "condition", "value"])


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    if arguments.measurement == "calibrate":
        tasks = draw_tasks(list(load_sets(arguments).values()), arguments.tasks)
        print(json.dumps(fit_coefficients(tasks), indent=4))
        return
    if arguments.measurement == "scale":
        sizes = product(arguments.classes, arguments.pool_sizes)
        rows = [row for class_count, size in sizes for row in measure_scale(size, class_count, arguments.device)]
        table = pd.DataFrame(rows, columns=["method", "condition", "value"]).assign(shots=1)
    else:
        measures: dict[str, Callable[[Task, str], Iterator[Row]]] = {
            "gain": partial(measure_gain, labellers=arguments.labellers),
            "confidence": measure_confidence,
            "suggest": measure_suggestions,
        }
        table = measure_tasks(arguments, measures[arguments.measurement])
    if arguments.output:
        table.to_csv(arguments.output, index=False)
    summary = table.groupby(["shots", "method", "condition"], sort=False)["value"].agg(["mean", "sem", "count"])
    print(summary.round(2).to_csv(), end="")


if __name__ == "__main__":
    main()
