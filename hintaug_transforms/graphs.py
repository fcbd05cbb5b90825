"""Capture, replay and invalidation of CUDA graphs, for any function from tensors to tensors."""

import gc
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hintaug_transforms.snapshot import SCALAR_TYPES, Snapshot

# The first output must be deterministic, since it is what a replay and an eager call are compared by.
Function = Callable[..., Sequence[Tensor]]

# What cuda_graph=None means. Set it to True once tests/test_graphs.py has passed on a CUDA device.
REPLAY_BY_DEFAULT = False
MAX_GRAPHS = 8
# A graph that has been used within this many calls is not evicted, and lasting this long resets the capture delay.
RETENTION_CALLS = 64
# A graph is compared with an eager call after 16, 64, 256 and 1,024 replays, and then after every 1,024.
FIRST_CHECK, MAX_CHECK_INTERVAL = 16, 1024


class CudaBackend:
    """All CUDA-specific calls. The graphs of one backend share a stream and a memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    @staticmethod
    def find_obstacle(device: torch.device) -> str | None:
        if device.type != "cuda":
            return f"the batch is on {device}, not on a CUDA device"
        return "another graph is being captured" if torch.cuda.is_current_stream_capturing() else None

    def run_without_sync(self, function: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        """Raises RuntimeError if `function` synchronises, which would leave a capture in an invalid state."""
        previous_mode = torch.cuda.get_sync_debug_mode()
        try:
            with warnings.catch_warnings(action="ignore"):  # it announces itself as a prototype
                torch.cuda.set_sync_debug_mode("error")
            return function()
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)

    def capture(self, function: Callable[[], Sequence[Tensor]]) -> tuple[Callable[[], None], Sequence[Tensor]]:
        """Returns the replay function and the static outputs."""
        graph, gc_enabled = torch.cuda.CUDAGraph(), gc.isenabled()
        with torch.cuda.stream(self._stream):
            reserved_bytes = torch.cuda.memory_reserved()
            # The default mode fails if a DataLoader's pin-memory thread allocates during the capture.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                gc.disable()  # collecting another graph would invalidate the capture
                outputs = function()
            finally:
                if gc_enabled:
                    gc.enable()
                graph.capture_end()
            # The training step cannot use the graph's memory, and may still have to allocate optimiser state.
            if torch.cuda.memory_reserved() - reserved_bytes > torch.cuda.mem_get_info()[0]:
                raise RuntimeError("its graph would leave too little free device memory")
        return graph.replay, outputs

    def read_async(self, flag: Tensor) -> Callable[[], bool | None]:
        """Returns a function that gives the value of `flag`, or None until the device has computed it."""
        host_flag, event = flag.to("cpu", non_blocking=True), torch.cuda.current_stream(flag.device).record_event()
        return lambda: bool(host_flag) if event.query() else None


@dataclass
class _Graph:
    replay: Callable[[], None]
    outputs: Sequence[Tensor]
    inputs: list[Tensor]
    last_call: int
    replay_count: int = 0
    next_check: int = FIRST_CHECK

    def run(self, arguments: Sequence[Any]) -> list[Tensor]:
        torch._foreach_copy_(self.inputs, [argument for argument in arguments if isinstance(argument, Tensor)])
        self.replay()
        return [output.clone() for output in self.outputs]  # the next replay of any graph may overwrite them


class GraphCache:
    """Runs a function eagerly or as a graph, with the same result.

    A key is captured on its second call, if the objects that the function reads are unchanged since the first. Each
    change to them discards all graphs and doubles the number of eager calls before the next capture.
    """

    # Without a __dict__, a Snapshot of a module that holds the cache does not include the cache's counters.
    __slots__ = (
        "_backend", "_call_count", "_delay", "_failure", "_graphs", "_pending_checks", "_seen_keys", "_snapshot",
        "_snapshot_call", "status",
    )  # fmt: skip

    def __init__(self) -> None:
        self._call_count, self._snapshot_call, self._delay = 0, 0, 0
        self._snapshot: Snapshot | None = None
        self._failure: str | None = None
        self._pending_checks: list[Callable[[], bool | None]] = []
        self.status = "eager: no call yet"
        self._discard_graphs()

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphCache, ()

    def _discard_graphs(self) -> None:
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen_keys: dict[Hashable, int] = {}
        self._backend: CudaBackend | None = None

    def validate(self) -> bool:
        """Call this before each `run`. Returns True if the watched objects are known to be unchanged."""
        self._call_count += 1
        if self._snapshot is not None and not self._snapshot.is_current():
            was_stable = self._call_count - self._snapshot_call > RETENTION_CALLS
            self._delay = 0 if was_stable else max(1, 2 * self._delay)
            self._snapshot, self._snapshot_call = None, self._call_count + self._delay
            self._discard_graphs()
        return self._snapshot is not None

    def run(
        self,
        function: Function,
        arguments: Sequence[Any],
        *,
        key: Hashable,
        watched: Sequence[Any],
        obstacle: str | None,
        strict: bool,
    ) -> Sequence[Tensor]:
        """`function(*arguments)`, which must depend only on those, on `key` and on the `watched` objects.

        `obstacle` is the caller's reason not to replay. With `strict`, any such reason raises RuntimeError.
        """
        self._collect_checks()
        obstacle = obstacle or self._failure or _find_obstacle(arguments)
        if obstacle is None and self._snapshot is None and self._call_count >= self._snapshot_call:
            self._snapshot, self._snapshot_call = Snapshot(watched), self._call_count
        if obstacle is None and self._snapshot is not None and self._snapshot.has_hooks:
            obstacle = "a module has hooks, which a replay would not call"
        if obstacle is None and self._snapshot is not None:
            key = (key, *((a.shape, a.stride(), a.dtype) if isinstance(a, Tensor) else repr(a) for a in arguments))
            if key in self._graphs or self._try_capture(key, function, arguments):
                return self._replay(self._graphs[key], function, arguments)
            obstacle = self._failure
        if obstacle is not None and strict:
            raise RuntimeError(f"cuda_graph is True, but {obstacle}. Pass cuda_graph=False to run eagerly.")
        self.status = f"eager: {obstacle or 'the input shape is new, or a model has changed recently'}"
        return function(*arguments)

    def _try_capture(self, key: Hashable, function: Function, arguments: Sequence[Any]) -> bool:
        oldest_call = self._call_count - RETENTION_CALLS
        is_repeated = key in self._seen_keys
        self._seen_keys = {k: call for k, call in self._seen_keys.items() if call > oldest_call}
        self._seen_keys[key] = self._call_count
        if is_repeated and len(self._graphs) == MAX_GRAPHS:
            oldest_key = min(self._graphs, key=lambda k: self._graphs[k].last_call)
            if self._graphs[oldest_key].last_call <= oldest_call:
                del self._graphs[oldest_key]
        if not is_repeated or len(self._graphs) == MAX_GRAPHS:
            return False
        static = [argument.clone() if isinstance(argument, Tensor) else argument for argument in arguments]
        inputs = [argument for argument in static if isinstance(argument, Tensor)]
        backend = self._backend = self._backend or CudaBackend(inputs[0].device)
        try:
            expected = backend.run_without_sync(lambda: function(*static))[0]
            graph = _Graph(*backend.capture(lambda: function(*static)), inputs, self._call_count)
        except RuntimeError as error:
            self._disable(f"the call cannot be captured ({str(error).splitlines()[0]})")
            return False
        if _are_close(graph.run(arguments)[0], expected):
            self._graphs[key] = graph
        else:
            self._disable("a replay differed from the eager result at capture")
        return key in self._graphs

    def _replay(self, graph: _Graph, function: Function, arguments: Sequence[Any]) -> Sequence[Tensor]:
        self.status, graph.last_call, graph.replay_count = "replay", self._call_count, graph.replay_count + 1
        outputs: Sequence[Tensor] = graph.run(arguments)
        if graph.replay_count >= graph.next_check and self._backend is not None:
            graph.next_check += min(3 * graph.next_check, MAX_CHECK_INTERVAL)
            replayed, outputs = outputs[0], function(*arguments)
            self._pending_checks.append(self._backend.read_async(_are_close(replayed, outputs[0])))
        return outputs

    def _collect_checks(self) -> None:
        while self._pending_checks and (is_close := self._pending_checks[0]()) is not None:
            del self._pending_checks[0]
            if not is_close:
                self._disable("a replay differed from the eager result, so the model depends on untracked state")
                warnings.warn(f"CUDA graph replay is now disabled: {self._failure}.", stacklevel=2)

    def _disable(self, reason: str) -> None:
        self._failure, self._snapshot = reason, None
        self._discard_graphs()


def _find_obstacle(arguments: Sequence[Any]) -> str | None:
    device = arguments[0].device
    for argument in arguments:
        if not (argument.device == device if isinstance(argument, Tensor) else isinstance(argument, SCALAR_TYPES)):
            return f"an input of type {type(argument).__name__} is neither a scalar nor a tensor on {device}"
    if torch._C._len_torch_dispatch_stack() or torch.nn.modules.module._has_any_global_hook():
        return "a dispatch mode or a global module hook is active, which a replay would not call"
    return CudaBackend.find_obstacle(device)


def _are_close(actual: Tensor, expected: Tensor) -> Tensor:
    actual, expected = actual.nan_to_num(0.0, 0.0, 0.0), expected.nan_to_num(0.0, 0.0, 0.0)
    return (actual - expected).abs().sum() <= 1e-3 * expected.abs().sum()
