"""Runs the user's models in eval mode with frozen weights, and restores them and the thread's state afterwards."""

import sys
from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

T = TypeVar("T")

_UNSUPPORTED_WRAPPERS = {
    "FullyShardedDataParallel": "FSDP1 is not supported. Shard the model with FSDP2's fully_shard instead.",
    "DeepSpeedEngine": "DeepSpeed is not supported. Use DDP or FSDP2 instead.",
}


def unwrap_model(model: nn.Module) -> nn.Module:
    """The model inside DDP, Fabric and `torch.compile`. DDP and Fabric do not allow a second backward pass."""
    while True:
        if isinstance(model, (DataParallel, DistributedDataParallel)) or "_FabricModule" in get_class_names(model):
            model = model.module  # type: ignore[assignment]
        elif "_orig_mod" in dict(model.named_children()):
            model = model.get_submodule("_orig_mod")
        else:
            return model


def get_class_names(module: nn.Module) -> set[str]:
    """Identifies other libraries' modules without importing those libraries."""
    return {cls.__name__ for cls in type(module).__mro__}


def get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def set_autocast(device: torch.device, dtype: torch.dtype | None) -> None:
    """Unlike `torch.autocast`, this has no nesting count that an interrupt could corrupt."""
    torch.set_autocast_enabled(device.type, dtype is not None)
    if dtype is not None:
        torch.set_autocast_dtype(device.type, dtype)


def count_function_modes() -> int:
    return torch._C._len_torch_function_stack()  # the stack has no public interface


def pop_function_modes(remaining_count: int) -> None:
    while count_function_modes() > remaining_count:
        torch._C._pop_torch_function_stack()


class ModelHandle:
    """An unwrapped model, and what `run_frozen` must change in it. `cleanups` holds the callbacks that restore it."""

    def __init__(self, model: nn.Module, role: str) -> None:
        self.model, self.role = unwrap_model(model), role
        self.modules: list[nn.Module] = []
        self.cleanups: list[Callable[[], object]] = []
        self.wrapper_autocast_dtype: torch.dtype | None = None  # Fabric applies autocast in its wrapper
        if "_FabricModule" in get_class_names(model):
            with vars(model)["_strategy"].precision.forward_context():
                self.wrapper_autocast_dtype = get_autocast_dtype(next(model.parameters()).device)
        self._children: list[Any] | None = None
        self._types: list[type] = []

    def refresh(self) -> bool:
        """Rescan the model. Returns True if a module has been replaced since the last scan."""
        # modules() and parameters() take milliseconds, so an unchanged model is scanned through its dicts.
        has_same_types = self._types == list(map(type, self.modules))
        is_unchanged = has_same_types and self._children == _chain_values(self.modules, "_modules")
        modules = self.modules if is_unchanged else list(self.model.modules())
        parameters = [parameter for parameter in _chain_values(modules, "_parameters") if parameter is not None]
        if not parameters:
            raise ValueError(f"The {self.role} ({type(self.model).__name__}) has no parameters.")
        self.trainable = [parameter for parameter in parameters if parameter.requires_grad]
        stem = next((parameter for parameter in parameters if parameter.ndim == 4), parameters[0])
        self.dtype, self.device = stem.dtype, stem.device
        if is_unchanged:
            return False
        self._check_supported(modules, parameters)
        # The import is slow, and a sharded model implies that it has already happened.
        fsdp = sys.modules.get("torch.distributed.fsdp")
        self.shards: list[Any] = [m for m in modules if isinstance(m, fsdp.FSDPModule)] if fsdp else []
        self._checkpointing_layers = [m for m in modules if "GradientCheckpointingLayer" in get_class_names(m)]
        self._four_bit_layers = [m for m in modules if "Linear4bit" in get_class_names(m)]
        self._attention_layers = [m for m in modules if isinstance(m, nn.MultiheadAttention)]
        self.modules, self._types = modules, list(map(type, modules))
        self._children = _chain_values(modules, "_modules")
        return True

    def _check_supported(self, modules: list[nn.Module], parameters: list[nn.Parameter]) -> None:
        names = set().union(*map(get_class_names, modules))
        names |= {"DeepSpeedEngine" for parameter in parameters if hasattr(parameter, "ds_id")}  # ZeRO-3
        for name in names & set(_UNSUPPORTED_WRAPPERS):
            raise ValueError(_UNSUPPORTED_WRAPPERS[name])
        if any(parameter.is_meta for parameter in parameters):
            raise ValueError(
                f"The {self.role} has parameters on meta: they are offloaded, as by a device_map, or not loaded "
                "yet. HintAugment needs all of them on the batch's device."
            )

    def freeze(self) -> None:
        # transformers checkpoints a layer only in train mode. Dropout is in the layer's children, which are switched.
        excluded = {m for m in self._checkpointing_layers if m.gradient_checkpointing}
        # In eval mode, a 4-bit layer on a CPU repacks its weights into a format that has no backward.
        excluded.update(self._four_bit_layers)
        to_train = [vars(m) for m in self._four_bit_layers if not m.training]
        # Users override eval() to merge weights, and setattr takes milliseconds for a model.
        to_eval = [m.__dict__ for m in self.modules if m.training and m not in excluded]
        # FSDP configures its gradient reduction from requires_grad, so sharded weights keep the flag.
        trainable = [] if self.shards else self.trainable

        def set_frozen(is_frozen: bool) -> None:
            for attributes in to_eval:
                attributes["training"] = not is_frozen
            for attributes in to_train:
                attributes["training"] = is_frozen
            for parameter in trainable:
                parameter.requires_grad = not is_frozen

        self.cleanups += [lambda: set_frozen(False), *(shard.reshard for shard in self.shards)]
        set_frozen(True)
        for attention in self._attention_layers:
            # peft merges LoRA into these weights for each pass, and unmerges it with a rounding error.
            if hasattr(attention.out_proj, "base_layer"):
                self._replace_parameter(attention, "in_proj_weight")
                self._replace_parameter(attention.get_submodule("out_proj.base_layer"), "weight")

    def _replace_parameter(self, module: nn.Module, name: str) -> None:
        original = module.get_parameter(name)
        self.cleanups.append(lambda: setattr(module, name, original))
        setattr(module, name, nn.Parameter(original.detach().clone(), requires_grad=False))


def _chain_values(modules: list[nn.Module], name: str) -> list[Any]:
    """The values of every module's dict `name`, without a Python loop."""
    return list(chain.from_iterable(map(methodcaller("values"), filter(None, map(attrgetter(name), modules)))))


def run_frozen(handles: Sequence[ModelHandle], device: torch.device, function: Callable[[], T]) -> T:
    """Call `function` with the models frozen and uncompiled, and with gradients, inference mode and autocast off.

    This is not a context manager, since an interrupt can occur between a `with` block and its exit. The cleanup is
    idempotent, so it restarts if it is interrupted.
    """
    grad_enabled, mode_count = torch.is_grad_enabled(), count_function_modes()
    autocast_enabled, autocast_dtype = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
    stances: list[Any] = []

    def restore_state() -> None:
        pop_function_modes(mode_count)
        for handle in handles:
            for cleanup in reversed(handle.cleanups):
                cleanup()
            handle.cleanups.clear()
        for stance in stances:
            stance.__exit__(None, None, None)
        torch.set_grad_enabled(grad_enabled)
        torch.set_autocast_enabled(device.type, autocast_enabled)
        torch.set_autocast_dtype(device.type, autocast_dtype)
        if handles:
            torch.clear_autocast_cache()  # cached weights have no grad_fn; reusing them drops parameter gradients

    try:
        with torch.inference_mode(False):
            torch.set_grad_enabled(False)
            set_autocast(device, None)
            if handles:
                # Compiled code hides its attention, and would be recompiled for eval mode.
                stances.append(torch.compiler.set_stance("force_eager"))
                torch.clear_autocast_cache()  # a CUDA graph must record each cast, not the address of a cached one
            for handle in handles:
                handle.freeze()
            result = function()
        restore_state()
        return result
    except BaseException:
        restore_state()
        raise
