"""Triton versions of `functional.detect` and `functional.perturb_patches`.

The batch size and the cell size are not compile-time constants, so changing them compiles nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hintaug_transforms import functional

_MAX_COMPARISONS = 8192  # in one program of the detector
_ROW_BLOCK = tl.constexpr(128)
_DITHER_STRIDE = tl.constexpr(functional.DITHER_STRIDE)
_MIN_SPACING = tl.constexpr(functional.MIN_SPACING)
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)


@triton.jit
def _zero_kernel(output_ptr: tl.tensor) -> None:
    tl.store(output_ptr, 0.0)


@triton.jit
def _compute_priority(reference: tl.tensor, tuned: tl.tensor, overfit: tl.tensor) -> tl.tensor:
    priority = tl.where(overfit, tl.abs(reference - tuned), tuned)
    return tl.where(priority == priority, priority, 0.0)


@triton.jit
def detect_kernel(
    reference_ptr: tl.tensor, tuned_ptr: tl.tensor, threshold_ptr: tl.tensor,
    divergence_ptr: tl.tensor, overfit_ptr: tl.tensor, patches_ptr: tl.tensor,
    score_count: tl.constexpr, patch_count: tl.constexpr, score_block: tl.constexpr, rank_block: tl.constexpr,
) -> None:  # fmt: skip
    """One program ranks `rank_block` patches of an image, by counting the patches that precede each."""
    image = tl.program_id(0).to(tl.int64)
    reference_ptr, tuned_ptr = reference_ptr + image * score_count, tuned_ptr + image * score_count
    index = tl.arange(0, score_block)
    reference = tl.load(reference_ptr + index, mask=index < score_count, other=0.0).to(tl.float32)
    tuned = tl.load(tuned_ptr + index, mask=index < score_count, other=0.0).to(tl.float32)
    divergence = tl.sum(tl.abs(reference - tuned)) / tl.maximum(tl.sum(tl.abs(reference)), _TINY)
    overfit = divergence >= tl.load(threshold_ptr)
    if tl.program_id(1) == 0:
        tl.store(divergence_ptr + image, divergence)
        tl.store(overfit_ptr + image, overfit)

    patch = tl.program_id(1) * rank_block + tl.arange(0, rank_block)
    own_reference = tl.load(reference_ptr + patch, mask=patch < score_count, other=0.0).to(tl.float32)
    own_tuned = tl.load(tuned_ptr + patch, mask=patch < score_count, other=0.0).to(tl.float32)
    own = _compute_priority(own_reference, own_tuned, overfit)[:, None]
    other = _compute_priority(reference, tuned, overfit)[None, :]
    precedes = ((other > own) | ((other == own) & (index[None, :] < patch[:, None]))) & (index[None, :] < score_count)
    rank = tl.sum(precedes.to(tl.int32), axis=1)
    tl.store(patches_ptr + image * patch_count + rank, patch, mask=(rank < patch_count) & (patch < score_count))


@triton.jit
def _locate_patch(
    row: tl.tensor, column: tl.tensor, size: tl.constexpr, patch_size: tl.constexpr, block: tl.constexpr
) -> tl.tuple:
    """The y and x coordinates of a patch's pixels in a (block, block) tile, and which of them exist."""
    index = tl.arange(0, block)
    y, x = (row * patch_size[0] + index)[:, None], (column * patch_size[1] + index)[None, :]
    return y, x, (index[:, None] < patch_size[0]) & (index[None, :] < patch_size[1]) & (y < size[0]) & (x < size[1])


@triton.jit
def _build_pooling_matrix(cell_size: tl.tensor, side: tl.constexpr, block: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, block)
    cell = tl.where(index < side, index // cell_size, -1)
    length = tl.minimum(side - cell * cell_size, cell_size).to(tl.float32)
    return tl.where((cell[:, None] == cell[None, :]) & (cell[:, None] >= 0), 1.0 / length[None, :], 0.0)


@triton.jit
def _load_cell_means(
    pointers: tl.tensor, mask: tl.tensor, cell_size_ptr: tl.tensor, patch_size: tl.constexpr, block: tl.constexpr
) -> tl.tensor:
    values = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    if cell_size_ptr is not None:
        cell_size = tl.load(cell_size_ptr).to(tl.int32)
        values = tl.dot(values, _build_pooling_matrix(cell_size, patch_size[1], block), input_precision="ieee")
        values = tl.dot(_build_pooling_matrix(cell_size, patch_size[0], block), values, input_precision="ieee")
    return values


@triton.jit
def drop_kernel(
    gradient_ptr: tl.tensor, patches_ptr: tl.tensor, limits_ptr: tl.tensor, cell_size_ptr: tl.tensor,
    drops_ptr: tl.tensor, strides: tl.constexpr, size: tl.constexpr, patch_size: tl.constexpr,
    channels: tl.constexpr, columns: tl.constexpr, patch_count: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each selected patch: how much a perturbation of size `eps` in it lowers the objective."""
    slot = tl.program_id(0).to(tl.int64)
    patch = tl.load(patches_ptr + slot).to(tl.int32)
    y, x, mask = _locate_patch(patch // columns, patch % columns, size, patch_size, block)
    pointers = gradient_ptr + slot // patch_count * strides[0] + (y * strides[2] + x * strides[3])
    drop = tl.zeros((block, block), tl.float32)
    for channel in tl.static_range(channels):
        means = _load_cell_means(pointers + channel * strides[1], mask, cell_size_ptr, patch_size, block)
        drop += tl.abs(means) * tl.load(limits_ptr + channel)
    tl.store(drops_ptr + slot, tl.sum(drop))


@triton.jit(do_not_specialize=["row_count"])
def perturb_kernel(
    images_ptr: tl.tensor, output_ptr: tl.tensor, gradient_ptr: tl.tensor, strength_ptr: tl.tensor,
    rows_ptr: tl.tensor, patches_ptr: tl.tensor, limits_ptr: tl.tensor, cell_size_ptr: tl.tensor,
    target_drop_ptr: tl.tensor, drops_ptr: tl.tensor, results_ptr: tl.tensor, row_count: tl.tensor,
    strides: tl.constexpr, output_strides: tl.constexpr, gradient_strides: tl.constexpr, size: tl.constexpr,
    patch_size: tl.constexpr, channels: tl.constexpr, columns: tl.constexpr, patch_count: tl.constexpr,
    relative_spacing: tl.constexpr, patch_block: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each patch of each image: it perturbs the patch if that is selected, and copies it if not."""
    tile_rows: tl.constexpr = (size[0] + patch_size[0] - 1) // patch_size[0]
    tile_columns: tl.constexpr = (size[1] + patch_size[1] - 1) // patch_size[1]
    image, tile = (
        (tl.program_id(0) // (tile_rows * tile_columns)).to(tl.int64),
        tl.program_id(0) % (tile_rows * tile_columns),
    )
    row, column = tile // tile_columns, tile % tile_columns
    y, x, mask = _locate_patch(row, column, size, patch_size, block)
    images_ptr += image * strides[0] + (y * strides[2] + x * strides[3])
    output_ptr += image * output_strides[0] + (y * output_strides[2] + x * output_strides[3])

    slot = tl.full((), -1, tl.int32)
    for start in range(0, row_count, _ROW_BLOCK):
        slots = start + tl.arange(0, _ROW_BLOCK)
        rows = tl.load(rows_ptr + slots, mask=slots < row_count, other=-1)
        slot = tl.maximum(slot, tl.max(tl.where(rows == image, slots, -1)))
    ranks = tl.arange(0, patch_block)
    has_rank = (ranks < patch_count) & (slot >= 0)
    patches = tl.load(patches_ptr + slot * patch_count + ranks, mask=has_rank, other=-1)
    rank = tl.max(tl.where((patches == row * columns + column) & (column < columns), ranks, -1))

    if rank < 0:
        for channel in tl.static_range(channels):
            tl.store(output_ptr + channel * output_strides[1], tl.load(images_ptr + channel * strides[1], mask), mask)
    else:
        strength, full_drop = tl.load(strength_ptr + slot), 0.0
        if target_drop_ptr is not None:
            full_drop = tl.sum(tl.load(drops_ptr + slot * patch_count + ranks, mask=has_rank, other=0.0))
            target_drop = tl.load(target_drop_ptr + slot)
            strength *= tl.where((target_drop > 0) & (full_drop > 0), tl.minimum(target_drop / full_drop, 1.0), 0.0)
        tl.store(results_ptr + slot, strength, mask=rank == 0)
        tl.store(results_ptr + row_count + slot, full_drop, mask=rank == 0)
        gradient_ptr += slot.to(tl.int64) * gradient_strides[0]
        gradient_offsets = y * gradient_strides[2] + x * gradient_strides[3]
        for channel in tl.static_range(channels):
            pointers = gradient_ptr + channel * gradient_strides[1] + gradient_offsets
            gradient = _load_cell_means(pointers, mask, cell_size_ptr, patch_size, block)
            pixels = tl.load(images_ptr + channel * strides[1], mask)
            original, delta = pixels.to(tl.float32), tl.load(limits_ptr + channel) * strength
            perturbed = tl.where(gradient > 0, original - delta, original + delta)
            if relative_spacing > 0:
                power_of_two = (perturbed.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
                spacing = tl.maximum(power_of_two * relative_spacing, _MIN_SPACING)
                position = ((slot * patch_count + rank) * channels + channel - row) * patch_size[0] + y
                position = (position - column) * patch_size[1] + x
                dither = (position * _DITHER_STRIDE & 0xFFFF).to(tl.float32) / 65536
                perturbed = tl.floor(tl.div_rn(perturbed, spacing) + dither) * spacing
            perturbed = tl.maximum(perturbed, tl.minimum(original, tl.load(limits_ptr + channels + channel)))
            perturbed = tl.minimum(perturbed, tl.maximum(original, tl.load(limits_ptr + 2 * channels + channel)))
            is_changed = (tl.where(tl.abs(gradient) > 0, delta, 0.0) > 0) & (original == original)
            tl.store(
                output_ptr + channel * output_strides[1], tl.where(is_changed, perturbed.to(pixels.dtype), pixels), mask
            )


def check_toolchain(device: torch.device) -> None:
    output = torch.empty(1, dtype=torch.float32, device=device)
    with torch.cuda.device_of(output):
        _zero_kernel[(1,)](output)


def detect(
    reference_scores: Tensor, tuned_scores: Tensor, threshold: Tensor, num_patches: int
) -> tuple[Tensor, Tensor, Tensor]:
    count, score_count = tuned_scores.shape
    divergence, overfit = tuned_scores.new_empty(count), tuned_scores.new_empty(count, dtype=torch.bool)
    patches, score_block = (
        tuned_scores.new_empty(count, num_patches, dtype=torch.int64),
        triton.next_power_of_2(score_count),
    )
    rank_block = min(score_block, max(1, _MAX_COMPARISONS // score_block))
    with torch.cuda.device_of(tuned_scores):
        detect_kernel[(count, triton.cdiv(score_count, rank_block))](
            reference_scores.contiguous(), tuned_scores.contiguous(), threshold, divergence, overfit, patches,
            score_count, num_patches, score_block, rank_block,
        )  # fmt: skip
    return divergence, overfit, patches


def perturb_patches(
    images: Tensor, gradient: Tensor, strength: Tensor, rows: Tensor, patches: Tensor, limits: Tensor,
    patch_size: tuple[int, int], columns: int,
    cell_size: Tensor | None = None, target_drop: Tensor | None = None, direction: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Two launches with `target_drop`, and one without. Both read the gradient in place."""
    (row_count, patch_count), (count, channels, height, width) = patches.shape, images.shape
    output, results, drops = (
        torch.empty_like(images),
        strength.new_empty(2, row_count),
        strength.new_empty(patches.shape),
    )
    block = max(16, triton.next_power_of_2(max(patch_size)))  # tl.dot needs 16
    geometry = ((height, width), patch_size, channels, columns, patch_count)
    patches, direction = patches.contiguous(), gradient if direction is None else direction
    # A fused multiply-add would round the perturbation differently from PyTorch.
    launch_options = {"num_warps": min(block**2 // 128, 8), "enable_fp_fusion": False}
    with torch.cuda.device_of(images):
        if target_drop is not None:
            drop_kernel[(patches.numel(),)](
                gradient, patches, limits, cell_size, drops, gradient.stride(), *geometry, block, **launch_options
            )
        perturb_kernel[(count * triton.cdiv(height, patch_size[0]) * triton.cdiv(width, patch_size[1]),)](
            images, output, direction, strength, rows, patches, limits, cell_size, target_drop, drops, results,
            row_count, images.stride(), output.stride(), direction.stride(), *geometry,
            torch.finfo(images.dtype).eps if images.element_size() == 2 else 0.0,
            triton.next_power_of_2(patch_count), block, **launch_options,
        )  # fmt: skip
    return output, results[0], results[1]
