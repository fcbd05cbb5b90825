"""The reference and the tuned model: checks that they match, and traces them once for each kind of batch."""

import inspect
from dataclasses import dataclass, replace
from itertools import combinations, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hintaug_transforms.models import weights
from hintaug_transforms.models.handle import ModelHandle, run_frozen, unwrap_model
from hintaug_transforms.models.inputs import BoundForward, Forward, ModelInputs
from hintaug_transforms.models.layout import find_layout
from hintaug_transforms.models.reference import FrozenReference, frozen_reference, has_adapters
from hintaug_transforms.models.runner import ModelRunner
from hintaug_transforms.models.tracing import ModelSpec, ModelTracer, Size
from hintaug_transforms.tensors import sample_uniform

_REFERENCE_ADVICE = (
    "Take `reference = frozen_reference(model)` once the pretrained weights are loaded and before tuning changes "
    "them, or load the pretrained model a second time."
)
_SWAPPED_ADVICE = "The arguments look swapped. The order is HintAugment(reference, model)."
_MAX_TRACES = 32  # multi-scale training needs one for each image size
_DEFAULT_PATCH_SIZE = (16, 16)  # without a reference


class TraceSettings(NamedTuple):
    layer: int | str | None
    query: int | str
    patch_size: Size | None
    num_prefix_tokens: tuple[int, int] | None  # the reference's and the model's
    num_classes: int | None


@dataclass(frozen=True, eq=False)
class TracedModels:
    """How to run both models on one kind of batch."""

    reference: ModelRunner | None
    tuned: ModelRunner
    num_logits: int
    per_image: tuple[str, ...]  # the keyword arguments that follow their images
    fingerprint: list[int] | None = None  # of the reference's weights
    are_related: bool = True

    @property
    def are_sharded(self) -> bool:
        return any(runner.call.handle.shards for runner in (self.reference, self.tuned) if runner is not None)

    def check_pretrained(self, initial_fingerprint: list[int] | None) -> None:
        """`initial_fingerprint` is that of the reference which the run began with, or None on its first call."""
        if initial_fingerprint is None and not self.are_related:
            raise ValueError(f"The reference's weights are unrelated to the model's. {_REFERENCE_ADVICE}")
        if (
            initial_fingerprint
            and self.fingerprint
            and not weights.is_same_network(self.fingerprint, initial_fingerprint)
        ):
            raise ValueError(
                "The reference's weights differ from those that this run began with: it is being trained, or was "
                f"taken from tuned weights on resuming. {_REFERENCE_ADVICE} To continue with this one, call reset()."
            )


class ModelPair:
    """Not a module, so that the augmenter's `parameters`, `state_dict`, `train` and `to` exclude both models."""

    def __init__(self, reference: nn.Module | None, model: nn.Module, forward: Forward | None) -> None:
        if not isinstance(reference, nn.Module | None):
            raise TypeError(f"reference must be an nn.Module or None, got {type(reference).__name__}.")
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, got {type(model).__name__}.")
        if not (forward is None or callable(forward)):
            raise TypeError(f"forward must be callable or None, got {type(forward).__name__}.")
        self.tuned, self.forward = ModelHandle(model, "model"), forward
        reference = None if reference is None else _isolate_reference(unwrap_model(reference), self.tuned.model)
        self._frozen = reference if isinstance(reference, FrozenReference) else None
        reference = self._frozen.network if self._frozen else reference
        self.reference = None if reference is None else ModelHandle(reference, "reference")
        self.handles = [handle for handle in (self.tuned, self.reference) if handle is not None]
        self._clear_cache()

    def _clear_cache(self) -> None:
        self._traces: dict[tuple[Any, ...], TracedModels] = {}
        self._reference_weights: list[Tensor] = []
        self._reference_version = 0

    def get_data_config(self, key: str) -> Any:
        """An entry of timm's `pretrained_cfg`, from any module of either model."""
        modules = (module for handle in self.handles for module in handle.model.modules())
        return next(filter(None, (vars(module).get("pretrained_cfg", {}).get(key) for module in modules)), None)

    def refresh(self, device: torch.device, *, rescan: bool) -> None:
        """Follow changes to the models. Pass `rescan=False` if no module or parameter has been replaced."""
        for handle in self.handles:
            if rescan and handle is self.reference and self._frozen is not None:
                self._frozen.match_model(device, self.tuned.dtype)
            if rescan and handle.refresh():
                self._clear_cache()
            if handle.device != device and not handle.shards:
                raise ValueError(f"The batch is on {device}, but the {handle.role} is on {handle.device}.")
        if self._get_reference_version() != self._reference_version:
            self._clear_cache()

    def check_is_training(self) -> None:
        if not (self.tuned.model.training or torch.is_grad_enabled()):
            raise RuntimeError(
                "HintAugment was called with the model in eval mode and gradients off, which looks like validation. "
                "Call it in training alone, or switch it off with hint_aug.eval() and on again with hint_aug.train()."
            )
        if self.forward is None and self.reference and self.reference.trainable and not self.tuned.trainable:
            raise ValueError(f"The reference has trainable weights, and the model has none. {_SWAPPED_ADVICE}")

    def trace(self, inputs: ModelInputs, settings: TraceSettings, dtype: torch.dtype | None) -> TracedModels:
        """`dtype` is the caller's autocast dtype. The result is cached."""
        device, dtype = inputs.images.device, self.tuned.wrapper_autocast_dtype or dtype
        arguments = (*inputs.kwargs, *((name, inputs.kwargs[name].shape[1:]) for name in inputs.per_image))
        # Accelerate adds its autocast by replacing the model's `forward`.
        key = (inputs.images.shape[1:], device, dtype, "forward" in vars(self.tuned.model), settings, arguments)
        if key not in self._traces:
            if len(self._traces) == _MAX_TRACES:
                del self._traces[next(iter(self._traces))]
            with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
                self._traces[key] = run_frozen(self.handles, device, lambda: self._trace(inputs, settings, dtype))
        return self._traces[key]

    def _trace(self, inputs: ModelInputs, settings: TraceSettings, dtype: torch.dtype | None) -> TracedModels:
        # Two images, since a model may squeeze a batch of one.
        images = sample_uniform(2, *inputs.images.shape[1:], generator=torch.Generator().manual_seed(0))
        call, images = BoundForward(self.tuned, self.forward or _call_model, dtype), images.to(inputs.images.device)
        per_image = self._find_per_image_arguments(call, inputs, images, settings)
        inputs = replace(inputs, per_image=per_image).replace_images(images)
        tracer, probe = ModelTracer(call, inputs), inputs[:1]
        if self.reference is None:
            spec = tracer.build_spec(settings.patch_size or _DEFAULT_PATCH_SIZE)
            key, num_logits = self._find_logits(tracer, settings)
            return TracedModels(None, ModelRunner(call, spec, None, probe.images, key), num_logits, per_image)

        spec = tracer.build_vit_spec(settings.patch_size)
        key, num_logits = self._find_logits(tracer, settings)
        reference_call, reference_spec = self._trace_reference(self.reference, inputs, settings, spec.autocast_dtype)
        layer, pretrained = _select_layer(reference_spec, spec, settings.layer), reference_spec.backbone_weights
        parameters = [] if self.reference.shards else [weight.parameter for weight in pretrained]
        self._reference_weights = [parameter for parameter in parameters if not parameter.is_inference()]
        self._reference_version = self._get_reference_version()
        reference_prefix, prefix = settings.num_prefix_tokens or (None, None)
        reference_layout = find_layout(reference_call, reference_spec, probe, layer, settings.query, reference_prefix)
        return TracedModels(
            ModelRunner(reference_call, reference_spec, reference_layout, probe.images),
            ModelRunner(call, spec, find_layout(call, spec, probe, layer, settings.query, prefix), probe.images, key),
            num_logits,
            per_image,
            weights.compute_fingerprint(pretrained),
            weights.are_related(pretrained, spec.backbone_weights),
        )

    def _find_logits(self, tracer: ModelTracer, settings: TraceSettings) -> tuple[Any, int]:
        declared = [vars(module).get(name) for module in self.tuned.modules for name in ("num_classes", "num_labels")]
        class_counts = [settings.num_classes, *declared]
        return tracer.provenance.find_logits(tracer.output, len(tracer.images), class_counts, self.forward is not None)

    def _find_per_image_arguments(
        self, call: BoundForward, inputs: ModelInputs, images: Tensor, settings: TraceSettings
    ) -> tuple[str, ...]:
        """An argument with a row for each class, such as CLIP's prompts, can match the batch size by coincidence.

        If it followed the images, the model would fail, or its number of logits would vary with the batch size.
        """
        errors = []
        for size in range(len(inputs.per_image), -1 if inputs.per_image else 0, -1):
            for names in combinations(inputs.per_image, size):
                trials = [replace(inputs, per_image=names).replace_images(x) for x in (images, images[[0, 1, 0]])]
                try:
                    if len({self._find_logits(ModelTracer(call, trial), settings)[1] for trial in trials}) == 1:
                        return names
                except (RuntimeError, ValueError, IndexError) as error:
                    errors.append(error)
        if errors:
            raise errors[0]
        return tuple(inputs.per_image)

    def _trace_reference(
        self, reference: ModelHandle, inputs: ModelInputs, settings: TraceSettings, dtype: torch.dtype | None
    ) -> tuple[BoundForward, ModelSpec]:
        """The reference may be a copy of the user's whole module, or a bare backbone that takes fewer arguments."""
        tuned_only = set(map(id, self.tuned.model.parameters())) - set(map(id, reference.model.parameters()))
        for forward in filter(None, (self.forward, _call_model, _call_with_named_arguments if inputs.kwargs else None)):
            call = BoundForward(reference, forward, dtype)
            try:
                tracer = ModelTracer(call, inputs)
            except Exception as cause:
                error = ValueError(f"Cannot run the reference on the batch: {type(cause).__name__}: {cause}")
                error.__cause__ = cause
                continue
            spec = tracer.build_vit_spec(settings.patch_size)
            is_trainable = not reference.shards and any(block < spec.depth for block in tracer.trainable_blocks)
            if not is_trainable and tuned_only.isdisjoint(id(weight.parameter) for weight in spec.backbone_weights):
                return call, spec
            error = ValueError(
                "The reference uses weights that are being tuned, through a patched forward or a hook that was "
                "copied with it. Take the reference before adding those, or load the pretrained model again."
            )
        raise error

    def _get_reference_version(self) -> int:
        """Changes when the reference is written to or trained, and reads no tensor value."""
        return sum(weight._version + (weight.grad is not None) for weight in self._reference_weights)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_traces": {}, "_reference_weights": []}


def _call_model(model: nn.Module, images: Tensor, /, **kwargs: Any) -> Any:
    return model(images, **kwargs)


def _call_with_named_arguments(model: nn.Module, images: Tensor, /, **kwargs: Any) -> Any:
    named = inspect.signature(model.forward).parameters
    return model(images, **{name: value for name, value in kwargs.items() if name in named})


def _isolate_reference(reference: nn.Module, model: nn.Module) -> nn.Module:
    """The reference, or a copy of it if it shares parameters with the model."""
    if reference is model:
        raise ValueError(f"The reference is the model itself, so their attention can never differ. {_REFERENCE_ADVICE}")
    if isinstance(model, FrozenReference) or (has_adapters(reference) and not has_adapters(model)):
        raise ValueError(f"The model is a frozen reference, or only the reference has adapters. {_SWAPPED_ADVICE}")
    tuned, parameters = set(map(id, model.parameters())), dict(reference.named_parameters())
    trainable = [name for name, parameter in parameters.items() if id(parameter) in tuned and parameter.requires_grad]
    # Trainable parameters after the last frozen one are a head, which the reference's pass never reaches.
    head = list(takewhile(trainable.__contains__, reversed(parameters)))
    if trainable and (len(head) < len(trainable) or 2 * len(head) > len(parameters)):
        raise ValueError(f"The reference shares the trainable '{trainable[0]}' with the model. {_REFERENCE_ADVICE}")
    return reference if tuned.isdisjoint(map(id, parameters.values())) else frozen_reference(reference)


def _select_layer(reference: ModelSpec, tuned: ModelSpec, layer: int | str | None) -> int:
    """The index of the block to read. Raises ValueError if the models' score maps are not comparable there."""
    if (reference.grid_size, reference.patch_size) != (tuned.grid_size, tuned.patch_size):
        raise ValueError(
            f"The two models have different patch grids: {reference.grid_size} patches of {reference.patch_size} "
            f"pixels in the reference, {tuned.grid_size} of {tuned.patch_size} in the model."
        )
    # Block 1 is the first that every tuning method affects.
    index = tuned.depth // 3 if layer is None else min(1, tuned.depth - 1) if layer == "early" else int(layer)
    depth = min(reference.depth, tuned.depth)
    if not -depth <= index < depth:
        raise ValueError(
            f"layer is {index}, but the reference has {reference.depth} blocks and the model {tuned.depth}."
        )
    index %= depth
    if reference.shapes[index][0] != tuned.shapes[index][0]:
        raise ValueError(
            f"The reference has {reference.shapes[index][0]} attention heads and the model {tuned.shapes[index][0]}. "
            "The reference must be the network that the model started from."
        )
    return index
