"""The paper's equations as pure functions on tensors.

Shapes use B for images, N for patches, K for chosen patches and M for classes. Labels are class indices
of shape (B,), or class weights of shape (B, M) as MixUp and label smoothing give them.
"""

import math

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

__all__ = [
    "attack_label",
    "attention_rows",
    "attention_scores",
    "cell_means",
    "class_gaps",
    "class_weights",
    "confidence_strength",
    "confusion_update",
    "detect",
    "divergence",
    "fgsm_step",
    "gather_patches",
    "infusion_loss",
    "logit_margins",
    "margin_strength",
    "patch_step",
    "perturb_patches",
    "rival_weights",
    "scatter_patches",
    "select_patches",
]

# 2**16 over the golden ratio: its multiples spread evenly over any run of pixels.
DITHER_STRIDE = 40503
# The spacing of float16's subnormal numbers.
MIN_SPACING = 2.0**-24
# The rivals are weighted as their softmax would weight them if the margin were this many logits.
_NOMINAL_MARGIN = 4.0


def attention_rows(queries: Tensor, keys: Tensor, scale: float | None = None, mask: Tensor | None = None) -> Tensor:
    """Eq. 1's softmax for the given queries alone.

    Shape:
        queries (B, heads, Q, width), keys (B, heads, tokens, width) -> (B, heads, Q, tokens)

    Example:
        >>> attention_rows(torch.ones(1, 1, 1, 8), torch.ones(1, 1, 2, 8))
        tensor([[[[0.5000, 0.5000]]]])
    """
    logits = (queries * (queries.shape[-1] ** -0.5 if scale is None else scale)) @ keys.mT
    if mask is not None:
        logits = logits.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else logits + mask
    return logits.softmax(dim=-1)


def attention_scores(rows: Tensor, patch_tokens: Tensor) -> Tensor:
    """Eq. 2: the attention on each patch token, summed over heads, averaged over queries, not renormalised.

    Shape:
        rows (B, heads, Q, tokens), patch_tokens (N,) -> (B, N)

    Example:
        >>> attention_scores(torch.tensor([[[[0.5, 0.3, 0.2]]]]), patch_tokens=torch.tensor([1, 2]))
        tensor([[0.3000, 0.2000]])
    """
    return rows.sum(dim=1).mean(dim=1).index_select(1, patch_tokens)


def divergence(reference_scores: Tensor, tuned_scores: Tensor) -> Tensor:
    """The ratio that Eq. 3 tests: an image is flagged as over-fitted when it reaches the threshold.

    Shape:
        (B, N), (B, N) -> (B,)

    Example:
        >>> divergence(torch.tensor([[0.5, 0.5]]), torch.tensor([[0.4, 0.6]]))
        tensor([0.2000])
    """
    total = reference_scores.abs().sum(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)
    return (reference_scores - tuned_scores).abs().sum(dim=-1) / total


def select_patches(reference_scores: Tensor, tuned_scores: Tensor, overfit: Tensor, num_patches: int) -> Tensor:
    """Eq. 4: the patches whose score changed most if flagged, else the most attended. Ties go to the first.

    Shape:
        (B, N), (B, N), (B,) -> (B, K)

    Example:
        >>> reference, tuned = torch.tensor([[0.5, 0.3, 0.2]]), torch.tensor([[0.4, 0.2, 0.4]])
        >>> select_patches(reference, tuned, torch.tensor([True]), num_patches=1)
        tensor([[2]])
    """
    priority = torch.where(overfit[:, None], (reference_scores - tuned_scores).abs(), tuned_scores)
    return priority.nan_to_num(nan=0.0).argsort(dim=-1, descending=True, stable=True)[:, :num_patches].contiguous()


def detect(
    reference_scores: Tensor, tuned_scores: Tensor, threshold: float | Tensor, num_patches: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Eq. 3 and 4: each image's divergence, whether it is flagged, and its patches.

    Example:
        >>> reference, tuned = torch.tensor([[0.5, 0.3, 0.2]]), torch.tensor([[0.4, 0.2, 0.4]])
        >>> detect(reference, tuned, threshold=0.1, num_patches=1)
        (tensor([0.4000]), tensor([True]), tensor([[2]]))
    """
    ratio = divergence(reference_scores, tuned_scores)
    overfit = ratio >= threshold
    return ratio, overfit, select_patches(reference_scores, tuned_scores, overfit, num_patches)


def class_weights(labels: Tensor, num_classes: int) -> Tensor:
    """Labels of either kind as (B, M) weights.

    Example:
        >>> class_weights(torch.tensor([1]), num_classes=3)
        tensor([[0., 1., 0.]])
    """
    if labels.ndim == 2:
        return labels
    return labels.new_zeros(len(labels), num_classes, dtype=torch.float32).scatter_(1, labels[:, None], 1.0)


def logit_margins(logits: Tensor) -> Tensor:
    """Eq. 5's summand: each logit less the image's minimum.

    Example:
        >>> logit_margins(torch.tensor([[2.0, -1.0, 0.0]]))
        tensor([[3., 0., 1.]])
    """
    return logits - logits.amin(dim=-1, keepdim=True)


def confusion_update(logits: Tensor, labels: Tensor) -> Tensor:
    """Eq. 5 for one batch. A column is a true class.

    Shape:
        logits (B, M) -> (M, M)

    Example:
        >>> confusion_update(torch.tensor([[2.0, -1.0, 0.0]]), torch.tensor([0]))[:, 0]
        tensor([3., 0., 1.])
    """
    return logit_margins(logits).T @ class_weights(labels, logits.shape[1]).to(logits.dtype)


def attack_label(columns: Tensor, labels: Tensor) -> Tensor:
    """Eq. 6: each image's column of the confusion, without its own class, scaled to sum to 1.

    A column that has nothing on other classes gives a label that is uniform over them.

    Shape:
        columns (B, M), which is `confusion[:, labels].T` for class indices -> (B, M)

    Example:
        >>> attack_label(torch.tensor([[9.0, 3.0, 1.0]]), torch.tensor([0]))
        tensor([[0.0000, 0.7500, 0.2500]])
    """
    others = (1 - class_weights(labels, columns.shape[1])).clamp(min=0)
    confused = columns * others
    confused = torch.where(confused.sum(dim=-1, keepdim=True) > 0, confused, others)
    return confused / confused.sum(dim=-1, keepdim=True)


def infusion_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Eq. 7: cross-entropy against the softmax of the attack label, summed over the batch.

    Example:
        >>> infusion_loss(torch.zeros(1, 2), torch.tensor([[0.0, 1.0]]))
        tensor(0.6931)
    """
    return cross_entropy(logits, target.softmax(dim=-1), reduction="sum")


def confidence_strength(logits: Tensor, labels: Tensor) -> Tensor:
    """Not in the paper: the share of `eps` that an image gets, which nears 1 once the model has learnt the image.

    It is the square of the true class's probability; for a soft label, of its overlap with the prediction.

    Shape:
        logits (B, M) -> (B,)

    Example:
        >>> confidence_strength(torch.tensor([[0.9, 0.1]]).log(), torch.tensor([0]))
        tensor([0.8100])
    """
    return torch.minimum(logits.softmax(dim=-1), class_weights(labels, logits.shape[1])).sum(dim=-1).square()


def class_gaps(logits: Tensor, is_own: Tensor) -> Tensor:
    """Not in the paper: the best own logit less each other logit. The smallest gap is the image's margin.

    Shape:
        logits (B, M), is_own (B, M) bool -> (B, M), infinite for the image's own classes

    Example:
        >>> class_gaps(torch.tensor([[3.0, 1.0, 2.0]]), torch.tensor([[True, False, False]]))
        tensor([[inf, 2., 1.]])
    """
    return (logits.masked_fill(~is_own, -math.inf).amax(dim=1, keepdim=True) - logits).masked_fill(is_own, math.inf)


def rival_weights(gaps: Tensor) -> Tensor:
    """Not in the paper: weights that sum to 1 and favour the smallest gaps, the same at any scale of the logits.

    Example:
        >>> rival_weights(torch.tensor([[torch.inf, 2.0, 1.0]]))
        tensor([[0.0000, 0.0180, 0.9820]])
    """
    return (gaps * -_NOMINAL_MARGIN / gaps.amin(dim=1, keepdim=True).abs()).softmax(dim=1)


def margin_strength(margin: Tensor, full_drop: Tensor, share: float | Tensor) -> Tensor:
    """Not in the paper: the fraction of `eps` that removes `share` of the margin, or 0 if that is not positive.

    `full_drop` is how much a perturbation of size `eps` would lower the margin, to first order.

    Example:
        >>> margin_strength(torch.tensor([2.0, -1.0]), full_drop=torch.tensor([10.0, 10.0]), share=0.5)
        tensor([0.1000, 0.0000])
    """
    return (share * margin / full_drop).clamp(0, 1).where((margin > 0) & (full_drop > 0), 0.0)


def cell_means(gradient: Tensor, size: int | Tensor) -> Tensor:
    """Not in the paper: each value becomes the mean of its square cell of `size` pixels, within its own patch.

    Shape:
        (B, K, channels, height, width) -> the same

    Example:
        >>> cell_means(torch.arange(4.0).view(1, 1, 1, 1, 4), size=2)
        tensor([[[[[0.5000, 0.5000, 2.5000, 2.5000]]]]])
    """
    # The means are matrix products, so that `size` can be a tensor and determines no shape.
    matrices = {}
    for side in set(gradient.shape[-2:]):
        cells = torch.arange(side, device=gradient.device) // size
        is_same_cell = (cells[:, None] == cells).to(gradient.dtype)
        matrices[side] = is_same_cell / is_same_cell.sum(dim=0)
    return ((gradient @ matrices[gradient.shape[-1]]).mT @ matrices[gradient.shape[-2]]).mT


def fgsm_step(pixels: Tensor, gradient: Tensor, strength: Tensor, limits: Tensor) -> Tensor:
    """FGSM: a perturbation against the gradient's sign. A zero or NaN gradient leaves its pixel as it is.

    A pixel that is already out of range is not pulled in, and moves no further out. Sixteen-bit pixels are
    rounded with a dither, since rounding to nearest would lose a change that is finer than their spacing.

    Shape:
        pixels and gradient (B, K, channels, height, width); strength (B,), a factor on eps;
        limits (3, channels): eps, minimum, maximum

    Example:
        >>> strength, limits = torch.ones(1), torch.tensor([[0.1], [0.0], [1.0]])
        >>> fgsm_step(torch.ones(1, 1, 1, 1, 2), torch.ones(1, 1, 1, 1, 2), strength, limits)
        tensor([[[[[0.9000, 0.9000]]]]])
    """
    eps, channel_min, channel_max = limits.view(3, -1, 1, 1).unbind()
    original, delta = pixels.to(limits.dtype), gradient.sign() * (eps * strength.view(-1, 1, 1, 1, 1))
    perturbed = original - delta
    if pixels.element_size() == 2:
        perturbed = _round_with_dither(perturbed, torch.finfo(pixels.dtype).eps)
    perturbed = perturbed.clamp(torch.minimum(original, channel_min), torch.maximum(original, channel_max))
    return torch.where(delta.abs() > 0, perturbed.to(pixels.dtype), pixels)


def patch_step(
    images: Tensor, gradient: Tensor, strength: Tensor, rows: Tensor, patches: Tensor, limits: Tensor, columns: int
) -> Tensor:
    """A copy of `images` in which `fgsm_step` has moved the given patches of the images `rows`.

    `columns` is the width of the patch grid: a model may drop the pixels that fill no whole patch, or pad them.

    Shape:
        gradient (R, K, channels, height, width), strength (R,), rows (R,), patches (R, K)

    Example:
        >>> rows, patches = torch.tensor([0]), torch.tensor([[1]])
        >>> strength, limits = torch.ones(1), torch.tensor([[0.1], [0.0], [1.0]])
        >>> patch_step(torch.ones(1, 1, 1, 4), torch.ones(1, 1, 1, 1, 2), strength, rows, patches, limits, columns=2)
        tensor([[[[1.0000, 1.0000, 0.9000, 0.9000]]]])
    """
    pixels = gather_patches(images, rows, patches, (gradient.shape[-2], gradient.shape[-1]), columns)
    return scatter_patches(images, rows, patches, fgsm_step(pixels, gradient, strength, limits), columns)


def perturb_patches(
    images: Tensor,
    gradient: Tensor,
    strength: Tensor,
    rows: Tensor,
    patches: Tensor,
    limits: Tensor,
    patch_size: tuple[int, int],
    columns: int,
    cell_size: Tensor | None = None,
    target_drop: Tensor | None = None,
    direction: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """From the pixel gradient of the images `rows` to the output: `cell_means`, `margin_strength` and `patch_step`.

    With `target_drop`, `strength` is scaled so that the objective falls by that much, to first order. `direction`
    replaces the gradient for the signs only. Returns the batch, the final strength, and the drop at a strength of 1,
    which is zero without `target_drop`.

    Shape:
        gradient and direction (R, channels, H, W); strength, rows and target_drop (R,); patches (R, K); cell_size ()

    Example:
        >>> images, rows, patches = torch.ones(1, 1, 1, 4), torch.tensor([0]), torch.tensor([[1]])
        >>> limits, drop = torch.tensor([[0.5], [0.0], [1.0]]), torch.tensor([0.2])
        >>> perturb_patches(images, images, torch.ones(1), rows, patches, limits, (1, 2), 2, target_drop=drop)
        (tensor([[[[1.0000, 1.0000, 0.9000, 0.9000]]]]), tensor([0.2000]), tensor([1.]))
    """

    def gather_cells(values: Tensor) -> Tensor:
        all_rows = torch.arange(values.shape[0], device=values.device)
        values = gather_patches(values, all_rows, patches, patch_size, columns).to(limits.dtype)
        return values if cell_size is None else cell_means(values, cell_size)

    cells = gather_cells(gradient)
    if target_drop is None:
        full_drop = torch.zeros_like(strength)
    else:
        full_drop = (cells.abs().sum(dim=(1, 3, 4)) * limits[0]).sum(dim=1).float()
        strength = strength * margin_strength(target_drop, full_drop, 1.0)
    cells = cells if direction is None else gather_cells(direction)
    return patch_step(images, cells, strength, rows, patches, limits, columns), strength, full_drop


def gather_patches(images: Tensor, rows: Tensor, patches: Tensor, patch_size: tuple[int, int], columns: int) -> Tensor:
    """The pixels of row-major `patches` in the images `rows`. A patch cut by the border is filled with zeros.

    Shape:
        rows (R,), patches (R, K) -> (R, K, channels, height, width)

    Example:
        >>> rows, patches = torch.tensor([0]), torch.tensor([[1]])
        >>> gather_patches(torch.arange(4.0).view(1, 1, 1, 4), rows, patches, (1, 2), columns=2)
        tensor([[[[[2., 3.]]]]])
    """
    grid = _view_as_grid(_pad_to_patches(images, patch_size), patch_size)
    return grid[rows[:, None], patches // columns, patches % columns]


def scatter_patches(images: Tensor, rows: Tensor, patches: Tensor, pixels: Tensor, columns: int) -> Tensor:
    """A copy of `images` with `pixels` in the given patches: the inverse of `gather_patches`.

    Example:
        >>> rows, patches = torch.tensor([0]), torch.tensor([[1]])
        >>> scatter_patches(torch.zeros(1, 1, 1, 4), rows, patches, torch.ones(1, 1, 1, 1, 2), columns=2)
        tensor([[[[0., 0., 1., 1.]]]])
    """
    patch_size = (pixels.shape[-2], pixels.shape[-1])
    result = images.clone()
    padded = _pad_to_patches(result, patch_size)
    grid = _view_as_grid(padded, patch_size)
    grid[rows[:, None], patches // columns, patches % columns] = pixels
    return result if padded is result else result.copy_(padded[..., : images.shape[2], : images.shape[3]])


def _pad_to_patches(images: Tensor, patch_size: tuple[int, int]) -> Tensor:
    bottom, right = -images.shape[2] % patch_size[0], -images.shape[3] % patch_size[1]
    return pad(images, (0, right, 0, bottom)) if bottom or right else images


def _view_as_grid(images: Tensor, patch_size: tuple[int, int]) -> Tensor:
    """A view, so that writing to it writes to `images`."""
    height, width = patch_size
    return rearrange(images.unfold(2, height, height).unfold(3, width, width), "b c row col h w -> b row col c h w")


def _round_with_dither(values: Tensor, relative_spacing: float) -> Tensor:
    """Round float32 values up or down to a coarser format, so that on average they keep their value."""
    power_of_two = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = (power_of_two * relative_spacing).clamp(min=MIN_SPACING)
    position = torch.arange(values.numel(), device=values.device).view(values.shape)
    return (values / spacing + (position * DITHER_STRIDE & 0xFFFF).float() / 65536).floor() * spacing
