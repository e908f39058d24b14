"""The whole model: the embedding, the layers and the head."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from ling_edge import host_memory
from ling_edge.format.weights import Weights
from ling_edge.kernels.interface import Backend
from ling_edge.model.batch import Batch
from ling_edge.model.blocks import FeedForward, Kda, Mla, build_layer
from ling_edge.model.head import Head
from ling_edge.model.loader import Loader
from ling_edge.model.mtp import Mtp
from ling_edge.model.state import State
from ling_edge.progress import Progress, no_progress

if TYPE_CHECKING:
    from ling_edge.offload.experts import OffloadedExperts

DEFERRED_TOKENS = 64  # a pass of up to this many runs in one call of the backend


class Ling:
    """A Ling 3.0 model. It holds weights only; a `Pool` holds the sequences."""

    def __init__(
        self,
        weights: Weights,
        backend: Backend,
        progress: Progress = no_progress,
        offload: "OffloadedExperts | None" = None,
        mtp: bool = False,
    ) -> None:
        self.architecture = weights.architecture
        self.backend = backend
        self.offload = offload
        self.files = weights.files
        self.embedding = weights.tensors["embedding"]  # stays on the host: a token needs one row
        self._embedding_in_reach = backend.device.type == "cpu"
        self.output = Head(backend, Loader(weights, backend.device))
        self.norm = self.output.norm
        self.head = self.output.matrix
        self.layers: list[tuple[Kda | Mla, FeedForward]] = []
        for layer in range(self.architecture.layers):
            bank = offload.banks.get(layer) if offload else None
            self.layers.append(build_layer(weights, backend, layer, bank))
            progress("Loading layers", layer + 1, self.architecture.layers)
        bank = offload.banks.get(self.architecture.layers) if offload else None
        self.mtp = Mtp(weights, backend, self.norm, bank) if mtp and self.architecture.mtp_layers else None

    @property
    def needs_host(self) -> bool:
        """Whether a decode step waits for the host on its way, so that it cannot be recorded as a graph."""
        return not self._embedding_in_reach or bool(self.offload and self.offload.needs_host)

    @property
    def reads_files(self) -> bool:
        """Whether a pass reads the mapped files. A GPU usually works on copies."""
        return self.backend.device.type == "cpu" or self.needs_host or bool(self.offload and self.offload.reads_files)

    def pin_embedding(self) -> None:
        """Copies the embedding into pinned RAM, or else onto the GPU, so that a graph reads its rows by itself."""
        table = host_memory.pinned(self.embedding.shape, self.embedding.dtype, self.backend.device)
        if table is None:
            table = self.embedding.new_empty(self.embedding.shape, device=self.backend.device)
        self.embedding = table.copy_(self.embedding)
        self._embedding_in_reach = True

    def settle(self) -> None:
        """Makes the expert cache ready for a recorded step, which cannot do that by itself."""
        if self.offload:
            self.offload.settle()

    def check_worker(self) -> None:
        """Raises Stalled if a finished pass lacked some of its experts. No result may be used before this."""
        if self.offload:
            self.offload.check_worker()

    def check_files(self, only_if_due: bool = False) -> None:
        """Raises DamagedModel if weights that the model reads have been overwritten."""
        if not self.reads_files:
            return
        if only_if_due:
            self.files.check_if_due()
        else:
            self.files.check()

    def with_room[Result](self, tokens: int, work: Callable[[], Result]) -> Result:
        """Runs blocks over that many tokens at a time, with the memory that the plan has for their buffers."""
        return self.offload.with_room(tokens, work) if self.offload else work()

    def embed_on_device(self, tokens: Tensor) -> Tensor:
        if self._embedding_in_reach:
            return self.backend.embed(self.embedding, tokens)
        return self.embed(tokens.tolist()).to(self.backend.device)

    def embed(self, tokens: Sequence[int]) -> Tensor:
        """Returns the embeddings [T, D], on the host unless the table lies on the GPU."""
        return self.embedding[list(tokens)].float()

    def forward(self, x: Tensor, state: State) -> Tensor:
        """Reads embeddings x into a sequence's state, and returns the last layer's hidden states."""

        def all_blocks() -> Tensor:
            return deque(self._blocks(x, state), maxlen=1).pop()

        if self.offload or len(x) > DEFERRED_TOKENS:  # a long pass goes block by block, so that Ctrl-C can stop it
            hidden_states = self.with_room(len(x), all_blocks)
        else:
            hidden_states = self.backend.defer(all_blocks)
        state.advance(len(x))
        return hidden_states

    def forward_by_blocks(self, x: Tensor, state: State) -> Iterator[Tensor | None]:
        """Does what `forward` does on a model that is not offloaded. It yields None after a block, then the result."""
        for hidden_states in self._blocks(x, state):  # noqa: B007
            yield None
        state.advance(len(x))
        yield hidden_states

    def decode(self, x: Tensor, batch: Batch) -> Tensor:
        """Returns the last layer's hidden states for the embeddings of a batch's rows."""
        return deque(self._blocks(x, batch), maxlen=1).pop()

    def commit(self, batch: Batch) -> None:
        """Advances the recurrent states over rows of the batch's last pass that were tentative."""
        for attention, _ in self.layers:
            if isinstance(attention, Kda):
                attention.step(batch)
        if self.mtp and batch.pool.mtp:
            self.mtp.commit(batch)

    def _blocks(self, x: Tensor, state: State | Batch) -> Iterator[Tensor]:
        """Yields the hidden states after each block."""
        if isinstance(state, State) and state.length + len(x) > state.pool.context:
            raise ValueError(f"The state has room for only {state.pool.context} tokens.")  # kernels check no bounds
        hidden_states = x
        for attention, feed_forward in self.layers:
            hidden_states = attention(hidden_states, state)
            yield hidden_states
            hidden_states = feed_forward(hidden_states)
            yield hidden_states
        if self.mtp and state.pool.mtp:
            if isinstance(state, Batch):
                self.mtp.remember_step(x, hidden_states, state)
            else:
                self.mtp.remember_prefill(x, hidden_states, state)

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.output(hidden_states)
