"""What the augmenter reports."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Hints:
    """What the augmenter sees in a batch of B images, with K patches an image and M classes.

    Attributes:
        reference_scores: (B, rows, columns), Eq. 2's map in the reference.
        tuned_scores: (B, rows, columns), the same in the tuned model.
        divergence: (B,), the ratio that Eq. 3 compares with the threshold.
        overfit: (B,) bool, Eq. 3.
        patches: (B, K), the chosen patches in row-major order, the best first.
        target: (B, M), Eq. 6's attack label.
        strength: (B,), the share of `eps` that each image gets.
        patch_size: A patch's height and width in pixels.
        margin: (B,), the true class's logit less the largest other. NaN unless `strength` is "margin".

    Example:
        >>> import timm, torch
        >>> from hintaug_transforms import HintAugment, frozen_reference
        >>> model = timm.create_model("test_vit", num_classes=5)
        >>> hint_aug = HintAugment.paper(frozen_reference(model), model)
        >>> hints = hint_aug.inspect(torch.rand(2, 3, 160, 160), torch.tensor([0, 3]))
        >>> hints.grid, hints.patches.shape
        ((10, 10), torch.Size([2, 1]))
    """

    reference_scores: Tensor
    tuned_scores: Tensor
    divergence: Tensor
    overfit: Tensor
    patches: Tensor
    target: Tensor
    strength: Tensor
    patch_size: tuple[int, int]
    margin: Tensor

    @property
    def grid(self) -> tuple[int, int]:
        """The number of rows and of columns of patches."""
        return self.tuned_scores.shape[1], self.tuned_scores.shape[2]


@dataclass(frozen=True)
class Stats:
    """Running statistics over the images that this rank has augmented. Each is a scalar on the batch's device.

    Attributes:
        images: How many there were. The other fields are 0 until there is one.
        flagged: The share of them whose divergence reached the threshold (Eq. 3).
        divergence: Their mean divergence.
        step: Their mean perturbation size, as a share of the pixel range: 1/255 is one level.
        margin_share: The mean share of its margin that the perturbation removed from a correctly classified image, to
            first order. It is measured under `strength="margin"` alone.

    Example:
        >>> import timm, torch
        >>> from hintaug_transforms import HintAugment, frozen_reference
        >>> model = timm.create_model("test_vit", num_classes=5)
        >>> hint_aug = HintAugment.paper(frozen_reference(model), model)
        >>> _ = hint_aug(torch.rand(2, 3, 160, 160), torch.tensor([0, 3]))
        >>> print(f"{hint_aug.stats.images:.0f} images, by {hint_aug.stats.step:.3f}")
        2 images, by 0.001
    """

    images: Tensor
    flagged: Tensor
    divergence: Tensor
    step: Tensor
    margin_share: Tensor
