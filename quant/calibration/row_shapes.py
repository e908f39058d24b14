"""Turns a row of a data set into a document. It knows the names that public data sets give their columns and roles."""

import json
import re
from typing import Any

from ling_edge.chat.messages import checked_messages
from ling_edge.errors import LingEdgeError
from ling_edge.quant.calibration.documents import Conversation, Document, Origin

WANTED = (
    'A row must be a string, a list of messages, or an object with "text", "messages", "conversations", or a pair such '
    'as "instruction" and "output" or "prompt" and "completion".'
)

# Where a row has several keys of one group, the earliest counts.
TEXT_KEYS = ("text", "content", "contents", "body", "document", "article", "story", "sentence", "markdown", "code")
_TURNS_KEYS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns", "contents")
_PROMPT_KEYS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "user", "human")
_CONTEXT_KEYS = ("input", "context")
_ANSWER_KEYS = (
    *("output", "response", "completion", "chosen", "solution", "answer"),
    *("outputs", "targets", "target", "assistant"),
)
_SYSTEM_KEYS = ("system", "system_prompt", "system_message")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
ROW_KEYS = frozenset(
    (*TEXT_KEYS, *_TURNS_KEYS, *_PROMPT_KEYS, *_CONTEXT_KEYS, *_ANSWER_KEYS, *_SYSTEM_KEYS, *_REASONING_KEYS)
) | {"history", "tools"}
WRAPPER_KEYS = frozenset(
    ("data", "dataset", "rows", "row", "records", "items", "entries", "examples", "instances", "samples", "results")
) | {"train", "validation", "dev", "test", "text", "texts", "documents", "conversations", "chats", "dialogues"}

_SPEAKER_KEYS = ("role", "from", "speaker")
_SPEECH_KEYS = ("content", "value", "text", "parts", "message")
_CALLERS = ("function_call", "tool_call")  # their turn's text is the call, as JSON
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "bot", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
_TRANSCRIPT_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_OPENS_LIST = re.compile(r'\s*\[\s*["\[{]')
_WORD = re.compile(r"[!-~]{0,40}")
_KEYS_SHOWN = 8

Row = dict[str, Any]


def to_document(row: Any, origin: Origin) -> Document:
    """Raises LingEdgeError, with the cause, if the row is unusable."""
    if isinstance(row, str) and row.strip():
        return row
    if _is_conversation(row):
        return Conversation(checked_messages(_turns(row, "messages")), [], origin)
    if not isinstance(row, dict):
        raise LingEdgeError(f"It is {json.dumps(row)[:40]}, which is neither text nor a conversation.")
    columns = _lowercase(row)
    # Some data sets offer a row both ways, and then "messages" is preferred to "text", and "text" to the rest.
    if _first(columns, ("messages",)):
        messages = _turns(columns["messages"], "messages")
    elif _text(columns, ("text",)):
        return columns["text"]
    else:
        messages = _composed(columns)
    if messages:
        tools = _parsed(columns.get("tools") or [], "tools")
        if not isinstance(tools, list):
            raise LingEdgeError('"tools" is not a list.')
        return Conversation(checked_messages(messages), tools, origin)
    text = _text(columns, (*TEXT_KEYS, "completion"))
    if text is None:
        raise LingEdgeError(f"It holds no text, no messages and no prompt with its answer. {_describe(row)}")
    return text


def row_holders(value: Any) -> set[str | None]:
    """Returns the keys under which a value that is no row holds rows. An array's elements have the key None."""
    if isinstance(value, list):
        holds_rows = value and isinstance(value[0], str | list | dict) and not _is_conversation(value)
        return {None} if holds_rows else set()
    if not isinstance(value, dict):
        return set()
    nested = {key for key, item in value.items() if item and isinstance(item, list | dict)}
    named = {key for key in nested if key.lower() in WRAPPER_KEYS}
    if len(nested) == len(value) and ROW_KEYS.isdisjoint(map(str.lower, value)):
        # Under an unknown key, a list of single words holds tags, tokens or the names of columns.
        return named | {key for key in nested if not _is_list_of_words(value[key])}
    return {key for key in named if key.lower() not in _TURNS_KEYS or not _has_speakers(value[key])}


def _is_list_of_words(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) and _WORD.fullmatch(item) for item in value)


def _composed(row: Row) -> list[Row]:
    """Returns the messages of a row that spreads them over several columns, or none if it has no exchange."""
    turns_key = next((key for key in _TURNS_KEYS if _may_be_turns(row.get(key))), None)
    answer_key = _first(row, _ANSWER_KEYS)
    if turns_key:
        messages = _turns(row[turns_key], turns_key)
        if answer_key and messages[-1]["role"] != "assistant":
            messages += _answer(row, answer_key)
    elif answer_key:
        messages = _exchange(row, answer_key)
    else:
        return []
    system = _text(row, _SYSTEM_KEYS)
    if system and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _may_be_turns(value: Any) -> bool:
    """Some data sets use the same keys for a plain text, or for the number of turns."""
    if isinstance(value, str):
        return bool(_OPENS_LIST.match(value))
    return bool(value) and isinstance(value, list | dict)


def _exchange(row: Row, answer_key: str) -> list[Row]:
    answer = _answer(row, answer_key)
    if any(message["role"] == "user" for message in answer):
        return answer  # preference data sets repeat the prompt in the chosen conversation
    prompt_key = _first(row, _PROMPT_KEYS)
    if prompt_key is None:
        return []
    history = _turns(row["history"], "history") if _first(row, ("history",)) else []
    prompt = row[prompt_key]
    if not isinstance(prompt, str):
        return [*history, *_turns(prompt, prompt_key), *answer]
    context = _text(row, tuple(key for key in _CONTEXT_KEYS if key != prompt_key))
    if context:
        prompt = f"{prompt}\n\n{context}"
    asked = _transcript(prompt) or [{"role": "user", "content": prompt}]
    return [*history, *asked, *answer]


def _answer(row: Row, key: str) -> list[Row]:
    answer = row[key]
    if isinstance(answer, dict):
        answer = [answer]
    if isinstance(answer, list):
        if not _has_speakers(answer):
            raise LingEdgeError(f'"{key}" is neither a string nor a list of messages.')
        return _turns(answer, key)
    reply = {"role": "assistant", "content": str(answer), "reasoning_content": _text(row, _REASONING_KEYS)}
    return _transcript(str(answer)) or [reply]


def _transcript(text: str) -> list[Row]:
    """Returns the turns of a text in the form "Human: ... Assistant: ...", or none if it has another form."""
    if not text.lstrip().startswith("Human:"):
        return []
    _, *parts = _TRANSCRIPT_SPEAKER.split(text)
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": _ROLES[speaker.lower()], "content": said} for speaker, said in turns if said.strip()]


def _turns(value: Any, name: str) -> list[Row]:
    """A list may hold messages, exchanges of a prompt and its answer, or strings that the two sides say in turn."""
    turns = _parsed(value, name)
    if not turns or not isinstance(turns, list):
        raise LingEdgeError(f'"{name}" is not a list of messages.')
    if all(isinstance(turn, str) for turn in turns):
        return _alternating(turns)
    messages = list[Row]()
    for turn in turns:
        if isinstance(turn, list) and len(turn) == 2 and all(isinstance(said, str) for said in turn):
            messages += _alternating(turn)
        elif not isinstance(turn, dict):
            raise LingEdgeError(f'"{name}" is not a list of messages.')
        elif _speaker(turn):
            messages.append(_message(turn))
        else:
            messages += _paired_turn(turn, name)
    return messages


def _alternating(texts: list[str]) -> list[Row]:
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


def _paired_turn(turn: Row, name: str) -> list[Row]:
    messages = _composed(_lowercase(turn))
    if not messages:
        raise LingEdgeError(f'A turn in "{name}" has no "role" or "from". {_describe(turn)}')
    return messages


def _message(turn: Row) -> Row:
    speaker = _speaker(turn)
    if speaker not in _ROLES:
        raise LingEdgeError(f"The role {speaker[:40]!r} is not system, user, assistant, tool or a usual name for one.")
    message = turn | {"role": _ROLES[speaker]}
    speech_key = _first(turn, _SPEECH_KEYS)
    if speech_key:
        message["content"] = turn[speech_key]
    elif not turn.keys().isdisjoint(_SPEECH_KEYS):
        message.setdefault("content", "")
    if speaker in _CALLERS:
        calls = _parsed(message.get("content"), speaker)
        return {"role": "assistant", "tool_calls": calls if isinstance(calls, list) else [calls]}
    message["tool_calls"] = _parsed(turn.get("tool_calls") or [], "tool_calls")
    return message


def _is_conversation(value: Any) -> bool:
    return _has_speakers(value) and any(_speaker(turn) in _ROLES for turn in value)


def _has_speakers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and bool(_speaker(value[0]))


def _speaker(turn: Any) -> str:
    speaker = _text(turn, _SPEAKER_KEYS) if isinstance(turn, dict) else None
    return (speaker or "").lower()


def _first(row: Row, keys: tuple[str, ...]) -> str | None:
    """Returns the first of the keys that has a value. Tables fill the columns that a row lacks with empty ones."""
    return next((key for key in keys if row.get(key) not in (None, "", [], {})), None)


def _text(row: Row, keys: tuple[str, ...]) -> str | None:
    values = map(row.get, keys)
    return next((value for value in values if isinstance(value, str) and value.strip()), None)


def _lowercase(row: Row) -> Row:
    return {key.lower(): value for key, value in row.items()} | row


def _parsed(value: Any, name: str) -> Any:
    """Tables with a fixed schema keep nested values as JSON in a string."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise LingEdgeError(f'"{name}" is a string that is not JSON.') from None


def _describe(row: Row) -> str:
    shown = list(row)[:_KEYS_SHOWN]
    keys = [json.dumps(key[:40]) if _first(row, (key,)) else f"{json.dumps(key[:40])} (empty)" for key in shown]
    return f"It has {', '.join(keys) or 'no keys'}."
