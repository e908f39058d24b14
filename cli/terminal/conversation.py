"""The conversation at the terminal, and its commands."""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ling_edge.cli.terminal.display import Bars, notify, show_error, show_table
from ling_edge.cli.terminal.replies import show_reply
from ling_edge.errors import LingEdgeError

if TYPE_CHECKING:
    from ling_edge.chat.model import Model
    from ling_edge.chat.template import Message
    from ling_edge.engine.sampling import Options

_HELP = {
    "/retry": "Answer the last message again",
    "/reset": "Forget the conversation",
    "/save FILE": "Write the conversation as JSON",
    "/load FILE": "Go on from a saved conversation",
    "/think [on|off]": "Switch reasoning",
    "/exit, Ctrl-D": "Leave",
    "Alt-Enter": "Add a line",
    "Ctrl-C": "Stop a reply",
}


class Conversation:
    """A conversation keeps the messages so far, answers new ones, and carries out the commands that are typed."""

    def __init__(
        self, model: "Model", system: str | None, think: bool, options: "Options", reasoning_budget: int | None = None
    ) -> None:
        self._model = model
        self._think = think
        self._reasoning_budget = reasoning_budget
        self._options = options
        self._opening: list[Message] = [{"role": "system", "content": system}] if system else []
        self._messages = self._opening
        self._retries = 0
        self._unanswered: list[Message] | None = None
        self._own_files: set[Path] = set()  # these hold this conversation, so /save may replace them

    def ask(self, text: str) -> bool:
        """Answers a new message, and returns whether the reply ran to its end."""
        self._retries = 0
        return self._answer([*self._messages, {"role": "user", "content": text}])

    def run(self) -> None:
        """Reads messages and commands from the terminal until the user leaves."""
        commands: dict[str, Callable[[str], object]] = {
            "/retry": self._retry,
            "/reset": self._reset,
            "/save": self._save,
            "/load": self._load,
            "/think": self._switch_thinking,
            "/help": lambda _: show_table(_HELP.items()),
        }
        notify("/help lists the commands. Alt-Enter adds a line, Ctrl-C stops a reply, and Ctrl-D leaves.")
        for text in _typed_messages():
            word, _, rest = text.strip().partition(" ")
            may_be_command = word.startswith("/") and "\n" not in rest
            try:
                if may_be_command and word.lower() in commands:
                    commands[word.lower()](rest.strip())
                elif may_be_command and _is_misspelt_command(word, rest, commands):
                    notify(f"There is no command {word}. /help lists them.")
                else:
                    self.ask(text)
            except LingEdgeError as error:
                show_error(f"{error} The conversation is as it was; /reset starts afresh.")
            except OSError as error:
                show_error(f"{rest.strip()}: {error.strerror}. Check the path, its permissions and the free space.")
            except KeyboardInterrupt:
                notify("[stopped]")

    def _answer(self, asked: "list[Message]") -> bool:
        options = self._options.copy()
        self._unanswered = asked
        seed = options.get("seed")
        if seed is not None:
            options["seed"] = seed + self._retries
        with Bars() as progress:
            stream = self._model.stream(
                asked, think=self._think, reasoning_budget=self._reasoning_budget, progress=progress, **options
            )
            finished = show_reply(stream)
        # A stopped reply is kept as far as it got, but half a retry must not replace a whole answer.
        keeps_part = stream.reply.usage.new_tokens > 0 and not self._retries
        if finished or keeps_part:
            self._messages = [*asked, stream.reply.message]
            self._unanswered = None
        return finished

    def _retry(self, _: str) -> None:
        asked = self._unanswered or self._messages
        if asked and asked[-1]["role"] == "assistant":
            asked = asked[:-1]
        if not any(message["role"] == "user" for message in asked):
            raise LingEdgeError("There is no message to answer again.")
        self._retries += 1
        self._answer(asked)

    def _reset(self, _: str) -> None:
        self._messages = self._opening
        self._unanswered = None
        self._own_files = set()

    def _save(self, name: str) -> None:
        from ling_edge.chat.saved import save_chat

        path = _path("/save", name)
        if path.exists() and path not in self._own_files:
            raise LingEdgeError(f"{path} exists, and does not hold this conversation. Choose another name.")
        if not self._messages:
            raise LingEdgeError("There is nothing to save yet.")
        save_chat(path, self._messages)
        self._own_files.add(path)
        notify(f"Saved {len(self._messages)} messages in {path}.")

    def _load(self, name: str) -> None:
        from ling_edge.chat.saved import load_chat

        path = _path("/load", name)
        self._messages, is_all = load_chat(path)
        self._unanswered = None
        self._own_files = {path} if is_all else set()
        if not is_all:
            notify("Only the messages' text and tool calls are used, and /save will not replace this file.")
        notify(f"Loaded {len(self._messages)} messages. The last begins: {self._messages[-1]['content'][:200]}")

    def _switch_thinking(self, setting: str) -> None:
        if setting.lower() not in ("", "on", "off"):
            raise LingEdgeError("/think takes on, off or nothing.")
        self._think = setting.lower() == "on" if setting else not self._think
        notify(f"Thinking is {'on' if self._think else 'off'}. The next turn reads the conversation again.")


def _is_misspelt_command(word: str, rest: str, commands: Iterable[str]) -> bool:
    """A message may begin with a slash too, as one about /etc/hosts does."""
    is_lone_word = not rest and re.fullmatch(r"/[a-z?]+", word)
    return bool(is_lone_word or difflib.get_close_matches(word, commands, n=1, cutoff=0.8))


def _path(command: str, name: str) -> Path:
    """Terminals put quotes around a file that is dragged in."""
    name = name.strip("'\"")
    if not name:
        raise LingEdgeError(f"Name a file, as in {command} chat.json.")
    path = Path(name).expanduser() if name.startswith(("~/", "~\\")) else Path(name)
    return Path(os.path.realpath(path))


def _typed_messages() -> Iterator[str]:
    """History stays in memory: what people tell a local model is not written to disk."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    output = create_output(always_prefer_tty=True)  # stdout may be a file that collects the answers
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=output)
    while True:
        try:
            text = session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        if text.strip() in ("/exit", "/quit"):
            return
        if text.strip():
            yield text
