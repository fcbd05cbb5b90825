"""The last part of a call: the augmenter's state, its update and its serialisation."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hintaug_transforms.confusion import MAX_CLASSES, Confusion, ConfusionUpdate
from hintaug_transforms.core import CoreOutputs
from hintaug_transforms.hints import Stats
from hintaug_transforms.tensors import to_device

VERSION = 2
KEYS = {
    1: ("version", "confusion", "totals", "generator"),
    2: ("version", "confusion", "totals", "generator", "steps", "reference"),
}


def create_sums() -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(7, dtype=torch.float32, device="cpu")


@dataclass
class State:
    """`sums` holds: images, flagged images, divergence; images, perturbation size; correct images, margin reduction.

    Images are counted twice because format 1 has only the first three.
    """

    confusion: Confusion = field(default_factory=Confusion)
    sums: Tensor = field(default_factory=create_sums)
    fingerprint: list[int] | None = None  # of the reference that the run began with

    def update(self, outputs: CoreOutputs, momentum: float | None, fingerprint: list[int] | None) -> None:
        self.confusion.add(ConfusionUpdate(outputs.logits, outputs.labels, outputs.is_known), momentum)
        self.sums = to_device(self.sums, outputs.statistics.device).add_(outputs.statistics)
        self.fingerprint = self.fingerprint or fingerprint

    def compute_stats(self) -> Stats:
        images, flagged, divergence, sized_images, size, correct_images, margin_reduction = self.sums.clone()
        ratios = ((flagged, images), (divergence, images), (size, sized_images), (margin_reduction, correct_images))
        return Stats(images, *(total / count.clamp(min=1) for total, count in ratios))

    def to_tensors(self, generator: torch.Generator, num_classes: int) -> dict[str, Tensor]:
        """An empty confusion is saved as zeros for `num_classes`, for tools that load or average in place."""
        num_classes = self.confusion.num_classes or num_classes
        if self.confusion.num_classes and num_classes <= MAX_CLASSES:
            confusion = self.confusion.get_matrix().clone(memory_format=torch.contiguous_format)
        else:
            confusion = torch.zeros((num_classes if num_classes <= MAX_CLASSES else 0,) * 2, dtype=torch.float32)
        totals, steps, fingerprint = self.sums[:3].clone(), self.sums[3:].clone(), self.fingerprint or [0, 0]
        values = (torch.tensor(VERSION), confusion, totals, generator.get_state(), steps, torch.tensor(fingerprint))
        return dict(zip(KEYS[VERSION], values, strict=True))

    @classmethod
    def from_tensors(cls, saved: Mapping[str, Tensor], num_classes: int) -> "State":
        """`num_classes` is 0 if unknown. Format 1 has no perturbation statistics and no fingerprint."""
        confusion, saved_classes = saved["confusion"], len(saved["confusion"])
        is_empty = not confusion.any()
        if confusion.shape != (saved_classes,) * 2 or (not is_empty and num_classes not in (0, saved_classes)):
            raise ValueError(
                f"The checkpoint's confusion has shape {tuple(confusion.shape)}, for {saved_classes} classes, but this "
                f"augmenter's model has {num_classes} classes."
            )
        totals = saved["totals"].float()
        sums = torch.cat([totals, saved.get("steps", create_sums()[3:]).to(totals)])
        fingerprint = saved["reference"].tolist() if "reference" in saved and saved["reference"].any() else None
        return cls(Confusion(None if is_empty and not totals[0] else confusion), sums, fingerprint)
