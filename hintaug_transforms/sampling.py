"""The second part of a call: all random draws, on the host, into tensors whose shapes depend on the plan alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from hintaug_transforms.planning import ExecutionPlan
from hintaug_transforms.tensors import sample_uniform


class Draws(NamedTuple):
    """The draws for R rows of a batch. One that the options do not use is None."""

    rows: Tensor  # (R,) ascending indices into the batch
    is_selected: Tensor  # (R,) False for a row that only pads the shape
    patch_priority: Tensor | None  # (R, N)
    class_offset: Tensor | None  # (R,)
    cell_size: Tensor | None  # ()
    noise: Tensor | None  # (R, K, channels, height, width)


def sample_draws(plan: ExecutionPlan, batch_shape: torch.Size, p: float, generator: torch.Generator) -> Draws:
    """Each image is selected with probability `p`, and their number is within one of `p` times the batch size."""
    options, spec, batch_size = plan.options, plan.models.tuned.spec, batch_shape[0]
    selected_count, order = batch_size, list(range(batch_size))
    if p < 1:
        selected_count = int(p * batch_size + sample_uniform(1, generator=generator).item())
        order = torch.randperm(batch_size, generator=generator, device="cpu").tolist()
    rows, padding = sorted(order[: plan.row_count]), order[selected_count : plan.row_count]
    is_selected = torch.tensor([row not in padding for row in rows], dtype=torch.bool, device="cpu")

    def pad_rows(values: Tensor) -> Tensor:
        return values.new_zeros(plan.row_count, *values.shape[1:]).index_put_((is_selected,), values)

    patch_priority = class_offset = cell_size = noise = None
    if plan.selection == "random":
        patch_priority = pad_rows(sample_uniform(selected_count, spec.num_patches, generator=generator))
    if options.objective == "random":
        class_offset = pad_rows(
            torch.randint(1, plan.num_classes, (selected_count,), generator=generator, device="cpu")
        )
    if (sizes := options.cell_sizes) != (1,):
        index = int(len(sizes) * sample_uniform(1, generator=generator).item()) if len(sizes) > 1 else 0
        cell_size = torch.tensor(sizes[index], device="cpu")
    if options.objective == "noise":
        shape = (selected_count, plan.patch_count, batch_shape[1], *spec.patch_size)
        noise = pad_rows(sample_uniform(*shape, generator=generator) - 0.5)
    row_indices = torch.tensor(rows, dtype=torch.int64, device="cpu")
    return Draws(row_indices, is_selected, patch_priority, class_offset, cell_size, noise)
