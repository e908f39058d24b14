"""The numbers that define a Ling 3.0 model, read from the publisher's config or one re-saved by transformers."""

from dataclasses import dataclass, replace
from typing import Any

from ling_edge.errors import LingEdgeError
from ling_edge.format.rope import ROPE, Yarn

# Every Ling 3 model has these sizes, and the kernels are built around them.
HEAD = 128  # KDA keys and values, MLA values, and the unrotated part of MLA keys
LATENT = 512
TAPS = 4  # of KDA's short convolution
WIDTH_STEP = 128  # matrix widths hold whole groups of every scheme

_FIXED_SETTINGS: dict[str, object] = {
    "qk_nope_head_dim": HEAD,
    "v_head_dim": HEAD,
    "qk_rope_head_dim": ROPE,
    "kv_lora_rank": LATENT,
    "short_conv_kernel_size": TAPS,
    "num_shared_experts": 1,
    "kda_safe_gate": True,
    "no_kda_lora": True,
    "rope_interleave": True,
    "gated_attention_proj_granularity_type": "head_wise",
    "hidden_act": "silu",
    "score_function": "sigmoid",
    "norm_topk_prob": True,
    "moe_renormalize": True,
    "tie_word_embeddings": False,
    "use_bias": False,
    "use_qkv_bias": False,
    "attention_bias": False,
    "use_mla_nope": False,
    "use_nGPT": False,
    "value_norm": False,
    "up_proj_norm": False,
    "scale_router_input": False,
    "mtp_use_kda": False,
}
MOST_MTP_LAYERS = 8
# Well above Ling 3.1's 560B. Beyond them, merely listing the tensors would take minutes or all of the memory.
_MOST = {"num_hidden_layers": 160, "num_experts": 1024, "num_attention_heads": 256, "vocab_size": 1 << 20}
_MOST |= {"num_nextn_predict_layers": MOST_MTP_LAYERS, "hidden_size": 1 << 14, "moe_intermediate_size": 1 << 14}
_MOST |= dict.fromkeys(("max_position_embeddings", "model_max_length", "original_max_position_embeddings"), 1 << 24)
_TRAINED_CONTEXT = 131072
_REMEDY = "Use the config.json of a Ling 3.0 release, such as inclusionAI/Ling-3.0-tiny."


@dataclass(frozen=True)
class Architecture:
    """The sizes and constants of one Ling 3.0 model."""

    vocabulary: int
    hidden: int
    heads: int
    layers: int  # of the trunk; multi-token prediction (MTP) layers are numbered after it
    mtp_layers: int
    layer_group: int
    query_rank: int | None
    dense_layers: int
    dense_width: int
    experts: int
    expert_width: int
    shared_width: int
    experts_per_token: int
    groups: int
    groups_per_token: int
    routed_scale: float
    expert_limits: tuple[float, ...]
    shared_limits: tuple[float, ...]
    decay_floor: float
    epsilon: float
    rope_theta: float
    yarn: Yarn | None
    context: int

    @property
    def longest_context(self) -> int:
        """The publisher's recipe doubles the trained context with YaRN."""
        return 2 * _TRAINED_CONTEXT if self.context == _TRAINED_CONTEXT and not self.yarn else self.context

    def stretched_to(self, context: int) -> "Architecture":
        if context <= self.context:
            return self
        return replace(self, yarn=Yarn(2.0, self.context), context=context)

    @property
    def mla_layers(self) -> int:
        return sum(map(self.is_mla, range(self.layers)))

    @property
    def kda_layers(self) -> int:
        return self.layers - self.mla_layers

    def is_mla(self, layer: int) -> bool:
        return layer >= self.layers or (layer + 1) % self.layer_group == 0

    def is_moe(self, layer: int) -> bool:
        return layer >= self.dense_layers

    def expert_limit(self, layer: int) -> float:
        """The SwiGLU clamp of a layer's routed experts, infinite where there is none."""
        return _limit(self.expert_limits, layer)

    def mlp_limit(self, layer: int) -> float:
        """The SwiGLU clamp of a layer's shared expert. The leading dense MLPs are never clamped."""
        return _limit(self.shared_limits, layer) if self.is_moe(layer) else float("inf")

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Architecture":
        _require_ling3(config)
        rope = _rope_settings(config)
        context = _count(config, "max_position_embeddings", "model_max_length")
        yarn = _yarn({"original_max_position_embeddings": context} | rope)
        architecture = cls(
            vocabulary=_count(config, "vocab_size"),
            hidden=_count(config, "hidden_size", step=WIDTH_STEP),
            heads=_count(config, "num_attention_heads"),
            layers=_count(config, "num_hidden_layers"),
            mtp_layers=_count({"num_nextn_predict_layers": 0} | config, "num_nextn_predict_layers", least=0),
            layer_group=_count(config, "layer_group_size"),
            query_rank=_count(config, "q_lora_rank", step=WIDTH_STEP) if config.get("q_lora_rank") else None,
            dense_layers=_count(config, "first_k_dense_replace", least=0),
            dense_width=_count(config, "intermediate_size", step=WIDTH_STEP),
            experts=_count(config, "num_experts"),
            expert_width=_count(config, "moe_intermediate_size", step=WIDTH_STEP),
            shared_width=_count(
                config, "moe_shared_expert_intermediate_size", "moe_intermediate_size", step=WIDTH_STEP
            ),
            experts_per_token=_count(config, "num_experts_per_tok", "num_experts_per_token"),
            groups=_count(config, "n_group", "num_expert_group"),
            groups_per_token=_count(config, "topk_group"),
            routed_scale=_real(config, "routed_scaling_factor"),
            expert_limits=_limits(config, "expert_swiglu_limit_list"),
            shared_limits=_limits(config, "share_expert_swiglu_limit_list"),
            decay_floor=_real(config, "kda_lower_bound", sign=-1),
            epsilon=_real(config, "rms_norm_eps"),
            rope_theta=_real(config | rope, "rope_theta"),
            yarn=yarn,
            context=max(context, int(yarn.factor * yarn.trained)) if yarn else context,
        )
        architecture._check_ranges()
        return architecture

    def _check_ranges(self) -> None:
        per_group = self.experts // self.groups
        powers_of_two = all(n.bit_count() == 1 for n in (self.experts, self.groups, self.experts_per_token))
        enough = self.groups_per_token <= self.groups and self.experts_per_token <= per_group * self.groups_per_token
        if not (powers_of_two and enough and per_group >= 2):
            raise LingEdgeError(
                f"config.json routes to {self.experts_per_token} of {self.experts} experts in {self.groups_per_token} "
                f"of {self.groups} groups, which is not a Ling 3.0 router. {_REMEDY}"
            )
        # Chunked KDA exponentiates 16 tokens' decay, which must stay inside float32.
        if not -5 <= self.decay_floor < 0:
            raise LingEdgeError(f"config.json has kda_lower_bound = {self.decay_floor}, outside -5 to 0. {_REMEDY}")


def _require_ling3(config: dict[str, Any]) -> None:
    names = config.get("architectures") or [config.get("model_type", "unnamed")]
    if not isinstance(names, list):
        raise LingEdgeError(f"config.json has architectures = {names!r}, which must be a list. {_REMEDY}")
    name = str(names[0])
    if name.startswith("BailingMoeV2"):
        raise LingEdgeError(f"This is a Ling 2.x model ({name}). ling-edge runs Ling 3.0 only. {_REMEDY}")
    if name not in ("BailingMoeV3ForCausalLM", "BailingHybridForCausalLM"):
        raise LingEdgeError(f"The architecture {name} is not Ling 3.0, the only one that ling-edge runs. {_REMEDY}")
    # transformers saves the rotary width as head_dim and moves KDA's to linear_head_dim.
    settings = config | {"head_dim": config.get("linear_head_dim", config.get("head_dim", HEAD))}
    for key, expected in (_FIXED_SETTINGS | {"head_dim": HEAD}).items():
        if settings.get(key, expected) != expected:
            raise LingEdgeError(
                f"config.json has {key} = {settings[key]!r}, where Ling 3.0 has {expected!r}. {_REMEDY}"
            )


def _rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    older, newer = (config.get(key) or {} for key in ("rope_scaling", "rope_parameters"))
    if not (isinstance(older, dict) and isinstance(newer, dict)):
        raise LingEdgeError(f"config.json's rope_scaling and rope_parameters must be objects or null. {_REMEDY}")
    settings = newer | older
    if "type" in older:
        settings["rope_type"] = older["type"]
    return settings


def _yarn(rope: dict[str, Any]) -> Yarn | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if kind != "yarn" or rope.get("mscale_all_dim") or not rope.get("truncate", True):
        raise LingEdgeError(f"config.json asks for RoPE scaling ({rope}) other than plain YaRN. Remove it.")
    names = {"beta_fast": "fast_turns", "beta_slow": "slow_turns", "attention_factor": "gain"}
    given = {name: _real(rope, key) for key, name in names.items() if rope.get(key)}
    if not (isinstance(rope.get("factor"), int | float) and 1 <= rope["factor"] <= 64):
        raise LingEdgeError(f"config.json's YaRN needs a factor from 1 to 64, not {rope}.")
    return Yarn(_real(rope, "factor"), _count(rope, "original_max_position_embeddings"), **given)


def _count(config: dict[str, Any], *spellings: str, least: int = 1, step: int = 1) -> int:
    key = next((key for key in spellings if key in config), spellings[0])
    value = config.get(key)
    most = _MOST.get(key, 1 << 16)
    if type(value) is not int or not least <= value <= most or value % step:
        wanted = f"a multiple of {step} up to {most:,}" if step > 1 else f"a whole number from {least} to {most:,}"
        raise LingEdgeError(f"config.json has {key} = {value!r}, which must be {wanted}. {_REMEDY}")
    return value


def _real(config: dict[str, Any], key: str, sign: int = 1) -> float:
    value = config.get(key)
    if not (isinstance(value, int | float) and 0 < sign * value < 1e30):
        wanted = "positive" if sign > 0 else "negative"
        raise LingEdgeError(f"config.json has {key} = {value!r}, which must be a {wanted} number. {_REMEDY}")
    return float(value)


def _limits(config: dict[str, Any], key: str) -> tuple[float, ...]:
    limits = config.get(key) or []
    if not isinstance(limits, list):
        raise LingEdgeError(f"config.json has {key} = {limits!r}, which must be a list. {_REMEDY}")
    return tuple(_real({key: limit}, key) if limit else 0.0 for limit in limits)


def _limit(limits: tuple[float, ...], layer: int) -> float:
    return limits[layer] if layer < len(limits) and limits[layer] > 0 else float("inf")
