"""Three ways to observe the operations of a forward pass, from the fastest to the most general."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# It is called with the function, its positional arguments, its keyword arguments and its output.
Observer = Callable[[Any, tuple[Any, ...], dict[str, Any] | None, Any], None]


@contextmanager
def observe_layers(layers: Sequence[nn.Module], observer: Observer) -> Iterator[None]:
    """Report each call of `layers` to `observer`, with the layer as the function. Other operations are not slowed."""

    def report_call(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        observer(layer, tuple(flatten_tensors((args, kwargs))[:1]), None, output)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(report_call, with_kwargs=True))
        yield


class FunctionObserverMode(TorchFunctionMode):
    """Reports each torch function call to `observer`."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self.observer = observer

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs) if kwargs else func(*args)
        self.observer(func, args, kwargs, output)
        return output


class DispatchObserverMode(TorchDispatchMode):
    """Reports each operator call to `observer`. It is slower than a function mode, and sees inside TorchScript."""

    def __init__(self, observer: Observer) -> None:
        TorchDispatchMode.__init__(self)
        self.observer = observer

    __torch_dispatch__ = FunctionObserverMode.__torch_function__


def flatten_tensors(value: Any) -> list[Tensor]:
    """The tensors in nested sequences, mappings and output objects."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif not isinstance(value, (tuple, list)):
        value = [item for item in getattr(value, "__dict__", {}).values() if isinstance(item, Tensor)]
    return [tensor for item in value for tensor in flatten_tensors(item)]
