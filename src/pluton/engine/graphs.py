"""Replays decoding steps as graphs, since launching their kernels from Python is slow."""

import gc
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from pluton.kernels.cpu.graph import CpuGraph

type Outputs = tuple[Tensor, ...]

_MAX_CPU_GRAPH_ROWS = 32  # of all graphs together, as each holds every layer's activations
_EAGER_STEPS_BEFORE_CAPTURE = 3  # a capture costs about what this many replays save


class GraphKey(NamedTuple):
    row_count: int
    query_block_count: int


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    outputs: Outputs


@cache
def _get_capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # only one, since cuBLAS keeps a workspace for each


class CudaGraphCache:
    def __init__(self, step_bytes: int) -> None:
        """`step_bytes` bounds the memory that one step allocates."""
        self._step_bytes = step_bytes
        self._graphs: dict[GraphKey, _CapturedGraph] = {}
        # All graphs share one memory pool, which lasts only as long as one of them does.
        self._latest: torch.cuda.CUDAGraph | None = None
        self.capture_count = 0

    def clear(self) -> None:
        """Call this when weights or inputs are reallocated, since graphs hold their addresses."""
        self._graphs.clear()

    def run(self, key: GraphKey, step: Callable[[], Outputs]) -> Outputs:
        """Steps with one `key` launch the same kernels on the same tensors, and are idempotent.

        The outputs are valid until the next step.
        """
        if key not in self._graphs:
            self._graphs[key] = self._capture(step)
        self._graphs[key].graph.replay()
        return self._graphs[key].outputs

    def _capture(self, step: Callable[[], Outputs]) -> _CapturedGraph:
        graph, stream, is_gc_enabled = torch.cuda.CUDAGraph(), _get_capture_stream(), gc.isenabled()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # eagerly first, as nothing may be compiled during a capture
            # The allocator cannot return its cache during a capture, and emptying it is slow.
            if torch.cuda.mem_get_info()[0] < self._step_bytes:
                torch.cuda.empty_cache()
            pool = self._latest.pool() if self._latest else None
            graph.capture_begin(pool, capture_error_mode="thread_local")
            gc.disable()  # destroying another graph during a capture is also illegal
            try:
                outputs = step()
            finally:
                graph.capture_end()
                if is_gc_enabled:
                    gc.enable()
        torch.cuda.current_stream().wait_stream(stream)
        self._latest = graph
        self.capture_count += 1
        return _CapturedGraph(graph, outputs)


class CpuGraphCache:
    """Has the interface of `CudaGraphCache`. A replay is bit-identical to an eager step."""

    def __init__(self) -> None:
        self._graphs: dict[GraphKey, CpuGraph] = {}  # least recently used first
        self._eager_counts = Counter[GraphKey]()
        self.capture_count = 0

    def clear(self) -> None:
        self._graphs.clear()
        self._eager_counts.clear()

    def run(self, key: GraphKey, step: Callable[[], Outputs]) -> Outputs:
        if graph := self._graphs.pop(key, None):
            graph.replay()
        else:
            self._eager_counts[key] += 1
            is_rare = self._eager_counts[key] <= _EAGER_STEPS_BEFORE_CAPTURE
            if is_rare or key.row_count > _MAX_CPU_GRAPH_ROWS:
                return step()
            while sum(k.row_count for k in (*self._graphs, key)) > _MAX_CPU_GRAPH_ROWS:
                del self._graphs[next(iter(self._graphs))]
            del self._eager_counts[key]
            graph = CpuGraph(step)
            self.capture_count += 1
        self._graphs[key] = graph
        return graph.outputs
