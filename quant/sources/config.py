"""The settings of a release's config that transformers refuses. vLLM reads a config through transformers too."""

from typing import Any

from ling_edge.format.architecture import Architecture

_LIMIT_LISTS = ("expert_swiglu_limit_list", "share_expert_swiglu_limit_list")


def acceptable_to_transformers(config: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    """Returns the config with a float for KDA's bound, and with one clamp limit for each layer of the trunk."""
    mended = config | {"kda_lower_bound": float(architecture.decay_floor)}  # tiny's is an integer
    layers = architecture.layers
    for key in _LIMIT_LISTS:
        if config.get(key) is not None:
            limits = [limit or 0 for limit in config[key]]
            mended[key] = (limits + [0] * layers)[:layers]
    return mended
