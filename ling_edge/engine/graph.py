from collections.abc import Callable

import torch


def record_graph(work: Callable[[], None]) -> Callable[[], None]:
    """Records the launches of `work` as a CUDA graph, without running them, and returns what replays it."""
    graph = torch.cuda.CUDAGraph()
    # Not torch.cuda.graph: it collects garbage and empties the allocator's cache, which holds the prefill's memory.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    return graph.replay
