"""One call's forward and backward passes through both models, in chunks if the plan has several."""

from itertools import pairwise

import torch
from torch import Tensor

from hintaug_transforms.models.inputs import ModelInputs
from hintaug_transforms.planning import ExecutionPlan


class ModelPasses:
    """Runs the forward passes on construction: (B, N) scores of both models, and the tuned model's (B, M) logits."""

    def __init__(self, plan: ExecutionPlan, inputs: ModelInputs, *, requires_grad: bool) -> None:
        reference, tuned = plan.models.reference, plan.models.tuned
        self._tuned, self._dtype = tuned, plan.low_precision_dtype or tuned.call.autocast_dtype
        self._bounds = [len(inputs) * index // plan.chunk_count for index in range(1, plan.chunk_count)]
        ranges = pairwise([0, *self._bounds, len(inputs)])
        self._chunks = [inputs[start:stop] for start, stop in ranges] if self._bounds else [inputs]
        # The reference runs at the precision of the model's attention, or rounding would count as divergence.
        dtype = plan.low_precision_dtype or tuned.spec.autocast_dtype
        reference_scores = [reference.compute_scores(chunk, dtype) for chunk in self._chunks] if reference else None
        # Eq. 6 needs all chunks' logits, so only the last chunk's graph can be kept for the backward pass.
        results = [tuned.run_forward(chunk, self._dtype, requires_grad=False) for chunk in self._chunks[:-1]]
        self._last_result = tuned.run_forward(self._chunks[-1], self._dtype, requires_grad=requires_grad)
        results.append(self._last_result)
        self.tuned_scores = _concatenate([result.scores for result in results])
        self.reference_scores = self.tuned_scores if reference_scores is None else _concatenate(reference_scores)
        self.logits = _concatenate([result.logits.detach() for result in results]).float()
        self._is_binary = plan.num_classes != plan.models.num_logits
        if self._is_binary:
            self.logits = torch.nn.functional.pad(self.logits, (1, 0))

    def compute_pixel_gradient(self, logit_gradient: Tensor) -> Tensor:
        """(B, M) -> (B, channels, height, width). It can be called once."""
        logit_gradient = logit_gradient[:, 1:] if self._is_binary else logit_gradient
        *parts, last_part = logit_gradient.tensor_split(self._bounds) if self._bounds else [logit_gradient]
        last_gradient = self._tuned.run_backward(self._last_result, last_part, self._dtype)
        results = (self._tuned.run_forward(chunk, self._dtype, requires_grad=True) for chunk in self._chunks[:-1])
        gradients = [self._tuned.run_backward(*pair, self._dtype) for pair in zip(results, parts, strict=True)]
        return _concatenate([*gradients, last_gradient])


def _concatenate(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
