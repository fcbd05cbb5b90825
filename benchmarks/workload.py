"""One setting to time: the models, a batch and the jobs that run on them. The weights are random."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import timm
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchvision.models import VisionTransformer

from benchmarks.measure import DEVICE, Job, has_fast_bf16
from benchmarks.plain import PlainHintAug, get_logits
from benchmarks.tuning import TUNINGS
from hintaug_transforms import HintAugment, graphs
from hintaug_transforms.models import cpu

# The width and the patch size. The narrow model's arithmetic is nearly free, so it measures the host's overhead.
SHAPES = {"narrow": (32, 8), "tiny": (192, 16), "small": (384, 16), "base": (768, 16)}
CHOICES = {
    "model": tuple(SHAPES),
    "library": ("timm", "torchvision", "transformers"),
    "tuning": tuple(TUNINGS),
    "interface": ("call", "forward", "inputs", "as_transform", "inspect"),
    "precision": ("fp32", "bf16"),
    "kernels": ("same", "unfused", "shipped"),
}


@dataclass(frozen=True)
class Setting:
    """`kernels` says what runs on a CPU.

    With "same", the augmenter uses the precision and the kernels of plain and the training step. "unfused" is the
    same, with timm's fused attention off for all. With "shipped", the augmenter selects its own, as it does for users.
    """

    model: str = "small"
    batch: int = 16
    size: int = 224
    classes: int = 100
    library: str = "timm"
    tuning: str = "lora"
    interface: str = "call"
    precision: str = "fp32"
    kernels: str = "same"

    @classmethod
    def get_default(cls, device: torch.device) -> "Setting":
        return cls(batch=32 if device.type == "cuda" else 16, precision="bf16" if has_fast_bf16(device) else "fp32")

    def __str__(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in dataclasses.asdict(self).items())


HOST_BOUND = Setting(model="narrow", size=32)


@contextmanager
def select_kernels(setting: Setting) -> Iterator[None]:
    with ExitStack() as stack:
        # Unlike cuda_graph=True, this runs a setting that cannot be captured eagerly, and the table says so.
        stack.enter_context(patch.object(graphs, "REPLAY_BY_DEFAULT", DEVICE.type == "cuda"))
        for name in () if setting.kernels == "shipped" else ("has_slow_mkl", "has_slow_attention", "has_fast_bf16"):
            stack.enter_context(patch.object(cpu, name, lambda *_: False))
        yield


def build_models(setting: Setting) -> tuple[nn.Module, nn.Module]:
    (width, patch_size), size, classes = SHAPES[setting.model], setting.size, setting.classes
    heads = max(2, width // 64)
    vit: Any
    if setting.library == "timm":
        shape: dict[str, Any] = {"embed_dim": width, "num_heads": heads, "patch_size": patch_size}
        vit = timm.create_model("vit_small_patch16_224", img_size=size, num_classes=classes, **shape)
        for block in vit.blocks:
            block.attn.fused_attn = setting.kernels != "unfused"
        return copy.deepcopy(vit), TUNINGS[setting.tuning](vit)
    if setting.tuning != "lora" or setting.kernels == "unfused":
        raise ValueError(f"Here, a {setting.library} model is tuned with lora and keeps its fused attention.")
    if setting.library == "torchvision":
        vit = VisionTransformer(size, patch_size, 12, heads, width, 4 * width, num_classes=classes)
        nn.init.normal_(vit.heads.head.weight, std=0.02)
        config = LoraConfig(target_modules=["mlp.0"], modules_to_save=["head"])
    else:
        from transformers import ViTConfig, ViTForImageClassification

        shape = {"hidden_size": width, "num_attention_heads": heads, "patch_size": patch_size, "num_labels": classes}
        vit = ViTForImageClassification(ViTConfig(image_size=size, intermediate_size=4 * width, **shape))
        config = LoraConfig(target_modules=r".*\.(q_proj|v_proj|query|value)", modules_to_save=["classifier"])
    return copy.deepcopy(vit), get_peft_model(vit, config)


def _forward(model: nn.Module, images: Tensor, shift: Tensor | float = 0.0) -> Tensor:
    return get_logits(model(images)) + shift


class Workload:
    def __init__(self, setting: Setting, device: torch.device) -> None:
        torch.manual_seed(0)
        self.setting, self.device = setting, device
        with device:
            self.reference, self.model = build_models(setting)
        self.batch = torch.rand(setting.batch, 3, setting.size, setting.size, device=device) * 2 - 1
        # The labels are the model's predictions, as late in training, so that every image is perturbed.
        with torch.no_grad():
            self.labels = get_logits(self.model(self.batch)).argmax(dim=1)
        self.plain = PlainHintAug(self.reference, self.model, setting.classes, SHAPES[setting.model][1])
        forward = _forward if setting.interface in ("forward", "inputs") else None
        self.paper = HintAugment.paper(self.reference, self.model, forward=forward, mean=0.5, std=0.5)
        self.default = HintAugment(self.reference, self.model, forward=forward)
        self.eager = HintAugment(self.reference, self.model, forward=forward, cuda_graph=False)
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], lr=1e-6)

    def get_jobs(self) -> dict[str, Job]:
        inspects = self.setting.interface == "inspect"
        default = self.bind_job(self._wrap_interface(self.default))
        augment = self.bind_job(self.default) if inspects else default
        eager = self.bind_job(self.eager if inspects else self._wrap_interface(self.eager))
        return {
            "plain": self.bind_job(self.plain.inspect if inspects else self.plain),
            "paper": self.bind_job(self._wrap_interface(self.paper)),
            "default": default,
            "training step": lambda: self.run_step(self.batch),
            "training step with default": lambda: self.run_step(augment()),
        } | ({"training step with eager default": lambda: self.run_step(eager())} if self.device.type == "cuda" else {})

    def bind_job(self, augment: Callable[[Tensor, Tensor], Any]) -> Callable[[], Any]:
        def run() -> Any:
            with self.create_autocast():
                return augment(self.batch, self.labels)

        return run

    def run_step(self, batch: Tensor) -> None:
        with self.create_autocast():
            loss = cross_entropy(get_logits(self.model(batch)), self.labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def create_autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.setting.precision == "bf16")

    def _wrap_interface(self, hint_aug: HintAugment) -> Callable[[Tensor, Tensor], Any]:
        transform = hint_aug.as_transform()
        interfaces: dict[str, Callable[[Tensor, Tensor], Any]] = {
            "inputs": partial(hint_aug, shift=self.batch.new_zeros(len(self.batch), 1)),
            "as_transform": lambda batch, labels: transform({"image": batch, "label": labels})["image"],
            "inspect": hint_aug.inspect,
        }
        return interfaces.get(self.setting.interface, hint_aug)
