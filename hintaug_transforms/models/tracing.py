"""Derives a model's patches, blocks and weights from one forward pass on synthetic images."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from hintaug_transforms.models.attention import Attention, AttentionMode, Convolution
from hintaug_transforms.models.handle import get_autocast_dtype
from hintaug_transforms.models.inputs import BoundForward, ModelInputs
from hintaug_transforms.models.logits import Provenance
from hintaug_transforms.models.weights import WeightSample

Size = tuple[int, int]

_WITHOUT_DETECTOR = "HintAugment(None, model) augments any image model, without the detector."


@dataclass(frozen=True)
class ModelSpec:
    patch_size: Size
    grid_size: Size
    shapes: list[tuple[int, ...]]  # for each block: heads, tokens, tokens
    attention_modules: list[nn.Module | None]  # for each block, a module that runs no other block's attention
    width: int
    autocast_dtype: torch.dtype | None  # of the attention: Accelerate applies autocast inside the model
    transforms_input: bool  # the model changes pixel values before it embeds them
    weights: list[WeightSample]  # in order of first use

    @property
    def depth(self) -> int:
        return len(self.shapes)

    @property
    def num_patches(self) -> int:
        return self.grid_size[0] * self.grid_size[1]

    @cached_property
    def weight_ids(self) -> set[int]:
        return {id(weight.parameter) for weight in self.weights}

    @property
    def backbone_weights(self) -> list[WeightSample]:
        """The weights that some attention depends on."""
        return [weight for weight in self.weights if weight.block < self.depth]


class ModelTracer(AttentionMode):
    """Runs the model on construction, without changing its result."""

    def __init__(self, call: BoundForward, inputs: ModelInputs) -> None:
        super().__init__([])
        self.images, self.autocast_dtype = inputs.images, call.autocast_dtype
        self.name = f"The {call.handle.role} ({type(call.handle.model).__name__})"
        self.provenance = Provenance(inputs.images)
        self.attention_shapes: list[tuple[int, ...]] = []
        self.attention_modules: list[nn.Module | None] = []
        self.stem: tuple[Convolution, Tensor] | None = None
        self.weights: dict[int, WeightSample] = {}
        self.trainable_blocks: set[int] = set()  # blocks that used a tensor which still requires a gradient
        with self:
            self.output = call(inputs)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        items = (*args, *(kwargs or {}).values())
        items = tuple(item for group in items for item in (group if isinstance(group, (list, tuple)) else (group,)))
        tensors, block = [item for item in items if isinstance(item, Tensor)], self.block
        name = getattr(func, "__name__", "")
        output = super().__torch_function__(func, types, args, kwargs)
        self.provenance.record_call(name, tensors, output)
        # Recording starts at the patch embedding, since a text tower may run before it.
        for tensor in tensors if self.provenance.width and name != "__get__" else ():
            if type(tensor) is nn.Parameter and id(tensor) not in self.weights:
                self.weights[id(tensor)] = WeightSample.from_parameter(tensor, block)
            if tensor.requires_grad and tensor not in self.provenance.kinds:
                self.trainable_blocks.add(block)
        return output

    def is_block(self, shape: tuple[int, ...], queries: Tensor) -> bool:
        return len(shape) == 4 and shape[2] == shape[3] and queries in self.provenance.kinds

    def on_attention(self, attention: Attention, run: Callable[[], Tensor]) -> Tensor:
        self.attention_shapes.append(attention.shape)
        self.attention_modules.append(_get_running_module())
        self.autocast_dtype = get_autocast_dtype(self.images.device)
        return run()

    def on_convolution(self, convolution: Convolution, output: Tensor) -> Tensor:
        self.stem = self.stem or (convolution, output)
        return output

    def build_spec(self, patch_size: Size, grid_size: Size | None = None) -> ModelSpec:
        """The spec of any image model. The default grid covers the whole image."""
        (height, width), modules = self.images.shape[2:], self.attention_modules
        stem_input = self.images if self.stem is None else self.stem[0].input[..., :height, :width]
        is_comparable = stem_input.shape == self.images.shape
        return ModelSpec(
            patch_size=patch_size,
            grid_size=grid_size or (math.ceil(height / patch_size[0]), math.ceil(width / patch_size[1])),
            shapes=[shape[1:] for shape in self.attention_shapes],
            attention_modules=[
                m if m is not None and sum(map(modules.count, m.modules())) == 1 else None for m in modules
            ],
            width=self.provenance.width,
            autocast_dtype=self.autocast_dtype,
            transforms_input=is_comparable and not torch.allclose(stem_input.float(), self.images.float(), atol=0.01),
            weights=list(self.weights.values()),
        )

    def build_vit_spec(self, patch_size: Size | None) -> ModelSpec:
        """The spec of a ViT whose attention the detector can read."""
        if not self.attention_shapes:
            raise ValueError(
                f"{self.name} made no readable self-attention call. The detector needs a vision transformer, not a "
                f"CNN, and a transformers model needs attn_implementation 'sdpa' or 'eager'. {_WITHOUT_DETECTOR}"
            )
        spec = self.build_spec(*self._find_patches(patch_size))
        if any(count != len(self.images) or tokens < spec.num_patches for count, _, tokens, _ in self.attention_shapes):
            raise ValueError(
                f"{self.name} attends to fewer tokens than its {spec.num_patches} patches. The detector needs global "
                "attention in every block, not windows (Swin), pooling, or tokens that are merged, or shuffled and "
                f"dropped (ViTMAE). {_WITHOUT_DETECTOR}"
            )
        return spec

    def _find_patches(self, patch_size: Size | None) -> tuple[Size, Size | None]:
        """The patch size, and the grid size if a convolution defines it."""
        if self.stem is not None and _takes_whole_image(self.stem[0], self.images):
            convolution, (rows, columns) = self.stem[0], self.stem[1].shape[2:]
            kernel_size = (convolution.weight.shape[2], convolution.weight.shape[3])
            if convolution.has_disjoint_windows:
                if patch_size not in (None, kernel_size):
                    raise ValueError(f"{self.name} has patches of {kernel_size}, but patch_size is {patch_size}.")
                return kernel_size, (rows, columns)
            if rows * columns <= self.attention_shapes[0][2] and self.attention_shapes[0][0] == len(self.images):
                raise ValueError(
                    f"{self.name} has patches that overlap or are shifted: kernel size {kernel_size}, stride "
                    f"{convolution.stride} and padding {convolution.padding}. {_WITHOUT_DETECTOR}"
                )
        if patch_size is None:
            raise ValueError(
                f"{self.name} does not start with a convolution that splits the {tuple(self.images.shape[2:])} image "
                "into patches. If it resizes its input, resize the batch instead. If it embeds patches another way, "
                f"pass patch_size. {_WITHOUT_DETECTOR}"
            )
        return patch_size, None


def _takes_whole_image(convolution: Convolution, images: Tensor) -> bool:
    """Whether the convolution's input has the size of `images`, apart from padding to whole patches."""
    sides = zip(images.shape[2:], convolution.input.shape[2:], convolution.weight.shape[2:], strict=True)
    is_whole = all(padded in (side, side + -side % patch) for side, padded, patch in sides)
    return is_whole and images.shape[1] == convolution.weight.shape[1]


def _get_running_module() -> nn.Module | None:
    """The innermost module on the call stack whose hooks would fire."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not nn.Module._call_impl.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]
