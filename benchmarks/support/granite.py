"""Granite, a small trained mixture of experts that stands in for Ling's weights, run a layer at a time."""

import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import AutoModelForCausalLM

import ling_edge
from ling_edge.chat.files import ChatFiles
from ling_edge.kernels.reference import activate
from ling_edge.progress import no_progress
from ling_edge.quant.calibration.text import draw_sequences, read_calibration, token_budget
from ling_edge.quant.evaluation.passages import Passage, Text, cut_passages
from ling_edge.quant.sources.source import locate

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

Expert = tuple[Tensor, Tensor]  # gate_up and down


def download(name: str = MODEL) -> Path:
    return locate(name).fetch(no_progress)


def open_granite(
    text: Text, max_tokens: int, calibration_tokens: int | None
) -> tuple[nn.Module, list[list[int]], list[Passage]]:
    """Returns the model, the sequences to calibrate it on, and the held-out passages."""
    folder = download()
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="sdpa").eval().requires_grad_(False)
    files = ChatFiles(folder, model.config.to_dict())
    config = model.config
    files.template = ChatFiles(ling_edge.MINIATURE, config.to_dict()).template  # Granite's would drop the reasoning
    passages = cut_passages(text, files, config.max_position_embeddings, max_tokens)
    budget = calibration_tokens or token_budget(config.num_local_experts)
    sequences = draw_sequences(read_calibration(None), files, budget, config.max_position_embeddings)
    return model, sequences, passages


class HiddenStates:
    """These are the hidden states of some sequences on their way through Granite."""

    def __init__(self, trunk: nn.Module, sequences: list[list[int]]) -> None:
        self.trunk = trunk
        self.lengths = list(map(len, sequences))
        tokens = torch.tensor([token for sequence in sequences for token in sequence])
        self.x = trunk.embed_tokens(tokens).float() * trunk.embedding_multiplier

    def attend_and_route(self, layer: nn.Module) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the experts' inputs, and each token's experts and weights."""
        for x in self.x[None].split(self.lengths, dim=1):
            rotation = self.trunk.rotary_emb(x, torch.arange(x.shape[1])[None])
            x += layer.residual_multiplier * layer.self_attn(layer.input_layernorm(x), rotation, None)[0]
        inputs = layer.post_attention_layernorm(self.x)
        _, weights, chosen = layer.block_sparse_moe.router(inputs)
        return inputs, chosen, weights

    def add_experts(self, layer: nn.Module, experts: list[Expert], *routed: Tensor) -> list[Expert]:
        """Returns each expert's importance matrices, as llama-imatrix has them: its inputs' mean squares."""
        inputs, chosen, weights = routed
        importances = []
        for number, (gate_up, down) in enumerate(experts):
            tokens, places = torch.where(chosen == number)
            if not len(tokens):
                importances.append((torch.ones(gate_up.shape[1]), torch.ones(down.shape[1])))
                continue
            x = inputs[tokens]
            activated = activate(linear(x, gate_up), math.inf)
            out = linear(activated, down).mul_(weights[tokens, places, None])
            self.x.index_add_(0, tokens, out, alpha=layer.residual_multiplier)
            importances.append((x.square_().mean(0), activated.square_().mean(0)))
        return importances
