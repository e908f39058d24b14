"""Which lines are commands, and what a file looks like to the model."""

from hypothesis import given
from hypothesis import strategies as st

from ling_edge.cli.terminal.commands import Command, parse_line, read_attachment


@given(st.from_regex(r" ?/\w[^/\s]*(\s.*)?", fullmatch=True))
def test_a_slash_and_a_word_is_a_command_unless_the_slash_is_doubled(line):
    assert isinstance(parse_line(line), Command)
    assert parse_line(f"/{line.strip()}") == line.strip()


def test_paths_and_code_are_sent_as_they_are(tmp_path):
    for text in (f"{tmp_path.as_posix()}/x is what?", "// a comment\nint x;", "/* a comment */", "/// docs", "a /b"):
        assert parse_line(text) == text


def test_a_file_cannot_close_its_own_fence(tmp_path):
    (tmp_path / "a.md").write_text("```sh\nls\n```\n")
    assert read_attachment(tmp_path / "a.md") == "a.md:\n````\n```sh\nls\n```\n````"
