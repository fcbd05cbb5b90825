"""The paper's three parameter-efficient tuning methods and full tuning, for a ViT with a module named `head`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn


class Adapter(nn.Module):
    """A bottleneck with a skip connection, which starts near the identity."""

    def __init__(self, width: int, bottleneck: int) -> None:
        super().__init__()
        self.down = nn.Linear(width, bottleneck)
        self.up = nn.Linear(bottleneck, width)
        for layer in (self.down, self.up):
            nn.init.trunc_normal_(layer.weight, std=0.01, a=-0.02, b=0.02)
            nn.init.zeros_(layer.bias)

    def forward(self, tokens: Tensor) -> Tensor:
        residual: Tensor = self.up(nn.functional.gelu(self.down(tokens)))
        return tokens + residual


class PromptedBlock(nn.Module):
    """Runs a block with its own prompts after the first token, and discards their outputs."""

    def __init__(self, block: nn.Module, prompts: Tensor) -> None:
        super().__init__()
        self.block = block
        self.prompts = nn.Parameter(prompts)

    def forward(self, tokens: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        prompts = self.prompts.expand(len(tokens), -1, -1)
        tokens = self.block(torch.cat([tokens[:, :1], prompts, tokens[:, 1:]], dim=1), *args, **kwargs)
        return torch.cat([tokens[:, :1], tokens[:, 1 + len(self.prompts) :]], dim=1)


def apply_lora(vit: nn.Module, rank: int = 8) -> nn.Module:
    """LoRA (Hu et al., 2021) on the attention's queries, keys and values."""
    targets = r".*\.(qkv|[qkv]_proj|query|key|value)"
    return get_peft_model(vit, LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, modules_to_save=["head"]))


def apply_adapter(vit: nn.Module, bottleneck: int = 8) -> nn.Module:
    """Adapters (Houlsby et al., 2019): one after each sub-layer, trained with the layer norms."""
    _freeze_backbone(vit)
    for block in _find_blocks(vit):
        width = _get_width(block)
        # The last two layers with out_features == width are the output projections of the attention and the MLP.
        for name in [name for name, m in block.named_modules() if getattr(m, "out_features", None) == width][-2:]:
            block.set_submodule(name, nn.Sequential(block.get_submodule(name), Adapter(width, bottleneck)))
    for module in vit.modules():
        if isinstance(module, nn.LayerNorm):
            module.requires_grad_(True)
    return vit


def apply_vpt(vit: nn.Module, num_prompts: int = 8) -> nn.Module:
    """Deep visual prompt tuning (Jia et al., 2022): new prompts at the input of every block."""
    _freeze_backbone(vit)
    embedding = next(module for module in vit.modules() if isinstance(module, nn.Conv2d))
    bound = math.sqrt(6 / (embedding.weight[0].numel() + embedding.out_channels))
    for index, block in enumerate(blocks := _find_blocks(vit)):
        blocks[index] = PromptedBlock(block, torch.empty(num_prompts, _get_width(block)).uniform_(-bound, bound))
    return vit


def apply_full_tuning(vit: nn.Module) -> nn.Module:
    return vit.requires_grad_(True)


def _find_blocks(vit: nn.Module) -> nn.Sequential | nn.ModuleList:
    """Return the container of same-type modules that has the most parameters."""
    lists = [module for module in vit.modules() if isinstance(module, (nn.Sequential, nn.ModuleList))]
    lists = [modules for modules in lists if len({type(module) for module in modules}) == 1]
    return max(lists, key=lambda modules: sum(parameter.numel() for parameter in modules.parameters()))


def _get_width(block: nn.Module) -> int:
    return next(module.in_features for module in block.modules() if isinstance(module, nn.Linear))


def _freeze_backbone(vit: nn.Module) -> None:
    vit.requires_grad_(False).get_submodule("head").requires_grad_(True)


TUNINGS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "lora": apply_lora,
    "adapter": apply_adapter,
    "vpt": apply_vpt,
    "full": apply_full_tuning,
}
