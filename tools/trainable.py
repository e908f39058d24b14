"""transformers' Ling model made trainable on one CPU core, with the MTP layer that transformers leaves out.

B is the batch, T tokens, H heads, N chunks, C tokens in a chunk and D a head's width.
"""

from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BailingHybridConfig
from transformers.models.bailing_hybrid import modeling_bailing_hybrid as bailing

from ling_edge.format.tensors import PUBLISHED_IN_FLOAT32
from tools.configs import Config
from tools.publish import Weights

CHUNK = 32  # decay is measured from a chunk's middle, and 16 tokens' worth fits in float32
BALANCE_STEP = 1e-3
_PUBLISHED_NAMES = {
    "trunk.": "",
    "embed_tokens": "word_embeddings",
    "self_attn": "attention",
    "forget_gate.": "",
    "e_score_correction_bias": "expert_bias",
}


class TrainableLing(nn.Module):
    """Wraps transformers' model and an MTP layer, and gives their weights the publisher's names."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.depth = config["num_hidden_layers"]
        hidden = config["hidden_size"]
        # The MTP block is built as one more MLA layer without clamps, then taken out of the trunk.
        self.layer_types = [*(BailingHybridConfig(**config).layer_types or []), "full_attention"]
        longer = {
            "num_hidden_layers": self.depth + 1,
            "layer_types": self.layer_types,
            **{key: [*config[key], 0] for key in ("expert_swiglu_limit_list", "share_expert_swiglu_limit_list")},
        }
        self.trunk = bailing.BailingHybridForCausalLM(BailingHybridConfig(**config | longer))
        self.mtp = self.trunk.model.layers.pop(self.depth)
        self.mtp.eh_proj = nn.Linear(2 * hidden, hidden, bias=False)
        for name in ("enorm", "hnorm", "final_layernorm"):
            self.mtp.add_module(name, bailing.BailingHybridRMSNorm(hidden))
        nn.init.normal_(self.trunk.model.embed_tokens.weight, std=0.5)
        for module in self.modules():
            if isinstance(module, bailing.BailingHybridTopkRouter):
                module.register_forward_hook(_balance_experts)
            elif isinstance(module, bailing.BailingHybridForgetGate):
                # transformers' initial values suit the softplus law. Under Ling's they would never forget.
                nn.init.normal_(module.A_log, std=0.1)
                nn.init.uniform_(module.dt_bias, -8, -1)
            elif isinstance(module, nn.Conv1d):
                nn.init.normal_(module.weight, std=0.5)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Takes tokens [B, T], and returns the logits of each next token and the states that the MTP layer takes."""
        with patch.object(bailing, "chunk_kimi_delta_attention", chunked_kda):
            states = self.trunk.model(tokens, use_cache=False).last_hidden_state
        return self.trunk.lm_head(states), states

    def draft(self, states: Tensor, next_tokens: Tensor) -> Tensor:
        """Returns the MTP layer's logits for the tokens after `next_tokens`."""
        model = self.trunk.model
        mtp = self.mtp
        joined = mtp.eh_proj(torch.cat([mtp.enorm(model.embed_tokens(next_tokens)), mtp.hnorm(states)], -1)).float()
        rotation = model.rotary_emb(joined, torch.arange(joined.shape[1])[None])
        return self.trunk.lm_head(mtp.final_layernorm(mtp(joined, position_embeddings=rotation)))

    def published_weights(self) -> Weights:
        renames = _PUBLISHED_NAMES | {"mtp.": f"model.layers.{self.depth}."}
        for name, tensor in self.state_dict().items():
            for ours, theirs in renames.items():
                name = name.replace(ours, theirs)
            if name.endswith("o_proj.weight") and self._is_mla(int(name.split(".")[2])):
                name = name.replace("o_proj", "dense")
            yield from _unstack(name, tensor if name.endswith(PUBLISHED_IN_FLOAT32) else tensor.bfloat16())

    def _is_mla(self, layer: int) -> bool:
        return self.layer_types[layer] == "full_attention"


def _unstack(name: str, tensor: Tensor) -> Weights:
    """transformers joins the three convolutions, and stacks all the experts."""
    prefix, _, role = name.rpartition(".")
    if prefix.endswith(".conv1d"):
        for letter, taps in zip("qkv", tensor.chunk(3), strict=True):
            yield name.replace("conv1d", f"{letter}_conv1d"), taps.clone()
    elif prefix.endswith(".experts"):
        parts = role.removesuffix("_proj").split("_")
        for expert, rows in enumerate(tensor):
            for part, matrix in zip(parts, rows.chunk(len(parts)), strict=True):
                yield f"{prefix}.{expert}.{part}_proj.weight", matrix.clone()
    else:
        yield name, tensor


def _balance_experts(
    router: bailing.BailingHybridTopkRouter, _inputs: Any, outputs: tuple[Tensor, Tensor, Tensor]
) -> None:
    """Nudge each expert's selection bias towards an even load."""
    if router.training:
        load = outputs[2].flatten().bincount(minlength=router.num_experts).float()
        router.e_score_correction_bias.add_(BALANCE_STEP * (load.mean() - load).sign())


@torch.autocast("cpu", enabled=False)
def chunked_kda(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any) -> tuple[Tensor, None]:
    """Runs KDA from an empty state, on [B, T, H, D]. It factorises the [C, C, D] decay that transformers writes out."""
    tokens = query.shape[1]
    q, k, v, g, beta = (
        F.pad(x.transpose(1, 2), (0, 0, 0, -tokens % CHUNK)).float().unflatten(2, (-1, CHUNK))  # [B, H, N, C, D]
        for x in (query, key, value, g, beta[..., None])
    )
    q = q * ((q.square().sum(-1, keepdim=True) + 1e-6) * q.shape[-1]).rsqrt()
    k = k * (k.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    g = g.cumsum(-2)
    middle = g[..., CHUNK // 2 - 1, None, :]
    last = g[..., -1:, :]
    fade = (g - middle).exp()
    q = q * fade
    reading = k * fade
    writing = (k * (middle - g).exp()).mT
    overlap = (reading @ writing).tril(-1) * beta
    mix = torch.linalg.solve_triangular(overlap, torch.eye(CHUNK), upper=False, unitriangular=True) * beta.mT
    scores = (q @ writing).tril()

    state = q.new_zeros(*q.shape[:2], q.shape[-1], v.shape[-1])
    outputs = []
    parts = (q, reading, writing, v, mix, scores, middle.exp().mT, (last - middle).exp().mT)
    for q, reading, writing, v, mix, scores, to_middle, to_end in zip(*(x.unbind(2) for x in parts), strict=True):
        state = state * to_middle
        update = mix @ (v - reading @ state)
        outputs.append(q @ state + scores @ update)
        state = (state + writing @ update) * to_end
    return torch.cat(outputs, 2)[:, :, :tokens].transpose(1, 2).to(query.dtype), None
