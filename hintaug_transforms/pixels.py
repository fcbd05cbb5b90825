"""The range of valid pixel values in a batch's units, which scales and clamps the perturbation.

`limits` is a (3, channels) tensor throughout: `eps`, the channel minimum and the channel maximum.
"""

import math
from typing import Any

import torch
from torch import Tensor

from hintaug_transforms.config import Statistic
from hintaug_transforms.tensors import to_device
from hintaug_transforms.validation import CONVERSION_ADVICE

# A rectangle of up to 0.4 of the area leaves over a third of the rows, or of the columns, untouched.
_CLEAN_LINE_SHARE = 1 / 3
# An image counts as erased if it exceeds the inner range by this share of it on both sides.
_RANGE_TOLERANCE = 0.05


class Normalisation:
    """A known mean and std, for pixels from 0 to 1."""

    def __init__(self, mean: Statistic, std: Statistic) -> None:
        self.mean, self.std = (torch.as_tensor(value, dtype=torch.float64).flatten().cpu() for value in (mean, std))
        self._cache: dict[tuple[Any, ...], Tensor] = {}

    def get_limits(self, batch: Tensor, eps: float) -> Tensor:
        channels = batch.shape[1]
        if (key := (channels, batch.dtype, batch.device, eps)) not in self._cache:
            for name, values in (("mean", self.mean), ("std", self.std)):
                if len(values) != channels and len(values.unique()) != 1:
                    raise ValueError(
                        f"{name} has {len(values)} values, but the batch of shape {tuple(batch.shape)} has {channels} "
                        "channels. Expected (images, channels, height, width), and a mean and std for each channel."
                    )
            mean, std = (v if len(v) == channels else v[:1].expand(channels) for v in (self.mean, self.std))
            limits = torch.stack([eps / std, -mean / std, (1 - mean) / std])
            self._cache = {key: to_device(limits.to(torch.promote_types(batch.dtype, torch.float32)), batch.device)}
        return self._cache[key]


def estimate_limits(batch: Tensor, eps: float | Tensor) -> Tensor:
    """The limits from each channel's extremes in the batch, excluding non-finite images and RandomErasing's noise.

    A low quantile of the rows' and columns' extremes gives an inner range that no erased rectangle can widen. Noise
    exceeds that range on both sides, whereas a small object on a plain background exceeds it on one.
    """
    dtype = torch.promote_types(batch.dtype, torch.float32)
    if not batch.shape[0]:
        return batch.new_zeros(3, batch.shape[1], dtype=dtype)
    quantiles = []
    for dim in (2, 3):
        # (2, B, channels, lines). The minimum is negated, so that larger is more extreme on both sides.
        lines = torch.stack([-batch.amin(dim), batch.amax(dim)]).to(dtype).sort().values
        quantiles.append(lines[..., int(_CLEAN_LINE_SHARE * (lines.shape[3] - 1))])
    extremes = lines[..., -1].nan_to_num(-math.inf, -math.inf, -math.inf)
    inner = torch.minimum(torch.minimum(*quantiles).nan_to_num(-math.inf), extremes).amax(dim=1, keepdim=True)
    spread = inner.sum(dim=0)
    is_erased = ((extremes > inner + _RANGE_TOLERANCE * spread) & (spread > 0)).any(dim=2, keepdim=True).all(dim=0)
    negated_min, channel_max = extremes.where(~is_erased, inner).amax(dim=1).maximum(inner[:, 0]).unbind()
    return torch.stack([(channel_max + negated_min) * eps, -negated_min, channel_max])


def to_pixels(values: Tensor, limits: Tensor) -> Tensor:
    _, channel_min, channel_max = limits[:, :, None, None]
    return (values - channel_min) / (channel_max - channel_min)


def from_pixels(pixels: Tensor, limits: Tensor) -> Tensor:
    _, channel_min, channel_max = limits[:, :, None, None]
    return channel_min + pixels * (channel_max - channel_min)


def check_values(batch: Tensor, normalisation: Normalisation | None) -> None:
    """Reject pixels from 0 to 255, normalised or not. Outliers on both sides are accepted."""
    values = batch.nan_to_num(0.0, 0.0, 0.0).float()
    pixels = values if normalisation is None else to_pixels(values, normalisation.get_limits(values, 0.0))
    # No common normalisation has a minimum below -3.
    if pixels.min() > -3 and pixels.mean(dim=(0, 2, 3)).max() > 2 and pixels.max() > 16:
        raise ValueError(
            f"The batch has values up to {values.max():.0f}, as if its pixels ran from 0 to 255. {CONVERSION_ADVICE} "
            "If the model takes such pixels, pass mean=0 and std=1/255."
        )
