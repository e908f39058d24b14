"""The conversation at the terminal: its commands, and its keys on a pseudo-terminal."""

import json
import os
import sys
from pathlib import Path

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

from ling_edge.cli.terminal.conversation import Conversation


@pytest.fixture
def typed(miniature, capsys):
    """Types the lines into a new conversation, and returns all that was printed."""

    def run(*lines):
        with create_pipe_input() as keyboard, create_app_session(input=keyboard):
            keyboard.send_text("".join(f"{line}\r" for line in (*lines, "/exit")))
            Conversation(miniature, None, True, {"temperature": 0}).run()
        return capsys.readouterr()

    return run


def test_saving_loading_and_retrying(typed, tmp_path):
    path = tmp_path / "my chät.json"
    typed("My name is Alice.", f"/save {path}", "/think off", "/retry", f"/save '{path}'")
    assert json.loads(path.read_bytes())["messages"] == [
        {"role": "user", "content": "My name is Alice."},
        {"role": "assistant", "content": "Nice to meet you, Alice!"},
    ]
    out = typed(f"/load {path}", "What is my name?", "/reset", "What is my name?").out
    answers = [line for line in out.splitlines() if line.startswith("Your name")]
    assert answers == ["Your name is Alice.", "Your name is new to me."]


def test_a_loaded_file_that_holds_more_than_messages_is_never_replaced(typed, tmp_path):
    path = tmp_path / "request.json"
    text = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "title": "mine"})
    path.write_text(text)
    assert "exists" in typed(f"/load {path}", "/retry", f"/save {path}").err
    assert path.read_text() == text


def test_slips_in_commands_are_explained_and_lose_nothing(typed, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    causes = {
        f"/save {notes}": "exists",
        f"/load {notes}": "not JSON",
        f"/load {tmp_path}": "not a file",
        f"/save {tmp_path}/no/x": "No such",
        "/save": "Name a file",
        "/think so": "on, off",
        "/x": "no command /x",
        "/sav a.json": "no command /sav",
    }
    out, err = typed("/retry", "My name is Alice.", *causes, "/help", "What is my name?")
    for cause in ("no message", *causes.values()):
        assert cause in err
    assert "Answer the last message again" in out
    assert "Your name is Alice." in out
    assert notes.read_text() == "mine"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_conversation_at_a_terminal(quantized):
    pexpect = pytest.importorskip("pexpect")
    arguments = ["-m", "tests.support.slow_chat", "chat", str(quantized("miniature")), "--temperature", "0"]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    child = pexpect.spawn(
        sys.executable, arguments, cwd=Path(__file__).parents[3], env=environment, encoding="utf-8", timeout=120
    )

    def turn(keys, *expected):
        child.expect_exact("\x1b[?2004h")  # the line editor is ready
        child.send(keys)
        for text in expected:
            child.expect_exact(text)

    turn("My name is Alicx\x7fe.\r", "\x1b[2m", "Nice to meet you, Alice!", "tokens/s")
    turn("What is my name?\r", "Your name is Alice.")
    turn("/reset\r")
    turn("\x1b[A\x1b[A\r", "Your name is new to me.")
    turn("Count to 100.\r", "1, 2, 3")
    child.sendintr()
    child.expect_exact("stopped]")
    turn("/reset\r")
    turn("\x1b[200~one\rtwo\rthree\x1b[201~\r", "tokens/s")
    turn("\x04")
    child.expect(pexpect.EOF)
    assert "tokens/s" not in child.before  # the three pasted lines were one message
    child.close()
    assert child.exitstatus == 0
