"""The files beside the weights that turn conversations into tokens: tokenizer, template and sampling defaults."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ling_edge.chat.messages import checked_messages, functions, map_strings
from ling_edge.chat.template import Message, Tool
from ling_edge.chat.template_files import PUBLISHED_TOOL_TEMPLATE, optional_json, read_template
from ling_edge.chat.vocabulary import Vocabulary
from ling_edge.engine.sampling import Sampling
from ling_edge.errors import LingEdgeError
from ling_edge.format.verification import SETTINGS_FILES, TOKENIZER_FILES

CHAT_FILES = (*TOKENIZER_FILES, *SETTINGS_FILES)  # of a model folder
PUBLISHED_CHAT_FILES = (*CHAT_FILES, PUBLISHED_TOOL_TEMPLATE)  # of a checkpoint
END_OF_TURN = "<|role_end|>"


class ChatFiles:
    """The chat files are a model's vocabulary, template, sampling defaults and stop tokens, read from its folder."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.vocabulary = Vocabulary(folder / "tokenizer.json")
        if self.vocabulary.size > config["vocab_size"]:
            raise LingEdgeError(f"{folder / 'tokenizer.json'} has more tokens than the model. Use the model's own.")
        self.template = read_template(folder)
        generation_path = folder / "generation_config.json"
        generation = optional_json(generation_path)
        defaults = {key: generation.get(key) for key in ("temperature", "top_p", "top_k")}
        try:
            self.sampling = Sampling().updated(**defaults)
        except LingEdgeError as error:
            raise LingEdgeError(f"In {generation_path}, {error}") from None
        # The releases keep the stop id in config.json alone. Ling also ends on its padding token, <|endoftext|>.
        stops = {self.vocabulary.tokenizer.token_to_id(token) for token in (END_OF_TURN, "<|endoftext|>")}
        stops.update(_stop_ids(folder / "config.json", config))
        stops.update(_stop_ids(generation_path, generation))
        self.stops = frozenset(token for token in stops if token is not None)

    def encode_conversation(
        self, messages: str | Sequence[Message], tools: Sequence[Tool], think: bool, open_reply: bool = True
    ) -> list[int]:
        """Returns the tokens of the rendered conversation. Markers typed inside a message or a tool stay text."""
        return self.encode_checked(checked_messages(messages), tools, think, open_reply)

    def encode_checked(
        self, messages: Sequence[Message], tools: Sequence[Tool], think: bool, open_reply: bool = True
    ) -> list[int]:
        """Does the same for messages that come from `checked_messages`."""
        functions(tools)
        quoted_messages = map_strings(messages, self.vocabulary.quote)
        quoted_tools = map_strings(tools, self.vocabulary.quote)
        text = self.template.render(quoted_messages, quoted_tools, think, open_reply)
        return self.vocabulary.encode(self.vocabulary.restore_quotes(text))

    def boundaries(self, tokens: Sequence[int]) -> list[int]:
        """Returns the positions at which messages begin."""
        opening = self.vocabulary.tokenizer.token_to_id("<role>")
        return [place for place, token in enumerate(tokens) if token == opening]


def _stop_ids(path: Path, settings: dict[str, Any]) -> list[int]:
    entry = settings.get("eos_token_id")
    if entry is None:
        return []
    ids = entry if isinstance(entry, list) else [entry]
    if not all(type(token) is int for token in ids):
        raise LingEdgeError(f"In {path}, eos_token_id is {entry!r}, and must be a token id or a list of them.")
    return ids
