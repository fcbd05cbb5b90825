"""Tensor utilities that do not depend on PyTorch's global settings and do not synchronise with a device."""

import torch
from torch import Tensor


def detach_tensor(tensor: Tensor) -> Tensor:
    """The values, with no subclass and no graph. An inference tensor is copied, so that autograd accepts it."""
    tensor = tensor.detach() if type(tensor) is Tensor else tensor.as_subclass(Tensor).detach()
    return tensor.clone() if tensor.is_inference() else tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy to a GPU synchronises unless its source is in pinned memory."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def sample_uniform(*shape: int, generator: torch.Generator) -> Tensor:
    """Random float32 numbers in [0, 1) on the CPU, whatever the default dtype and device."""
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
