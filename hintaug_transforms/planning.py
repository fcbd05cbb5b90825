"""The first part of a call: everything that is constant for one kind of batch."""

import math
from dataclasses import dataclass

import torch

from hintaug_transforms.config import Options
from hintaug_transforms.models import cpu
from hintaug_transforms.models.inputs import ModelInputs
from hintaug_transforms.models.pair import ModelPair, TracedModels, TraceSettings
from hintaug_transforms.models.runner import ModelRunner

# Below this, casting the weights costs more memory than the smaller activations save.
_MIN_LOW_PRECISION_TOKENS = 1024


@dataclass(frozen=True)
class ExecutionPlan:
    """Determines the operators and shapes of `compute`."""

    models: TracedModels
    options: Options
    row_count: int  # the images that go through the models
    patch_count: int  # the patches that are perturbed in each
    chunk_count: int
    low_precision_dtype: torch.dtype | None  # replaces the caller's autocast dtype

    @property
    def num_classes(self) -> int:
        return count_classes(self.models.num_logits, self.options)

    @property
    def selection(self) -> str:
        is_blind = self.models.reference is None and self.options.selection == "detector"
        return "random" if is_blind else self.options.selection


def count_classes(num_logits: int, options: Options) -> int:
    return 2 if num_logits == 1 and not options.multilabel else num_logits


def build_plan(
    pair: ModelPair, inputs: ModelInputs, options: Options, p: float, autocast_dtype: torch.dtype | None
) -> ExecutionPlan:
    """Traces the models, and may synchronise, only the first time that it meets a kind of batch."""
    patch_size, num_prefix_tokens = _to_pair(options.patch_size), _to_pair(options.num_prefix_tokens)
    settings = TraceSettings(options.layer, options.query, patch_size, num_prefix_tokens, options.num_classes)
    models = pair.trace(inputs, settings, autocast_dtype)
    spec, row_count = models.tuned.spec, math.ceil(p * len(inputs))
    if spec.transforms_input and options.needs_statistics and (options.mean is None or options.std is None):
        raise ValueError(
            "The model changes its input before embedding it, so its data config may not describe the batch. "
            "Pass the batch's mean and std: 0 and 1 for pixels from 0 to 1."
        )
    if options.num_classes not in (None, models.num_logits):
        raise ValueError(f"num_classes is {options.num_classes}, but the model gives {models.num_logits} logits.")
    chunk_size = options.chunk_size or (_get_chunk_size(models.tuned, len(inputs)) if options.needs_gradient else None)
    chunk_count = max(1, math.ceil(row_count / (chunk_size or math.inf)))
    use_bfloat16 = (
        options.low_precision
        and inputs.images.is_cpu
        and spec.autocast_dtype is None
        and math.ceil(row_count / chunk_count) * spec.num_patches >= _MIN_LOW_PRECISION_TOKENS
        and all(handle.dtype == torch.float32 for handle in pair.handles)
        and cpu.has_fast_bf16()
    )
    dtype = torch.bfloat16 if use_bfloat16 else None
    return ExecutionPlan(models, options, row_count, options.count_patches(spec.num_patches), chunk_count, dtype)


def _get_chunk_size(runner: ModelRunner, batch_size: int) -> int:
    """The most images whose backward pass needs no more memory than a training step on the batch.

    A training step keeps no graph for the leading frozen blocks, which in a linear probe are all of them.
    """
    weights, trainable = runner.spec.weights, set(map(id, runner.call.handle.trainable))
    if not trainable <= runner.spec.weight_ids:  # a weight that the tracer did not see may be used anywhere
        return max(1, batch_size)
    first = next((index for index, weight in enumerate(weights) if id(weight.parameter) in trainable), None)
    if runner.layout is None:  # there may be no blocks, so twelfths of the weights substitute for them
        depth, frozen = 12, 12 if first is None else round(12 * first / len(weights))
    else:
        depth, frozen = runner.spec.depth, runner.spec.depth if first is None else weights[first].block
    return max(1, batch_size if frozen <= 1 else math.floor(batch_size * (depth - frozen + 0.5) / depth))


def _to_pair(value: int | tuple[int, int] | None) -> tuple[int, int] | None:
    return value if value is None or isinstance(value, tuple) else (value, value)
