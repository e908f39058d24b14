"""The conversation at the terminal, and its commands."""

from collections.abc import Callable, Iterator
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ling_edge.cli.terminal.commands import (
    Command,
    describe_unknown,
    parse_line,
    parse_path,
    parse_setting,
    read_attachment,
)
from ling_edge.cli.terminal.display import Bars, notify, show_error, show_table
from ling_edge.cli.terminal.replies import show_reply
from ling_edge.errors import LingEdgeError

if TYPE_CHECKING:
    from ling_edge.chat.model import Model
    from ling_edge.chat.template import Message
    from ling_edge.engine.sampling import Options

_EXITS = ("/exit", "/quit")
_PREVIEW = 200  # characters
_READS_AGAIN = "The next turn reads the conversation again."
_HELP = {
    "/read FILE": "Send a text file with the next message",
    "/system [TEXT|off]": "Show, set or remove the system message",
    "/set [NAME VALUE]": "Show the sampling settings, or change one",
    "/retry": "Answer the last message again",
    "/undo": "Take back the last message and its reply",
    "/reset": "Forget the conversation",
    "/save FILE": "Write the conversation as JSON",
    "/load FILE": "Go on from a saved conversation",
    "/think [on|off]": "Switch reasoning",
    "/exit, Ctrl-D": "Leave",
    "//TEXT": "Send a message that starts with a slash",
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
        self._attachments: list[str] = []  # the files that go with the next message
        self._retries = 0
        self._unanswered: list[Message] | None = None
        self._own_files: set[Path] = set()  # these hold this conversation, so /save may replace them

    def ask(self, text: str) -> bool:
        """Answers a new message, and returns whether the reply ran to its end."""
        self._retries = 0
        content = "\n\n".join([*self._attachments, text])
        self._attachments = []
        return self._answer([*self._messages, {"role": "user", "content": content}])

    def run(self) -> None:
        """Reads messages and commands from the terminal until the user leaves."""
        notify("/help lists the commands. Alt-Enter adds a line, Ctrl-C stops a reply, and Ctrl-D leaves.")
        for line in map(parse_line, _typed_lines()):
            try:
                if isinstance(line, str):
                    self.ask(line)
                elif line.name in _EXITS and not line.argument:
                    return
                else:
                    self._carry_out(line)
            except LingEdgeError as error:
                advice = " The conversation is as it was; /reset starts afresh." if isinstance(line, str) else ""
                show_error(f"{error}{advice}")
            except OSError as error:
                place = f"{line.argument}: " if isinstance(line, Command) else ""
                show_error(f"{place}{error.strerror}. Check the path, its permissions and the free space.")
            except KeyboardInterrupt:
                notify("[stopped]")

    def _carry_out(self, command: Command) -> None:
        plain: dict[str, Callable[[], object]] = {
            "/retry": self._retry,
            "/undo": self._undo,
            "/reset": self._reset,
            "/help": lambda: show_table(_HELP.items()),
        }
        with_argument: dict[str, Callable[[str], object]] = {
            "/read": self._read,
            "/system": self._set_system,
            "/set": self._set,
            "/think": self._switch_thinking,
            "/save": self._save,
            "/load": self._load,
        }
        if command.name in with_argument:
            with_argument[command.name](command.argument)
        elif command.name not in (*plain, *_EXITS):
            notify(describe_unknown(command.name, [*plain, *with_argument, *_EXITS]))
        elif command.argument:
            raise LingEdgeError(f"{command.name} takes nothing after it.")
        else:
            plain[command.name]()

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

    def _retry(self) -> None:
        asked = self._unanswered or self._messages
        if asked and asked[-1]["role"] == "assistant":
            asked = asked[:-1]
        if not any(message["role"] == "user" for message in asked):
            raise LingEdgeError("There is no message to answer again.")
        self._retries += 1
        self._answer(asked)

    def _undo(self) -> None:
        """Takes back the latest of a file that was read, a message that got no reply, and a message with its reply."""
        if self._attachments:
            self._attachments.pop()
            notify("The last file that was read will not be sent.")
            return
        messages = self._unanswered or self._messages
        asked_at = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if not asked_at:
            raise LingEdgeError("There is nothing to undo.")
        self._messages = messages[: asked_at[-1]]
        self._unanswered = None
        notify(f"Took back the message that begins: {messages[asked_at[-1]]['content'][:_PREVIEW]}")

    def _reset(self) -> None:
        self._messages = self._opening
        self._unanswered = None
        self._attachments = []
        self._own_files = set()

    def _read(self, name: str) -> None:
        path = parse_path("/read", name, "notes.txt")
        attachment = read_attachment(path)
        tokens = len(self._model.encode(attachment))
        if tokens >= self._model.context:
            raise LingEdgeError(
                f"{path} has {tokens:,} tokens, and the context holds {self._model.context:,}. "
                "Read a part of it, or start again with a larger --context."
            )
        self._attachments.append(attachment)
        notify(f"Read {path.name}, {tokens:,} tokens. It will be sent with your next message.")

    def _set_system(self, text: str) -> None:
        if not text:
            has_one = self._messages and self._messages[0]["role"] == "system"
            notify(self._messages[0]["content"] if has_one else "There is no system message. /system TEXT sets one.")
            return
        self._opening = [] if text.lower() == "off" else [{"role": "system", "content": text}]
        self._messages = self._with_opening(self._messages)
        if self._unanswered:
            self._unanswered = self._with_opening(self._unanswered)
        notify(f"The system message is {'set' if self._opening else 'off'}. {_READS_AGAIN}")

    def _with_opening(self, messages: "list[Message]") -> "list[Message]":
        return [*self._opening, *dropwhile(lambda message: message["role"] == "system", messages)]

    def _set(self, argument: str) -> None:
        if not argument:
            show_table(self._settings().items())
            return
        name, value = parse_setting(argument, self._settings())
        if name == "reasoning_budget":
            self._reasoning_budget = cast("int | None", value)
        else:
            options = cast("Options", {**self._options, name: value})
            self._model.checked_sampling(options)
            self._options = options
        notify(f"{name} is {self._settings()[name]}.")

    def _settings(self) -> dict[str, str]:
        """Returns the settings that are in force, as they are shown."""
        values = vars(self._model.checked_sampling(self._options)) | {"reasoning_budget": self._reasoning_budget}
        del values["logit_bias"]  # which is no number
        return {name: "not set" if value is None else str(value) for name, value in values.items()}

    def _save(self, name: str) -> None:
        from ling_edge.chat.saved import save_chat

        path = parse_path("/save", name, "chat.json")
        if path.exists() and path not in self._own_files:
            raise LingEdgeError(f"{path} exists, and does not hold this conversation. Choose another name.")
        if not self._messages:
            raise LingEdgeError("There is nothing to save yet.")
        save_chat(path, self._messages)
        self._own_files.add(path)
        notify(f"Saved {len(self._messages)} messages in {path}.")

    def _load(self, name: str) -> None:
        from ling_edge.chat.saved import load_chat

        path = parse_path("/load", name, "chat.json")
        self._messages, is_all = load_chat(path)
        self._unanswered = None
        self._own_files = {path} if is_all else set()
        if not is_all:
            notify("Only the messages' text and tool calls are used, and /save will not replace this file.")
        notify(f"Loaded {len(self._messages)} messages. The last begins: {self._messages[-1]['content'][:_PREVIEW]}")

    def _switch_thinking(self, setting: str) -> None:
        if setting.lower() not in ("", "on", "off"):
            raise LingEdgeError("/think takes on, off or nothing.")
        self._think = setting.lower() == "on" if setting else not self._think
        notify(f"Thinking is {'on' if self._think else 'off'}. {_READS_AGAIN}")


def _typed_lines() -> Iterator[str]:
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
        if text.strip():
            yield text
