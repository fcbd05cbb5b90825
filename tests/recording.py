"""A CPU substitute for a CUDA graph: it records operators with the storage that they access, and skips Python."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

VALUE_READS = {"_local_scalar_dense", "nonzero", "masked_select", "unique_dim", "_unique2", "equal"}


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_boolean_index = func is torch.ops.aten.index.Tensor and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if func.overloadpacket.__name__ in VALUE_READS or is_boolean_index:
            raise RuntimeError(f"{func} is a synchronizing operation")
        output = func(*args, **(kwargs or {}))
        # An alias keeps the storage of this moment, as a graph keeps the address.
        self.calls.append((func, *tree_map_only(Tensor, lambda tensor: tensor.data, (args, kwargs or {}, output))))
        return output

    def describe_calls(self):
        """Each operator, with the shapes and dtypes of its tensors and the values of its other arguments."""
        return [tree_map_only(Tensor, lambda tensor: (tensor.shape, tensor.dtype), call) for call in self.calls]

    def replay(self):
        for func, args, kwargs, output in self.calls:
            if not func.is_view:
                for target, value in zip(tree_leaves(output), tree_leaves(func(*args, **kwargs)), strict=True):
                    if isinstance(target, Tensor):
                        target.copy_(value)


class RecordingBackend:
    """Has the interface of `graphs.CudaBackend`."""

    def __init__(self, device):
        pass

    @staticmethod
    def find_obstacle(device):
        return None

    def run_without_sync(self, function):
        with Recording():
            return function()

    def capture(self, function):
        with Recording() as recording:
            return recording.replay, function()

    def read_async(self, flag):
        return lambda: bool(flag)
