"""Identifies a network from a sample of its weights."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_SAMPLE_SIZE = 2048
# With fewer values, two unrelated weights can correlate by chance.
_MIN_SAMPLE_SIZE = 256


@dataclass(frozen=True)
class WeightSample:
    """A parameter that a pass used, the number of blocks before its first use, and some of its values."""

    parameter: Tensor
    block: int
    sample: Tensor

    @classmethod
    def from_parameter(cls, parameter: Tensor, block: int) -> "WeightSample":
        # An odd stride covers all columns.
        sample = parameter.detach().flatten()[:: parameter.numel() // _SAMPLE_SIZE | 1]
        return cls(parameter, block, sample.to("cpu", torch.float32, copy=True))


def compute_fingerprint(weights: Sequence[WeightSample]) -> list[int]:
    """Two hashes, of the values in bfloat16 and in float16. Any one cast of the network preserves one of them."""
    return [
        sum(zlib.crc32(weight.sample.to(dtype).view(torch.int16).numpy().tobytes()) for weight in weights)
        for dtype in (torch.bfloat16, torch.float16)
    ]


def is_same_network(first: Sequence[int], second: Sequence[int]) -> bool:
    return any(left == right for left, right in zip(first, second, strict=True))


def are_related(pretrained: Sequence[WeightSample], tuned: Sequence[WeightSample]) -> bool:
    """Whether most of the matrices of equal shape correlate more than by chance, as after tuning."""
    by_shape = defaultdict(list)
    for weight in tuned:
        by_shape[weight.parameter.shape].append(weight.sample)
    votes = [
        bool(torch.cosine_similarity(torch.stack(peers), weight.sample[None]).max() > 4 / len(weight.sample) ** 0.5)
        for weight in pretrained
        if weight.parameter.ndim > 1 and len(weight.sample) >= _MIN_SAMPLE_SIZE and weight.sample.std() > 0
        if (peers := by_shape[weight.parameter.shape])
    ]
    return 2 * sum(votes) >= len(votes)
