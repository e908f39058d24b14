"""The config that stands for a ling-edge model in transformers."""

from typing import Any, Self

from transformers import PreTrainedConfig

from ling_edge.format.json_file import read_json
from ling_edge.format.manifest import Manifest
from ling_edge.transformers.files import HUB_OPTIONS, Name, local_folder

# Only these keys are taken from config.json. Others, such as auto_map and custom_pipelines, can name code to run.
_DESCRIPTIVE_KEYS = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_experts",
    "num_experts_per_tok",
    "max_position_embeddings",
    "eos_token_id",
    "pad_token_id",
)
_GIVEN_AGAIN = (*HUB_OPTIONS, "_from_auto")  # by the Auto class, when it goes on to load the model


class LingEdgeConfig(PreTrainedConfig):
    """This config describes a model to the tools that ask for its sizes. Changing it does not change the model."""

    model_type = "ling_edge"

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Name, **options: Any) -> Self | tuple[Self, dict[str, Any]]:  # type: ignore[override]
        folder = local_folder(pretrained_model_name_or_path, options, weights=False)
        Manifest.read(folder)  # which explains what is wrong with an unfinished conversion
        settings = read_json(folder / "config.json")
        described = {key: settings.get(key) for key in _DESCRIPTIVE_KEYS}
        config = cls.from_dict(described, name_or_path=pretrained_model_name_or_path)
        if options.pop("return_unused_kwargs", False):
            return config, {key: value for key, value in options.items() if key not in _GIVEN_AGAIN}
        return config
