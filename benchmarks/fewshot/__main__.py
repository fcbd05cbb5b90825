"""The few-shot study's entry point."""

import gc
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

import pandas as pd
from tqdm import tqdm

from benchmarks.fewshot.arms import ARMS
from benchmarks.fewshot.backbones import Backbone
from benchmarks.fewshot.cli import parse_arguments
from benchmarks.fewshot.plan import compute_step_multiplier, plan_runs
from benchmarks.fewshot.published import PREFIX, read_published
from benchmarks.fewshot.results import ResultsError, ResultsFile, read_results
from benchmarks.fewshot.runner import TaskRunner
from benchmarks.fewshot.runs import RUN_COLUMNS, Run
from benchmarks.fewshot.tasks import Task, sample_task
from benchmarks.folders import DataError, ImageSet, list_images, read_folder
from benchmarks.measure import DEVICE
from benchmarks.report import format_verdicts


def read_image_sets(arguments: Namespace) -> dict[str, ImageSet]:
    image_sets = [
        read_published(name.removeprefix(PREFIX), arguments.download_root)
        if name.startswith(PREFIX)
        else read_folder(Path(name))
        for name in dict.fromkeys(arguments.data)
    ]
    names = [image_set.name for image_set in image_sets]
    if len(set(names)) < len(names):
        raise DataError(f"The --data directories must have distinct names, which identify their rows, got {names}.")
    return dict(zip(names, image_sets, strict=True))


def execute_runs(runs: list[Run], create_task: Callable[[str, int, int], Task], arguments: Namespace) -> None:
    """Execute the `runs` that are not yet in the results file."""
    results = ResultsFile(arguments.out)
    finished = results.read_finished()
    if not (remaining := [run for run in runs if run not in finished]):
        return
    backbone, warm_configurations = Backbone(arguments.model, arguments.size, arguments.precision, DEVICE), set()
    with tqdm(total=len(runs), initial=len(runs) - len(remaining), unit="run") as progress:
        for task_key, task_runs in groupby(remaining, lambda run: (run.data, run.shots, run.seed)):
            task = create_task(*task_key)
            runner = TaskRunner(task, backbone, arguments.size, arguments.cache_gib * 2**30, arguments.workers)
            for run in task_runs:
                progress.set_description(f"{run.data}, {run.shots} shots, seed {run.seed}, {run.tuning}, {run.arm}")
                arm = ARMS[run.arm]
                if arm.classifier is None and (run.tuning, arm.augmenter) not in warm_configurations:
                    runner.warm_up(run)
                    warm_configurations.add((run.tuning, arm.augmenter))
                finished[run] = runner.execute_run(run, compute_step_multiplier(run, finished, arguments))
                results.add_result(run, finished[run])
                progress.update()


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    image_sets = read_image_sets(arguments)
    unlabelled = list_images(arguments.unlabelled) if arguments.unlabelled else []

    def create_task(data: str, shot_count: int, seed: int) -> Task:
        return sample_task(image_sets[data], arguments.classes, shot_count, seed, unlabelled)

    # Too few images for a class or a pool raise DataError here, before the first run.
    for data, image_set in image_sets.items():
        image_set.sample_shots(max(arguments.shots), seed=0)
        task = create_task(data, max(arguments.shots), seed=0)
        for build_pool in filter(None, (ARMS[arm].pool for arm in arguments.arms)):
            build_pool(task)

    runs = plan_runs(arguments, list(image_sets))
    execute_runs(runs, create_task, arguments)
    print(format_verdicts(read_results(arguments.out).merge(pd.DataFrame(map(asdict, runs)), on=RUN_COLUMNS)))


if __name__ == "__main__":
    gc.freeze()  # excludes the imported modules from the collection before each run, which then takes milliseconds
    try:
        main()
    except (DataError, ResultsError) as error:
        sys.exit(f"error: {error}")
