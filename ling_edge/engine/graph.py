import torch
from torch import Tensor

from ling_edge.model.ling import Ling
from ling_edge.model.state import State


class DecodeGraph:
    """One token's step, recorded as a CUDA graph over a state's present buffers."""

    def __init__(self, model: Ling, state: State) -> None:
        self.capacity = state.capacity
        self._input = torch.zeros(1, model.architecture.hidden, device=model.backend.device)
        model.logits(model.forward(self._input, state, advance=False))  # compiles, which a capture cannot
        self._graph = torch.cuda.CUDAGraph()
        # Not torch.cuda.graph: it collects garbage and empties the allocator's cache, which takes longer than this.
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._logits = model.logits(model.forward(self._input, state))
            finally:
                self._graph.capture_end()

    def __call__(self, embedding: Tensor) -> Tensor:
        """The logits [1, vocabulary], overwritten by the next call."""
        self._input.copy_(embedding, non_blocking=True)
        self._graph.replay()
        return self._logits
