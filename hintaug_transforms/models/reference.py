"""A frozen copy of the pretrained network inside a model."""

import copy
import warnings
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hintaug_transforms.models.handle import ModelHandle

_REMEDY = "Call frozen_reference(model) before applying peft, or load the pretrained model again as the reference."


def frozen_reference(model: nn.Module) -> nn.Module:
    """Return a frozen copy of the pretrained network inside `model`, for use as `HintAugment`'s reference.

    Call it after the pretrained weights are loaded and before tuning updates them. peft adapters are removed from
    the copy; a peft configuration that modifies or trains the base weights raises `ValueError`. The copy shares no
    storage with `model`, which is not modified. An augmenter moves the copy to the model's device and dtype.

    Example:
        >>> import timm, torch
        >>> from hintaug_transforms import frozen_reference
        >>> model = timm.create_model("test_vit", num_classes=5)
        >>> reference = frozen_reference(model)
        >>> any(parameter.requires_grad for parameter in reference.parameters())
        False
    """
    source = ModelHandle(model.network if isinstance(model, FrozenReference) else model, "model")
    source.refresh()
    if source.shards:
        raise ValueError("The model is sharded. Call frozen_reference(model) before fully_shard(model).")
    rng_scope = torch.random.fork_rng([source.device] if source.device.type == "cuda" else [])
    with torch.inference_mode(False), rng_scope, warnings.catch_warnings(action="ignore"):
        with _DetachOnCopyMode():
            network = copy.deepcopy(source.model)
        network = _remove_adapters(network).requires_grad_(False)
        # peft's tuner and the module that it wraps hold the same configurations. The inner module comes last.
        targets = {id(c): (c, m) for m in network.modules() for c in vars(m).get("peft_config", {}).values()}
        for target in targets.values():
            _check_peft_config(*copy.deepcopy(target))
    return FrozenReference(network, source.dtype)


class FrozenReference(nn.Module):
    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.network, self._model_dtype = network, dtype
        self.eval()

    def match_model(self, device: torch.device, dtype: torch.dtype) -> None:
        """Move to the model's `device`. Cast only if the model's `dtype` changed, to preserve a cast by the user."""
        with torch.inference_mode(False):
            if next(self.network.parameters()).device != device:
                self.network.to(device)
            if dtype != self._model_dtype:
                self.network.to(dtype)
                self._model_dtype = dtype

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.network(*args, **kwargs)


def has_adapters(model: nn.Module) -> bool:
    """Return True if `model` contains a peft layer with trainable adapter parameters."""
    layers = [module for module in model.modules() if "base_layer" in dict(module.named_children())]
    return any(p.requires_grad for layer in layers for name, p in layer.named_parameters() if "base_layer" not in name)


class _DetachOnCopyMode(TorchFunctionMode):
    """Detach non-leaf tensors, such as the weight that `weight_norm` computes, which `deepcopy` would reject."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _remove_adapters(module: nn.Module) -> nn.Module:
    """Replace each peft wrapper with the layer that it wraps, in place."""
    if vars(module).pop("_original_forward", None) is not None:
        del module.forward  # Accelerate's closure still references the source model.
    if vars(module).get("merged_adapters"):
        module.unmerge()  # type: ignore[operator]
        if module.merged_adapters:
            raise ValueError(f"Cannot unmerge {type(module).__module__} from the pretrained weights. {_REMEDY}")
    children = dict(module.named_children())
    for name in ("base_layer", "original_module"):
        if name in children:
            return _remove_adapters(children[name])
    for name, child in children.items():
        setattr(module, name, _remove_adapters(child))
    return module


def _check_peft_config(config: Any, probe: nn.Module) -> None:
    """Apply `config` to `probe`, a disposable frozen copy, and raise if a base parameter changes or is unfrozen."""
    from peft import get_peft_model

    for module in probe.modules():
        if isinstance(module, nn.Linear) and module.weight.is_floating_point():
            module.weight.data += 0.01  # Truncation and quantisation are idempotent on the unshifted weight.
            vars(module)["_peft_loraga_grad"] = module.weight.data  # Without a gradient, LoRA-GA skips its init.
    checksums = {name: parameter.sum(dtype=torch.float32) for name, parameter in probe.named_parameters()}
    config.inference_mode, config.task_type, method = False, None, type(config).__name__
    del probe.peft_config
    try:
        get_peft_model(probe, config)
    except Exception as error:  # For example, CorDA rewrites the weights from statistics that it has discarded.
        raise ValueError(f"Cannot verify that {method} preserves the pretrained weights. {_REMEDY}") from error
    for name, parameter in _remove_adapters(probe).named_parameters():
        if parameter.requires_grad or parameter.sum(dtype=torch.float32) != checksums[name]:
            action = "trains" if parameter.requires_grad else "overwrites"
            raise ValueError(f"The model's {method} {action} the pretrained parameter '{name}'. {_REMEDY}")
