"""Dispatches the detector and the perturbation: to Triton on CUDA, and to `functional` elsewhere."""

import warnings
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hintaug_transforms import functional


@cache
def select_backend(device: torch.device) -> ModuleType:
    """Falls back only if Triton cannot build a trivial kernel. An error in any later launch propagates."""
    # PyTorch for Windows comes without Triton, and Triton supports no GPU before Ampere.
    if device.type != "cuda" or find_spec("triton") is None or torch.cuda.get_device_capability(device) < (8, 0):
        return functional
    try:
        from hintaug_transforms.kernels import fused

        fused.check_toolchain(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton builds its launcher with a C compiler, which can fail in many ways
        warnings.warn(f"Triton cannot build kernels here, so PyTorch computes the same result: {error}", stacklevel=1)
        return functional
    return fused


def detect(
    reference_scores: Tensor, tuned_scores: Tensor, threshold: Tensor, num_patches: int
) -> tuple[Tensor, Tensor, Tensor]:
    return select_backend(tuned_scores.device).detect(reference_scores, tuned_scores, threshold, num_patches)


def perturb_patches(images: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """See `functional.perturb_patches`. The Triton kernels compute in float32."""
    backend = functional if images.dtype == torch.float64 else select_backend(images.device)
    return backend.perturb_patches(images, *arguments)


@torch.library.custom_op("hintaug::detect", mutates_args=())
def _detect_operator(
    reference_scores: Tensor, tuned_scores: Tensor, threshold: float, num_patches: int
) -> tuple[Tensor, Tensor, Tensor]:
    threshold_tensor = tuned_scores.new_full(
        (), threshold, dtype=torch.promote_types(tuned_scores.dtype, torch.float32)
    )
    return detect(reference_scores, tuned_scores, threshold_tensor, num_patches)


_detect_operator.register_fake(functional.detect)
torch.library.custom_op("hintaug::patch_step", functional.patch_step, mutates_args=()).register_fake(
    functional.patch_step
)
