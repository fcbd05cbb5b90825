"""The conditions that the study compares."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torchvision.transforms import v2

from benchmarks.fewshot import frozen, tasks
from benchmarks.fewshot.batches import RECIPES
from hintaug_transforms import HintAugment

# The value of `patch_transform=randaugment`, since the command line cannot pass a callable.
_PATCH_TRANSFORM = v2.Compose([v2.RandAugment(magnitude=9), v2.ColorJitter(0.4, 0.4, 0.4)])


@dataclass(frozen=True)
class Arm:
    recipe: str | None = None  # None selects --recipe
    augmenter: Callable[..., HintAugment] | None = None
    fixed_options: Mapping[str, Any] = field(default_factory=dict)  # these override --set
    pool: tasks.PoolBuilder | None = None
    fills_batches: bool = False  # if True, the shots are repeated until every batch has --batch-size images
    classifier: frozen.FrozenClassifier | None = None  # if set, it replaces tuning

    def create_augmenter(
        self, reference: nn.Module, model: nn.Module, options: str, normalization: Mapping[str, Any], seed: int
    ) -> HintAugment | None:
        """`options` has the format of `parse_options`, and `normalization` has the keys mean and std."""
        if self.augmenter is None:
            return None
        values = {**parse_options(options), **self.fixed_options}
        if values.get("patch_transform") == "randaugment":
            values["patch_transform"] = _PATCH_TRANSFORM
        # The defaults are measured as users call them, without mean and std.
        if self.augmenter is not HintAugment or {"eps", "strength", "patch_transform"} & set(values):
            values = {**normalization, **values}
        return self.augmenter(reference, model, generator=torch.Generator().manual_seed(seed), **values)


def parse_options(text: str) -> dict[str, Any]:
    """Parse `name=value; name=value`. A value that is not a Python literal is a string."""
    options = {}
    for name, _, value in (item.partition("=") for item in text.split(";") if item):
        try:
            options[name.strip()] = ast.literal_eval(value.strip())
        except (ValueError, SyntaxError):
            options[name.strip()] = value.strip()
    return options


# Runs follow this order, in which the arms that have identical batches are adjacent and share the cache.
ARMS = {
    **{name: Arm(recipe=name) for name in RECIPES},
    "default": Arm(augmenter=HintAugment),
    "paper": Arm(augmenter=HintAugment.paper),
    "default-noise": Arm(augmenter=HintAugment, fixed_options={"objective": "noise"}),
    "default-random-patches": Arm(augmenter=HintAugment, fixed_options={"selection": "random"}),
    "longer": Arm(),  # its step count comes from plan.compute_step_multiplier
    "nearest-mean": Arm(classifier=frozen.classify_nearest_mean),
    "linear-probe": Arm(classifier=frozen.classify_linear_probe),
    "repeated": Arm(fills_batches=True),
    "pool": Arm(pool=tasks.build_pool),
    "pool-default": Arm(pool=tasks.build_pool, augmenter=HintAugment),
    "pool-unbalanced": Arm(pool=tasks.build_unbalanced_pool),
    "pool-half-foreign": Arm(pool=tasks.build_half_foreign_pool),
    "pool-foreign": Arm(pool=tasks.build_foreign_pool),
}
