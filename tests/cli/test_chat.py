"""`ling-edge chat` with a prompt or piped input."""

import io
import os
import re
import subprocess
import sys
import threading
import time

import pytest

from tests.support.backends import ON_GPU
from tests.support.command import ling, refused


def test_one_answer_goes_to_stdout_and_the_rest_to_stderr(quantized):
    result = ling(
        "chat", quantized("miniature"), "--prompt", "What is 9 - 4?", "--system", "You are a helpful assistant."
    )
    assert (result.code, result.out) == (0, "9 - 4 = 5.\n")
    assert "I need to subtract." in result.err
    assert "tokens/s" in result.err
    assert ("Running on the CPU: " in result.err) != ON_GPU


@pytest.mark.parametrize("stdin", ["你好\n", "\ufeff你好\r\n", "你好"])
def test_piped_input_as_people_save_it(quantized, stdin):
    result = ling("chat", quantized("miniature"), "--no-think", "--seed", 1, stdin=stdin.encode())
    assert result.out == "你好！很高兴见到你。😊\n"
    assert "用户" not in result.err


def test_max_tokens_bounds_the_answer(quantized):
    result = ling("chat", quantized("miniature"), "--prompt", "Count to 100.", "--no-think", "--max-tokens", 4)
    assert result.out == "1, 2\n"
    assert "cut off" in result.err


def test_a_reasoning_budget_cuts_the_thinking_short(quantized):
    options = ["--prompt", "What is 9 - 4?", "--temperature", 0, "--max-tokens", 40, "--reasoning-budget", 2]
    result = ling("chat", quantized("miniature"), *options)
    assert "I need" in result.err
    assert "I need to subtract." not in result.err
    assert result.out.strip()


@pytest.mark.skipif(ON_GPU, reason="needs a machine without a GPU")
def test_asking_for_cuda_without_it_says_why_before_any_work(checkpoint, tmp_path):
    assert "CUDA cannot be used: " in refused("chat", checkpoint(), "--device", "cuda", "--prompt", "Hi")
    assert not (tmp_path / "cache").exists()


def answer(model, *options, stdin=b""):
    """Returns the greedy answer, the count of the prompt's tokens, and stderr."""
    result = ling("chat", model, "--temperature", 0, "--max-tokens", 30, *options, stdin=stdin)
    assert result.code == 0, result.err
    return result.out, re.search(r"prompt of (\d+)", result.err)[1], result.err


def test_a_long_prompt_outlasts_the_command_with_cache_disk(quantized):
    options = "--system", "7 " * 200, "--prompt", "Hi", "--max-tokens", 1, "--cache-disk", "1GB"
    first, second = (ling("chat", quantized("miniature"), *options).err for _ in range(2))
    first_read, second_read = (re.search(r"prompt of (\d+)|$", err)[1] or 0 for err in (first, second))
    assert int(first_read) > 256 > int(second_read)


def test_piped_input_follows_the_prompt(quantized):
    *piped, err = answer(quantized("miniature"), "--prompt", "My name is Bob.", stdin=b"What is 9 - 4?\n")
    *whole, _ = answer(quantized("miniature"), "--prompt", "My name is Bob.\n\nWhat is 9 - 4?")
    assert piped == whole
    assert "Waiting" not in err


@pytest.mark.skipif(sys.platform == "win32", reason="needs non-blocking pipes")
@pytest.mark.parametrize("blocking", [pytest.param(True, marks=pytest.mark.slow), False])
def test_piped_input_is_awaited_however_late_it_comes(quantized, blocking):
    model = quantized("miniature")
    *expected, _ = answer(model, "--prompt", "Answer this:\n\nWhat is 9 - 4?")
    reading, writing = os.pipe()
    os.set_blocking(reading, blocking)

    def write_late():
        for delay, data in ((2.7, b"What is"), (0.2, b" 9 - 4?\n")):
            time.sleep(delay)
            os.write(writing, data)
        os.close(writing)

    threading.Thread(target=write_late).start()
    with os.fdopen(reading) as stdin:
        *found, err = answer(model, "--prompt", "Answer this:", stdin=stdin)
    assert found == expected
    assert err.count("< /dev/null") == 1


def test_a_closed_or_unreadable_stdin_is_no_input(quantized):
    closed = io.TextIOWrapper(io.BytesIO())
    closed.close()
    with os.fdopen(os.open(os.devnull, os.O_WRONLY)) as write_only:
        for stdin in (None, closed, write_only):
            assert "The prompt is empty" in refused("chat", quantized("miniature"), stdin=stdin)
        assert answer(quantized("miniature"), "--prompt", "What is 9 - 4?", stdin=write_only)[0] == "9 - 4 = 5.\n"


class EndlessInput(io.RawIOBase):
    def readable(self):
        return True

    def readinto(self, buffer):
        buffer[:] = b"y" * len(buffer)
        return len(buffer)


def test_endless_or_binary_input_is_refused_before_the_model_is_sought():
    endless = io.TextIOWrapper(io.BufferedReader(EndlessInput()))
    assert "over 8 MiB" in refused("chat", "absent", "--prompt", "Hi", stdin=endless)
    assert "not UTF-8" in refused("chat", "absent", "--prompt", "Hi", stdin=b"\xff\xd8")


@pytest.mark.slow
def test_pipes_are_utf8_under_a_windows_code_page(quantized):
    command = [sys.executable, "-m", "ling_edge.cli", "chat", quantized("miniature"), "--temperature", "0"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    result = subprocess.run(command, env=environment, input="你好".encode(), capture_output=True, timeout=200)
    assert result.stdout.decode() == "你好！很高兴见到你。😊\n"
