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


@pytest.fixture
def sent(miniature, monkeypatch):
    """The conversation and the settings of each request, whose reply is cut to two tokens."""
    requests = []
    stream = miniature.stream

    def record(messages, **settings):
        requests.append(([(message["role"], message["content"]) for message in messages], settings))
        return stream(messages, **settings | {"max_tokens": 2})

    monkeypatch.setattr(miniature, "stream", record)
    return requests


def test_no_mistyped_command_is_sent(typed, sent):
    slips = ["/sytem Be brief.", "/zzz top", "/", "/ help", " /undo2", "/save/chat.json", "/sistem one\x1b\rtwo"]
    err = typed(*slips, "/exit now", "/undo 3", "//usr is what?").err
    assert err.count("There is no command") == len(slips)
    assert "Did you mean /system?" in err
    assert err.count("takes nothing after it") == 2
    assert [messages for messages, _ in sent] == [[("user", "/usr is what?")]]


def test_the_system_message_changes_in_mid_conversation_and_outlasts_a_reset(typed, sent):
    lines = ["/system", "Hi", "/system Be brief.", "/system Be kind.", "/retry", "/reset", "/system", "Hi"]
    err = typed(*lines, "/system off", "/retry").err
    plain = [("user", "Hi")]
    kind = [("system", "Be kind."), *plain]
    assert [messages for messages, _ in sent] == [plain, kind, kind, plain]
    assert "There is no system message" in err
    assert "Be kind." in err


def test_settings_change_until_they_are_put_back_and_a_wrong_one_changes_nothing(typed, sent):
    changes = ["/set top-p=0,5", "/set max_tokens 2K", "/set reasoning_budget 7", "/set seed 3"]
    slips = {"/set top_p 2": "at most 1", "/set top_k 1.5": "whole", "/set heat 1": "no setting", "/set seed": "Give"}
    out, err = typed(*changes, *slips, "/set", "Hi", "/set top_p default", "Hi")
    first, second = (settings for _, settings in sent)
    assert first.items() >= dict(top_p=0.5, max_tokens=2048, reasoning_budget=7, seed=3, temperature=0).items()
    assert second["top_p"] is None
    assert all(cause in err for cause in slips.values())
    assert ["max_tokens", "2048"] in [line.split() for line in out.splitlines()]


def test_files_go_with_the_next_message_and_undo_takes_back_the_latest_thing(typed, sent, tmp_path):
    notes = tmp_path / "my notes.txt"
    notes.write_bytes("\ufeffone\r\n你好\r\n".encode())
    read = f"/read '{notes}'"
    err = typed("/undo", "Wrong", "/undo", read, read, "/undo", "Hi", "Wrong", "/undo", "Bye").err
    assert "nothing to undo" in err
    messages, _ = sent[-1]
    assert [role for role, _ in messages] == ["user", "assistant", "user"]
    assert (messages[0][1], messages[2][1]) == ("my notes.txt:\n```\none\n你好\n```\n\nHi", "Bye")


def test_a_file_that_cannot_be_read_is_explained_and_not_sent(typed, sent, miniature, tmp_path):
    miniature.context = 100
    contents = {
        "is empty": b"\n",
        "not UTF-8": "Hi".encode("utf-16"),
        "--context": b"7 " * 100,
        "8 MiB": bytes(9 << 20),
    }
    for number, data in enumerate(contents.values()):
        (tmp_path / str(number)).write_bytes(data)
    paths = [tmp_path, *(tmp_path / str(number) for number in range(len(contents) + 1))]
    err = typed("/read", *(f"/read {path}" for path in paths), "Hi").err
    assert all(cause in err for cause in (*contents, "Name a file", f"{tmp_path} is not a file", "No such file"))
    assert sent[0][0] == [("user", "Hi")]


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
