"""The runs that a command line specifies, in execution order."""

from argparse import Namespace
from dataclasses import replace
from itertools import product

from benchmarks.fewshot.arms import ARMS
from benchmarks.fewshot.runs import RUN_COLUMNS, Result, Run


def get_default_lr(model: str, tuning: str) -> float:
    """Tuning degrades the features of DINO models at lower rates than those of supervised models."""
    return (1e-4 if tuning == "full" else 3e-3) / (3 if "dino" in model.lower() else 1)


def plan_runs(arguments: Namespace, data_names: list[str]) -> list[Run]:
    """The runs of a task are consecutive, so that they share its caches and an interrupted study has whole pairs."""
    selected_arms = set(arguments.arms) - {arguments.recipe}
    if "longer" in selected_arms and not arguments.time_ratio:
        selected_arms.add(_get_timed_arm(arguments))
    arms = [arm for arm in ARMS if arm in selected_arms]
    # The baseline follows the other recipes, since the arms after it use its batches.
    arms.insert(sum(ARMS[arm].recipe is not None for arm in arms), arguments.recipe)
    runs = []
    for seed, data, shots, arm, tuning in product(arguments.seeds, data_names, arguments.shots, arms, arguments.tuning):
        learning_rates = arguments.lr or [get_default_lr(arguments.model, tuning)]
        for lr, options in product(learning_rates, _list_option_sets(arguments, arm)):
            values = vars(arguments) | {"seed": seed, "data": data, "shots": shots, "arm": arm, "tuning": tuning}
            values |= {
                "lr": lr,
                "options": options,
                "epochs": 0 if arguments.steps else arguments.epochs,
                "fixed_steps": arguments.steps,
                "unlabelled": arguments.unlabelled.resolve().name if arguments.unlabelled and ARMS[arm].pool else "",
            }
            runs.append(Run(*(values[name] for name in RUN_COLUMNS)))
    return list(dict.fromkeys(runs))


def compute_step_multiplier(run: Run, finished: dict[Run, Result], arguments: Namespace) -> float:
    """For the arm longer, return the ratio of the augmenter's training time to the recipe's; otherwise 1."""
    if run.arm != "longer":
        return 1.0
    if arguments.time_ratio:
        return arguments.time_ratio
    augmented = finished[replace(run, arm=_get_timed_arm(arguments))]
    return augmented.seconds / finished[replace(run, arm=run.recipe, options="")].seconds


def _get_timed_arm(arguments: Namespace) -> str:
    return "paper" if "paper" in arguments.arms and "default" not in arguments.arms else "default"


def _list_option_sets(arguments: Namespace, arm: str) -> list[str]:
    if arm == "longer":
        return [f"time_ratio={arguments.time_ratio}"] if arguments.time_ratio else arguments.option_sets[:1]
    return arguments.option_sets if ARMS[arm].augmenter else [""]
