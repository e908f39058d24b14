"""Finds a checkpoint's chat template and special tokens, in each place where transformers looks for them."""

from pathlib import Path
from typing import Any

from ling_edge.chat.template import Template
from ling_edge.errors import LingEdgeError
from ling_edge.format.integrity import refuse_pointer
from ling_edge.format.json_file import read_json
from ling_edge.format.verification import TOOL_TEMPLATE
from ling_edge.text import read_text

NAMED_TEMPLATES = "additional_chat_templates"  # transformers' subfolder; a model folder has no subfolders
PUBLISHED_TOOL_TEMPLATE = f"{NAMED_TEMPLATES}/{TOOL_TEMPLATE}"
_QUESTION = {"role": "user", "content": "Hello"}
_SYSTEM = {"role": "system", "content": "Be brief."}


def read_template(folder: Path) -> Template:
    """Returns the folder's template. One that renders nothing is refused, before any long work depends on it."""
    settings = optional_json(folder / "tokenizer_config.json")
    special_tokens = _special_tokens(folder, settings)
    path, sources = _sources(folder, settings)
    try:
        template = Template(sources["default"], sources.get("tool_use"), special_tokens)
        try:
            template.render([_QUESTION], (), think=True)
        except LingEdgeError:
            template.render([_SYSTEM, _QUESTION], (), think=True)  # some insist on a system message
    except LingEdgeError as error:
        raise LingEdgeError(f"{path}: {error} Mend it, or copy it again from the model's release.") from None
    return template


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _sources(folder: Path, settings: dict[str, Any]) -> tuple[Path, dict[str, str]]:
    """Returns the file that holds the default template, and the templates by name."""
    path = folder / "chat_template.jinja"
    if path.exists():
        refuse_pointer(path)
        sources = {"default": read_text(path)}
        for file in (folder / TOOL_TEMPLATE, folder / PUBLISHED_TOOL_TEMPLATE):
            if file.exists():
                sources["tool_use"] = read_text(file)
        return path, sources
    if settings.get("chat_template") is not None:
        return _named_sources(folder / "tokenizer_config.json", settings)
    processor_file = folder / "chat_template.json"  # where vision-language releases keep it
    if processor_file.exists():
        return _named_sources(processor_file, read_json(processor_file))
    raise LingEdgeError(f"{path} is missing. Copy it from the model's release.")


def _named_sources(path: Path, settings: dict[str, Any]) -> tuple[Path, dict[str, str]]:
    entry = settings.get("chat_template")
    if isinstance(entry, list):
        sources = {str(item.get("name")): item.get("template") for item in entry if isinstance(item, dict)}
    elif isinstance(entry, dict):
        sources = entry
    else:
        sources = {"default": entry}
    texts = {name: source for name, source in sources.items() if isinstance(source, str)}
    if "default" not in texts or len(texts) < len(sources):
        raise LingEdgeError(
            f'In {path}, "chat_template" must be a string, or a list of objects with a "name" and a "template" of '
            'which one is named "default". Mend it, or copy it again from the model\'s release.'
        )
    return path, texts


def _special_tokens(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """Returns the text of bos_token, eos_token and the like."""
    layers = [settings]
    if "added_tokens_decoder" not in settings:  # with that key, transformers ignores the older file
        layers.append(optional_json(folder / "special_tokens_map.json"))
    entries = dict[str, Any]()
    for layer in layers:
        entries |= {key: value for key, value in layer.items() if key.endswith("_token")}
        extra = layer.get("extra_special_tokens")
        if isinstance(extra, dict):
            entries |= extra
    tokens = {}
    for name, entry in entries.items():
        text = entry.get("content") if isinstance(entry, dict) else entry
        if isinstance(text, str):  # others, such as add_bos_token, are switches
            tokens[name] = text
    return tokens
