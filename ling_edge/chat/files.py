"""The files beside the weights that turn conversations into tokens: tokenizer, template and sampling defaults."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ling_edge.chat.messages import checked_messages, functions, map_strings
from ling_edge.chat.template import Message, Template, Tool
from ling_edge.chat.vocabulary import Vocabulary
from ling_edge.engine.sampling import Sampling
from ling_edge.errors import LingEdgeError
from ling_edge.format.json_file import read_json
from ling_edge.text import read_text

CHAT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)
END_OF_TURN = "<|role_end|>"


class ChatFiles:
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.vocabulary = Vocabulary(folder / "tokenizer.json")
        if self.vocabulary.size > config["vocab_size"]:
            raise LingEdgeError(f"{folder / 'tokenizer.json'} has more tokens than the model. Use the model's own.")
        self.template = Template(_template_source(folder))
        generation = _optional_json(folder / "generation_config.json")
        try:
            self.sampling = Sampling().updated(
                **{key: generation.get(key) for key in ("temperature", "top_p", "top_k")}
            )
        except LingEdgeError as error:
            raise LingEdgeError(f"In {folder / 'generation_config.json'}, {error}") from None
        # The releases keep the stop id in config.json alone. Ling also ends on its padding token, <|endoftext|>.
        named = [self.vocabulary.tokenizer.token_to_id(token) for token in (END_OF_TURN, "<|endoftext|>")]
        listed = [settings.get("eos_token_id") for settings in (config, generation)]
        flat = (token for entry in named + listed for token in (entry if isinstance(entry, list) else [entry]))
        self.stops = frozenset(token for token in flat if isinstance(token, int))

    def encode_conversation(
        self, messages: str | Sequence[Message], tools: Sequence[Tool], think: bool, open_reply: bool = True
    ) -> list[int]:
        """Role markers typed inside a message or a tool stay text."""
        functions(tools)
        quoted, quoted_tools = map_strings((checked_messages(messages), tools), self.vocabulary.quote)
        return self.vocabulary.encode(self.template.render(quoted, quoted_tools, think, open_reply))

    def boundaries(self, tokens: Sequence[int]) -> list[int]:
        """Where messages begin."""
        opening = self.vocabulary.tokenizer.token_to_id("<role>")
        return [place for place, token in enumerate(tokens) if token == opening]


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _template_source(folder: Path) -> str:
    path = folder / "chat_template.jinja"
    source = read_text(path) if path.exists() else _optional_json(folder / "tokenizer_config.json").get("chat_template")
    if not isinstance(source, str):
        raise LingEdgeError(f"{path} is missing. Copy it from the model's release.")
    return source
