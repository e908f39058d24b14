"""Routes the Auto classes to ling-edge for its own models, and leaves every other checkpoint to transformers.

The Auto classes choose by config.json, which a converted model shares with its checkpoint. Registering a class for
Ling's model type would therefore take over the checkpoint too, so the loaders that read the config are wrapped instead.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoProcessor, AutoTokenizer, TokenizersBackend

from ling_edge.chat.template_files import optional_json
from ling_edge.format.verification import TOOL_TEMPLATE
from ling_edge.text import read_text
from ling_edge.transformers.configuration import LingEdgeConfig
from ling_edge.transformers.files import Name, is_ling_edge_model, local_folder
from ling_edge.transformers.modeling import LingEdgeForCausalLM


def register() -> None:
    AutoConfig.register(LingEdgeConfig.model_type, LingEdgeConfig)
    AutoModelForCausalLM.register(LingEdgeConfig, LingEdgeForCausalLM)
    _route(AutoConfig, LingEdgeConfig.from_pretrained)
    _route(AutoTokenizer, _load_tokenizer)
    _route(AutoProcessor, _load_tokenizer)  # a text model's processor is its tokenizer


def _route(auto_class: Any, load: Callable[..., Any]) -> None:
    original = auto_class.from_pretrained.__func__

    @functools.wraps(original)
    def from_pretrained(cls: type, pretrained_model_name_or_path: Name, *arguments: Any, **options: Any) -> Any:
        if is_ling_edge_model(pretrained_model_name_or_path, options):
            return load(pretrained_model_name_or_path, *arguments, **options)
        return original(cls, pretrained_model_name_or_path, *arguments, **options)

    auto_class.from_pretrained = classmethod(from_pretrained)


def _load_tokenizer(name: Name, **options: Any) -> TokenizersBackend:
    """Loads tokenizer.json with transformers' own class, whichever class the folder asks for."""
    for key in ("trust_remote_code", "code_revision", "use_fast", "config"):
        options.pop(key, None)
    tokenizer = TokenizersBackend.from_pretrained(name, **options)
    if "chat_template" not in options:
        _add_templates(tokenizer, local_folder(name, options, weights=False))
    return tokenizer


def _add_templates(tokenizer: TokenizersBackend, folder: Path) -> None:
    """Adds the templates that a model folder keeps where transformers' tokenizers do not look."""
    if tokenizer.chat_template is None:
        tokenizer.chat_template = optional_json(folder / "chat_template.json").get("chat_template")
    if isinstance(tokenizer.chat_template, str) and (folder / TOOL_TEMPLATE).exists():
        tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": read_text(folder / TOOL_TEMPLATE)}
