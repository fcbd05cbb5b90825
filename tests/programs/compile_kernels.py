"""Compiles the kernels for the compute capability given, with no GPU, from the arguments of real launches."""

import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from hintaug_transforms.kernels import fused

target = GPUTarget("cuda", int(sys.argv[1]), 32)
triton.runtime.driver.set_active(
    SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
)
triton.JITFunction.__getitem__ = lambda kernel, grid: partial(kernel.run, grid=grid, warmup=True)

for count in (16, 7, 1):
    for score_count, patch_count in ((196, 147), (1369, 32)):
        fused.detect(torch.rand(count, score_count), torch.rand(count, score_count), torch.tensor(0.1), patch_count)
    images, strength, rows = torch.rand(count, 3, 224, 224), torch.rand(count), torch.arange(count)
    patches, limits = torch.zeros(count, 147, dtype=torch.int64), torch.rand(3, 3)
    channels_last = images.half().contiguous(memory_format=torch.channels_last)
    for batch, side in ((images, 16), (channels_last, 14)):
        arguments = (strength, rows, patches, limits, (side, side), 224 // side)
        fused.perturb_patches(batch, batch, *arguments, torch.tensor(count), strength)
    fused.perturb_patches(images.bfloat16(), images.bfloat16(), *arguments)
