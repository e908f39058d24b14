"""A model's text must not drive the terminal."""

from ling_edge.chat.events import Text
from ling_edge.chat.reply import Reply, ReplyStream
from ling_edge.cli.terminal.display import printable
from ling_edge.cli.terminal.replies import show_reply


def test_control_sequences_do_not_reach_a_terminal():
    assert printable("a\x1b]0;title\x07\x9b2J\r\tb\n[red]") == "a]0;title2J\tb\n[red]"


def test_a_piped_reply_loses_its_control_characters(capsys):
    events = [Text("a\x1b"), Text("[2J\t[red]b")]
    show_reply(ReplyStream(Reply(), events))
    assert capsys.readouterr().out == "a[2J\t[red]b\n"
