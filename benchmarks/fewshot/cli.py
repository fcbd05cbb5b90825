"""The study's command-line options and their validation."""

import argparse
from pathlib import Path

import timm

from benchmarks.arguments import parse_positive_float, parse_positive_int
from benchmarks.fewshot.arms import ARMS
from benchmarks.fewshot.batches import RECIPES
from benchmarks.fewshot.presets import PRESETS
from benchmarks.fewshot.published import PREFIX
from benchmarks.measure import DEVICE, has_fast_bf16
from benchmarks.tuning import TUNINGS
from hintaug_transforms import frozen_reference

DEFAULT_RECIPE = "randaugment"


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.fewshot",
        description="Run the few-shot study. Each run adds a row to the CSV file, and existing rows are skipped.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add, count, number = parser.add_argument, parse_positive_int, parse_positive_float
    add("--preset", choices=PRESETS, help="one of the paper's experiments; other options override its values")
    add("--data", nargs="+", help=f"image directories, or {PREFIX}food101, pets, cars, flowers102 or aircraft")
    add("--unlabelled", type=Path, metavar="DIR", help="the pool; None uses the training images that are not shots")
    add("--download-root", type=Path, default=Path("~/.cache/torchvision").expanduser(), help=f"for {PREFIX} sets")
    add("--tuning", nargs="+", choices=TUNINGS, default=["lora"], help="tuning methods")
    add("--arms", nargs="+", choices=ARMS, metavar="ARM", help=f"the conditions to compare: {', '.join(ARMS)}")
    add("--recipe", choices=RECIPES, help=f"for every arm; None is the first recipe in --arms, or {DEFAULT_RECIPE}")
    add("--set", nargs="+", action="extend", default=[], metavar="NAME=VALUE", help="the augmenter's options")
    add("--variants", nargs="+", default=[], metavar="NAME=VALUE", help="each adds a run of every augmenter arm")
    add("--time-ratio", type=number, help="the step multiplier of the arm longer; None measures it in each pair")
    add("--classes", type=count, default=0, help="classes that each seed samples; 0 selects all")
    add("--shots", nargs="+", type=count, default=[1, 4], help="training images per class")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], help="each determines the shots, weights and batches")
    add("--model", default="vit_tiny_patch16_224.augreg_in21k_ft_in1k", help="a timm or transformers checkpoint")
    add("--size", type=count, default=112, help="image side in pixels")
    add("--epochs", type=count, default=25, help="passes over the shots; --steps overrides it")
    add("--steps", type=count, default=0, help="optimiser steps, each with exactly --batch-size images")
    add("--batch-size", type=count, default=16, help="maximum number of images in a step")
    add("--optimizer", choices=["adamw", "sgd"], default="adamw", help="both use a one-cycle schedule")
    add("--lr", nargs="+", type=number, help="peak learning rates; None selects one by model and tuning method")
    add("--precision", choices=["bf16", "fp32"], default="bf16" if has_fast_bf16(DEVICE) else "fp32", help="autocast")
    add("--workers", type=int, default=0, help="DataLoader processes that crop and augment")
    add("--cache-gib", type=number, default=2.0, help="memory limit for training batches, and for held-out batches")
    add("--out", type=Path, required=True, help="the CSV file")
    return parser


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    """The result also has `option_sets`: the augmenter's options from --set, alone and with each of --variants."""
    parser = create_parser()
    parser.set_defaults(**PRESETS.get(parser.parse_args(argv).preset, {}))
    arguments = parser.parse_args(argv)
    if not arguments.data:
        parser.error("--data or --preset is required")
    if not arguments.arms:
        pool_arms = ["pool", "pool-default", *([] if arguments.steps else ["repeated"])]
        arguments.arms = ["default", "nearest-mean", "linear-probe", *(pool_arms if arguments.unlabelled else [])]
    arguments.recipe = arguments.recipe or next((arm for arm in arguments.arms if arm in RECIPES), DEFAULT_RECIPE)
    if arguments.unlabelled and not any(ARMS[arm].pool for arm in arguments.arms):
        parser.error("--unlabelled requires a pool arm in --arms")
    if arguments.time_ratio and "longer" not in arguments.arms:
        parser.error("--time-ratio requires longer in --arms")
    if (arguments.set or arguments.variants) and not any(ARMS[arm].augmenter for arm in arguments.arms):
        parser.error("--set and --variants require an arm that uses the augmenter")
    arguments.option_sets = [_merge_options(*arguments.set, variant) for variant in ["", *arguments.variants]]
    if any(arguments.option_sets):
        _validate_options(parser, arguments)
    return arguments


def _merge_options(*texts: str) -> str:
    """Return a sorted `name=value; name=value`, in which the last value of each name is kept."""
    items = [item.strip() for item in ";".join(texts).split(";") if item.strip()]
    return "; ".join(sorted({item.partition("=")[0].strip(): item for item in items}.values()))


def _validate_options(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    """Construct each augmenter on a small random model, so that invalid options fail before the first run."""
    model = timm.create_model("test_vit")
    reference = frozen_reference(model)
    for arm in arguments.arms:
        for options in arguments.option_sets:
            try:
                ARMS[arm].create_augmenter(reference, model, options, {"mean": 0.5, "std": 0.5}, seed=0)
            except (TypeError, ValueError) as error:
                parser.error(f"invalid options {options!r} for the arm {arm}: {error}")
