"""What a model on ling-edge's engine cannot do, and what to do instead."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from ling_edge.errors import LingEdgeError

GRADIENTS = "Its kernels run only forwards. Train the original checkpoint, and quantize the result."
_INTERNALS = "Its kernels do not keep them. Load the original checkpoint to inspect them."
_CACHE = "The engine keeps its own cache. Pass all of the tokens: `generate` reuses earlier turns by itself."
_REMEDIES = {
    "output_attentions": f"It has no attention maps to return. {_INTERNALS}",
    "output_hidden_states": f"It has no hidden states to return. {_INTERNALS}",
    "output_router_logits": f"It has no router logits to return. {_INTERNALS}",
    "inputs_embeds": "Pass input_ids.",
    "cache": _CACHE,
    "past_key_values": _CACHE,
    "cache_implementation": _CACHE,
    "position_ids": "Positions follow from attention_mask, so leave them out.",
    "quantization_config": "It is quantized already. Choose its size with `ling-edge quantize`.",
    "max_memory": "Pass gpu_memory, in bytes.",
}


class Unsupported(LingEdgeError, NotImplementedError):
    """A feature of transformers that the engine does not have."""

    def __init__(self, feature: str, remedy: str) -> None:
        super().__init__(f"A ling-edge model does not support {feature}. {remedy}")


def refuse_options(options: Mapping[str, Any]) -> None:
    """Refuses the first of these leftover options that asks for something."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise Unsupported(f"`{name}`", _REMEDIES.get(name, "Leave it out."))


def refused_method(name: str, remedy: str) -> Callable[..., NoReturn]:
    def method(*_arguments: Any, **_options: Any) -> NoReturn:
        raise Unsupported(f"`{name}`", remedy)

    return method


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _leaf: Tensor, held: list[Tensor]) -> Tensor:
        return held[0]

    @staticmethod
    def backward(context: Any, *_gradients: Tensor) -> NoReturn:
        raise Unsupported("gradients", GRADIENTS)


def refusing_gradients(tensor: Tensor) -> Tensor:
    """Returns the same values, without a copy, in a tensor whose backward pass says why there is none."""
    return _NoBackward.apply(torch.empty(0, requires_grad=True), [tensor])
