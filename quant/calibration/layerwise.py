"""Runs text through a model that is still being quantized, one layer in memory at a time, on the kernels of `chat`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ling_edge.errors import LingEdgeError
from ling_edge.format.tensors import Kind, Stored, layer_tensors
from ling_edge.format.weights import Weights
from ling_edge.kernels.interface import Backend, Norm
from ling_edge.kernels.reference import rms_norm
from ling_edge.model.ling import build_layer
from ling_edge.model.state import State
from ling_edge.quant.calibration.hessians import CalibrationInputs
from ling_edge.quant.calibration.observer import InputSample, Observer
from ling_edge.quant.rounding.packer import STAND_IN, Packer
from ling_edge.quant.sources.checkpoint import Checkpoint

_CHUNK = 4096  # tokens


class HiddenStates(NamedTuple):
    """These are the hidden states of several sequences, laid end to end, between two blocks of the model."""

    x: Tensor  # [T, D], on the host, which spares a small GPU gigabytes
    lengths: list[int]  # of its sequences

    @classmethod
    def embed(cls, checkpoint: Checkpoint, sequences: list[list[int]]) -> "HiddenStates":
        tokens = [token for sequence in sequences for token in sequence]
        embedding = checkpoint.weights("model.word_embeddings.weight")
        x = torch.empty(len(tokens), embedding.shape[1])
        for rows, ids in zip(x.split(_CHUNK), torch.tensor(tokens).split(_CHUNK), strict=True):
            rows.copy_(embedding[ids])
        return cls(x, list(map(len, sequences)))

    def copy(self) -> "HiddenStates":
        return HiddenStates(self.x.clone(), self.lengths)

    def attend(
        self,
        attention: Callable[[Tensor, State], Tensor],
        state: State,
        device: torch.device,
        chunk: int = _CHUNK,
    ) -> None:
        """Passes each sequence through an attention block from a fresh state, and keeps the results in place."""
        for sequence in self.x.split(self.lengths):
            state.reset()
            for piece in sequence.split(chunk):
                piece.copy_(attention(piece.to(device), state))
                state.advance(len(piece))


@dataclass(frozen=True)
class _NormedRows:
    """Normalizes hidden states as they are read. A normalized copy of them would take gigabytes in flash."""

    x: Tensor
    norm: Norm  # on the device that gets the rows

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Tensor) -> Tensor:
        """It works in place, since each expert reads its own rows and fresh memory is most of the cost."""
        x = self.x.index_select(0, rows.cpu()).to(self.norm.weight.device)
        mean_square = x.norm(dim=1, keepdim=True).square() / x.shape[1]
        return x.mul_(torch.rsqrt(mean_square + self.norm.epsilon)).mul_(self.norm.weight)

    def split(self, size: int) -> Iterator[Tensor]:
        return (self[rows] for rows in torch.arange(len(self.x)).split(size))


def head_hessian(checkpoint: Checkpoint, hidden_states: HiddenStates, device: torch.device) -> Tensor:
    """Returns the Hessian of the head's inputs, given the last layer's output."""
    architecture = checkpoint.architecture
    norm = Norm(checkpoint.weights("model.norm.weight").to(device, torch.float32), architecture.epsilon)
    sample = InputSample(len(hidden_states.x))
    for chunk in hidden_states.x.split(_CHUNK):
        sample.add(rms_norm(sample.pick(chunk).to(device), norm))
    hessian = sample.hessian()
    _refuse_overflow(hessian, architecture.layers - 1)
    return hessian


def _refuse_overflow(values: Tensor, layer: int) -> None:
    if not all(extreme.isfinite() for extreme in values.aminmax()):
        raise LingEdgeError(
            f"The activations overflow by layer {layer}, so the checkpoint is damaged. Download it again."
        )


class Layer:
    """A layer is one decoder layer, packed and loaded on the backend. Its methods change hidden states in place.

    Its routed experts are uninitialized memory until `round_experts` is called. If the recipe calibrates the dense
    matrices, it runs stand-ins for them, and `pieces` rounds them once the text has passed.
    """

    def __init__(self, packer: Packer, backend: Backend, index: int, text_tokens: int = 0) -> None:
        """`text_tokens` is the length of the one text that will pass, if the layer is to be written afterwards."""
        architecture = packer.checkpoint.architecture
        self._packer = packer
        self._backend = backend
        self._index = index
        weights = Weights(architecture, packer.recipe.schemes(architecture))
        contents = layer_tensors(architecture, index)
        self._tensors = weights.tensors
        self._stand_ins = dict[str, Tensor]()
        self.experts = next((stored for stored in contents if stored.kind is Kind.EXPERTS), None)
        for stored in contents:
            if stored.kind is Kind.DENSE and packer.recipe.calibrates_dense:
                weights.schemes[stored.name] = STAND_IN
                self._stand_ins[stored.name] = packer.stand_in(stored)
            elif stored is self.experts:
                self._tensors[stored.name] = packer.empty(stored)
            else:
                self._tensors[stored.name] = packer.fill(packer.empty(stored), stored)
        self._tensors |= self._stand_ins
        self._observer = Observer(backend, self._stand_ins.values(), text_tokens)
        if self._stand_ins and text_tokens:
            backend = cast(Backend, self._observer)
        self._attention, self._feed_forward = build_layer(weights, backend, index)

    def attend(self, hidden_states: HiddenStates) -> None:
        state = State.alone(self._packer.checkpoint.architecture, self._backend, max(hidden_states.lengths))
        hidden_states.attend(self._attention, state, self._backend.device)
        _refuse_overflow(hidden_states.x, self._index)

    def calibration_inputs(self, hidden_states: HiddenStates) -> CalibrationInputs:
        """The result reads the hidden states, so it is valid only until they change."""
        block = self._feed_forward
        device = self._backend.device
        assert block.routing
        router, bank = block.routing
        experts = []
        weights = []
        for chunk in hidden_states.x.split(_CHUNK):
            routes = self._backend.route(chunk.to(device), block.norm, router, bank)
            experts.append(routes.experts)
            weights.append(routes.weights)
        inputs = _NormedRows(hidden_states.x, block.norm)
        return CalibrationInputs(inputs, torch.cat(experts), torch.cat(weights), len(bank.slots), bank.limit)

    def round_experts(self, calibration_inputs: CalibrationInputs | None = None) -> None:
        if self.experts:
            self._packer.fill(self._tensors[self.experts.name], self.experts, calibration_inputs)

    def feed_forward(self, hidden_states: HiddenStates) -> None:
        for chunk in hidden_states.x.split(_CHUNK):
            chunk.copy_(self._feed_forward(chunk.to(self._backend.device)))

    def pieces(self, stored: Stored) -> Iterator[Tensor]:
        """Yields consecutive runs of one of its tensors, as that is to be stored."""
        if stored.name in self._stand_ins:
            hessian = self._observer.hessian(self._stand_ins[stored.name])
            _refuse_overflow(hessian, self._index)
            yield from self._packer.pieces(stored, hessian=hessian)
        else:
            yield from self._tensors[stored.name].split(64)
