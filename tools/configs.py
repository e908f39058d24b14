"""The settings of the published Ling 3.0 models, as their config.json files spell them."""

from copy import deepcopy
from typing import Any

Config = dict[str, Any]

ADDED_TOKENS = 262
UNNAMED_ROWS = 31  # the head's last rows have no token

_FAMILY: Config = {
    "architectures": ["BailingMoeV3ForCausalLM"],
    "model_type": "bailing_hybrid",
    "auto_map": {
        "AutoConfig": "configuration_bailing_moe_v3.BailingMoeV3Config",
        "AutoModel": "modeling_bailing_moe_v3.BailingMoeV3Model",
        "AutoModelForCausalLM": "modeling_bailing_moe_v3.BailingMoeV3ForCausalLM",
    },
    "torch_dtype": "bfloat16",
    "transformers_version": "4.45.0",
    "vocab_size": 157184,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    # KDA
    "head_dim": 128,
    "short_conv_kernel_size": 4,
    "kda_safe_gate": True,
    "no_kda_lora": True,
    # MLA
    "kv_lora_rank": 512,
    "qk_head_dim": 192,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_theta": 6_000_000,
    "rope_interleave": True,
    "rope_scaling": None,
    "gated_attention_proj_granularity_type": "head_wise",
    # Routing
    "num_experts_per_tok": 8,
    "num_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "moe_router_enable_expert_bias": True,
    "router_dtype": "fp32",
    "score_function": "sigmoid",
    "scoring_func": "sigmoid",
    # Published, and without effect on inference at these values. Several are traps for a reader that obeys them.
    "use_qk_norm": True,
    "partial_rotary_factor": 0.5,
    "rotary_dim": 64,
    "max_window_layers": 20,
    "num_kv_heads_for_linear_attn": 0,
    "group_norm_size": 1,
    "linear_silu": True,
    "initializer_range": 0.02,
    "mtp_loss_scaling_factor": 0,
    "seq_aux": True,
    "use_cache": True,
    **dict.fromkeys(["attention_dropout", "embedding_dropout", "output_dropout"], 0.0),
    **dict.fromkeys(["use_bias", "use_qkv_bias", "use_kda_lora", "use_mla_nope", "use_nGPT", "mtp_use_kda"], False),
    **dict.fromkeys(["up_proj_norm", "value_norm", "scale_router_input", "output_router_logits"], False),
}


def widths(*, hidden: int, heads: int, dense: int, expert: int) -> Config:
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "intermediate_size": dense,
        "moe_intermediate_size": expert,
        "moe_shared_expert_intermediate_size": expert,
    }


_MODELS: dict[str, Config] = {
    "flash": {
        **widths(hidden=2560, heads=32, dense=6144, expert=768),
        "num_hidden_layers": 42,
        "layer_group_size": 6,
        "first_k_dense_replace": 2,
        "num_experts": 512,
        "q_lora_rank": None,
        "num_nextn_predict_layers": 1,
        "max_position_embeddings": 262144,
        "kda_lower_bound": -5.0,
        "expert_swiglu_limit_list": [0] * 35 + [4] * 7,
        "share_expert_swiglu_limit_list": [0] * 34 + [5] * 6 + [7] * 2,
    },
    "tiny": {
        **widths(hidden=1536, heads=16, dense=4608, expert=512),
        "num_hidden_layers": 24,
        "layer_group_size": 4,
        "first_k_dense_replace": 1,
        "num_experts": 128,
        "q_lora_rank": 256,
        "num_nextn_predict_layers": 0,
        "max_position_embeddings": 131072,
        "kda_lower_bound": -5,  # an integer, which transformers rejects
        "expert_swiglu_limit_list": None,
        "share_expert_swiglu_limit_list": None,
    },
}
_SHRUNK = widths(hidden=256, heads=2, dense=384, expert=128) | {"num_experts": 32, "vocab_size": 2304}

SAMPLING: dict[str, Config] = {
    "flash": {"temperature": 0.6, "top_p": 0.95, "top_k": 20},
    "tiny": {"temperature": 1.0, "top_p": 0.95, "top_k": 20},
}


def build_config(model: str, layers: int | None = None, shrink: bool = False) -> Config:
    """A model cut to `layers` keeps its last clamp limits. Shrinking also tightens them, so that they bite."""
    config = deepcopy(_FAMILY | _MODELS[model])
    if shrink:
        config |= _SHRUNK
        layers = layers or config["layer_group_size"]
    if layers:
        config["num_hidden_layers"] = layers
    for key in ("expert_swiglu_limit_list", "share_expert_swiglu_limit_list"):
        if config[key]:
            limits = config[key][-config["num_hidden_layers"] :]
            config[key] = [limit / 5 for limit in limits] if shrink else limits
    return config | vocabulary(config["vocab_size"])


def ordinary_tokens(rows: int) -> int:
    """Returns how many of a head's rows belong to byte-pair tokens. The added tokens follow them."""
    return rows - ADDED_TOKENS - UNNAMED_ROWS


def vocabulary(rows: int) -> Config:
    return {"vocab_size": rows, "pad_token_id": ordinary_tokens(rows) + 1, "eos_token_id": ordinary_tokens(rows) + 4}
