"""The reference: transformers' own BailingHybrid modules on a release's weights, one layer in memory at a time.

Models are measured against it in float32. In bfloat16, as Ling is usually served, it has an error of its own: the noise
floor.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import init_empty_weights
from accelerate.utils import set_module_tensor_to_device
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.bailing_hybrid.configuration_bailing_hybrid import BailingHybridConfig
from transformers.utils import logging

from ling_edge.format.architecture import HEAD
from ling_edge.host_memory import trim_heap
from ling_edge.progress import Progress
from ling_edge.quant.calibration.fast_matmul import FastCpuMatmul, multiplied_in_float32, widened
from ling_edge.quant.evaluation.plain_modules import bailing
from ling_edge.quant.evaluation.trace import Head, Trace, sampled_rows
from ling_edge.quant.sources.checkpoint import Checkpoint
from ling_edge.quant.sources.config import acceptable_to_transformers

BATCH_TOKENS = 24_576  # per pass of the reference over its weights; this bounds memory on long texts
_ATTENTION_TOKENS = 512  # of a sequence at a time, over transformers' cache of those before them
_HEAD_BLOCK = 2048  # rows of the head that are multiplied at a time, so that their products stay in the cache
_SCORES_AT_ONCE = 1 << 24  # of MLA, which holds a few float32 copies of them
# KDA's memory and arithmetic grow with its chunk, whose default of 64 takes gigabytes. A GPU wants few launches.
_KDA_CHUNK = {"cpu": 4, "cuda": 16}
_ALWAYS_FLOAT32 = bailing.BailingHybridPreTrainedModel._keep_in_fp32_modules_strict
_PUBLISHED_NAMES = {"self_attn.": "attention.", "forget_gate.": "", "e_score_correction_bias": "expert_bias"}


def transformers_config(checkpoint: Checkpoint) -> BailingHybridConfig:
    """Returns the release's config, mended where transformers would reject or misread it."""
    settings = acceptable_to_transformers(checkpoint.config, checkpoint.architecture)
    settings.pop("quantization_config", None)
    settings["head_dim"] = HEAD
    if checkpoint.architecture.yarn:  # transformers would build only half of the frequencies
        settings["partial_rotary_factor"] = 1.0
    settings |= {"attn_implementation": "sdpa", "experts_implementation": "eager"}
    return BailingHybridConfig(**settings)


def _attend_by_heads(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Runs transformers' SDPA on a few heads at a time. With keys wider than values, torch keeps all of the scores."""
    heads = max(1, _SCORES_AT_ONCE // (query.shape[2] * key.shape[2]))
    groups = zip(*(part.split(heads, dim=1) for part in (query, key, value)), strict=True)
    outputs = [sdpa_attention_forward(module, q, k, v, mask, **options)[0] for q, k, v in groups]
    return torch.cat(outputs, dim=2), None


AttentionInterface.register("sdpa_by_heads", _attend_by_heads)


class _OnDemand:
    """Stands in for a stack of experts: a layer of flash's would take 12 GB."""

    def __init__(self, read: Callable[[int], Tensor]) -> None:
        self._read = read

    def __getitem__(self, expert: Tensor) -> Tensor:
        return self._read(int(expert))


class Reference:
    """The reference is the unquantized model in one dtype, which loads each layer as it runs it."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.checkpoint = checkpoint
        self._device = device
        self.dtype = dtype
        self._config = transformers_config(checkpoint)
        self._config._attn_implementation = "sdpa_by_heads"
        self._rotary = bailing.BailingHybridRotaryEmbedding(self._config)
        logging.set_verbosity_error()  # its advice is for those who run transformers itself

    def embed(self, tokens: list[int]) -> Tensor:
        return self.checkpoint.weights("model.word_embeddings.weight")[tokens].to(self._device, self.dtype)

    def normalize(self, hidden_states: Tensor) -> Tensor:
        norm = bailing.BailingHybridRMSNorm(self._config.hidden_size, self._config.rms_norm_eps)
        set_module_tensor_to_device(norm, "weight", self._device, self._read("model.norm.weight"), self.dtype)
        return norm(hidden_states)

    def head(self, weights: Tensor) -> Head:
        """Returns a function that holds the head's weights, 1.6 GB in flash, for as long as it is kept."""
        blocks = [block.to(self._device).to(self.dtype) for block in weights.split(_HEAD_BLOCK)]
        if multiplied_in_float32(blocks[0]):
            for number, block in enumerate(blocks):
                blocks[number] = widened(block)  # once, rather than for each few rows
        vocabulary = len(weights)
        # Every call fills this buffer, since a fresh one would cost a page fault for each thousand logits.
        buffer = torch.empty(0, vocabulary, device=self._device)

        def logits(states: Tensor) -> Tensor:
            x = states.to(self._device, self.dtype)
            out = buffer.resize_(len(x), vocabulary)
            with FastCpuMatmul():
                for columns, block in zip(out.split(_HEAD_BLOCK, dim=1), blocks, strict=True):
                    columns.copy_(F.linear(x, block))
            return out

        return logits

    def run_layer(self, index: int, hidden_states: Tensor, lengths: list[int], routes: Tensor) -> None:
        """Updates `hidden_states` in place, and fills in `routes`."""
        layer = self._load_layer(index)
        unfilled = iter(routes.split(BATCH_TOKENS))

        def record(router: nn.Module, inputs: Any, outputs: tuple[Tensor, Tensor, Tensor]) -> None:
            next(unfilled).copy_(outputs[2])

        if self.checkpoint.architecture.is_moe(index):
            layer.get_submodule("mlp.gate").register_forward_hook(record)
        with FastCpuMatmul():
            for sequence in hidden_states.split(lengths):
                self._attend(layer, sequence)
            # A whole batch of sequences goes at once, so that each expert is read once.
            for batch in hidden_states.split(BATCH_TOKENS):
                batch += layer.mlp(layer.post_attention_layernorm(batch))

    def _attend(self, layer: bailing.BailingHybridDecoderLayer, sequence: Tensor) -> None:
        cache = DynamicCache(config=self._config)
        positions = torch.arange(len(sequence), device=self._device)
        for start in range(0, len(sequence), _ATTENTION_TOKENS):
            end = start + _ATTENTION_TOKENS
            x = layer.input_layernorm(sequence[None, start:end])
            if layer.block_type == "linear_attention":
                mixed = layer.self_attn(x, cache=cache, chunk_size=_KDA_CHUNK[self._device.type])
            else:
                visible = positions[:end] <= positions[start:end, None] if start else None  # None is causal
                mixed, _ = layer.self_attn(x, self._rotary(x, positions[None, start:end]), visible, cache=cache)
            sequence[start:end] += mixed[0]

    def _read(self, *names: str, dtype: torch.dtype | None = None) -> Tensor:
        parts = [self.checkpoint.weights(name).to(self._device) for name in names]
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        return joined.to(dtype or self.dtype)

    def _load_layer(self, index: int) -> bailing.BailingHybridDecoderLayer:
        prefix = f"model.layers.{index}."
        with init_empty_weights():
            layer = bailing.BailingHybridDecoderLayer(self._config, index).eval()
        if self.checkpoint.architecture.is_moe(index):
            self._attach_experts(layer.get_submodule("mlp.experts"), f"{prefix}mlp.experts")
        for name in layer.state_dict():
            published = prefix + re.sub("|".join(_PUBLISHED_NAMES), lambda match: _PUBLISHED_NAMES[match[0]], name)
            if layer.block_type == "full_attention":
                published = published.replace("o_proj", "dense")
            parts = [published]
            if "conv1d" in name:
                parts = [published.replace("conv1d", f"{letter}_conv1d") for letter in "qkv"]
            dtype = torch.float32 if any(part in name for part in _ALWAYS_FLOAT32) else self.dtype
            value = self._read(*parts, dtype=dtype)
            set_module_tensor_to_device(layer, name, self._device, value, dtype, clear_cache=False)
        return layer

    def _attach_experts(self, experts: nn.Module, prefix: str) -> None:
        def stack(*parts: str) -> _OnDemand:
            return _OnDemand(lambda expert: self._read(*(f"{prefix}.{expert}.{part}_proj.weight" for part in parts)))

        del experts.gate_up_proj, experts.down_proj
        vars(experts).update(gate_up_proj=stack("gate", "up"), down_proj=stack("down"))


class Tracing:
    """A tracing is a pass of the reference that advances a layer at a time. Saving `tensors` saves all its state."""

    def __init__(self, reference: Reference, sequences: list[list[int]]) -> None:
        self._reference = reference
        self._lengths = list(map(len, sequences))
        self._trace = Trace.empty(reference.checkpoint.architecture, self._lengths)
        self._hidden_states = reference.embed([token for sequence in sequences for token in sequence])
        self._done = torch.zeros(1, dtype=torch.int64)  # layers
        self.tensors = {
            "done": self._done,
            "x": self._hidden_states,
            "layers": self._trace.layer_outputs,
            "routes": self._trace.routes,
        }

    @torch.no_grad()
    def advance(self) -> None:
        index = int(self._done)
        self._reference.run_layer(index, self._hidden_states, self._lengths, self._trace.routes[index])
        self._trace.layer_outputs[index] = self._hidden_states[sampled_rows(self._lengths)]
        self._done += 1
        trim_heap()

    @torch.no_grad()
    def finish(self, progress: Progress) -> Trace:
        stage = "Running the reference"
        if self._reference.dtype == torch.bfloat16:
            stage += " in bf16, for the noise floor"
        layers = len(self._trace.routes)
        for index in range(int(self._done), layers):
            progress(stage, index, layers)
            self.advance()
        progress(stage, layers, layers)
        self._trace.states.copy_(self._reference.normalize(self._hidden_states))
        return self._trace
