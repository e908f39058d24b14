import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ling_edge
from ling_edge.chat.model import Model
from ling_edge.cli.terminal.display import printable
from ling_edge.format.manifest import Manifest
from tests.support.backends import ON_GPU
from tests.support.command import ling, refused


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "ling_edge.cli", "chat", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "numba", "transformers", "huggingface_hub", "prompt_toolkit"}


def test_demo():
    result = ling("demo")
    assert result.code == 0
    for text in ("it is not Ling", "KL divergence", "2 + 3 = 5.", "北京", "🦊🚀🎉", "'city': 'Paris', 'days': 2"):
        assert text in result.out


def test_quantize_takes_its_schemes_from_the_options(checkpoint, tmp_path):
    assert ling("quantize", checkpoint(), tmp_path / "a" / "b", "--experts", "fp8", "--dense", "int4").code == 0
    schemes = Manifest.read(tmp_path / "a" / "b").schemes
    assert [schemes[f"layers.1.{name}"].code for name in ("experts", "qkvfg", "router")] == ["fp8", "int4", "bf16"]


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


def test_an_unquantized_folder_is_converted_once_for_each_revision(tmp_path):
    source = shutil.copytree(ling_edge.MINIATURE, tmp_path / "source")
    first, second = (ling("chat", source, "--prompt", "Hi") for _ in range(2))
    assert first.out == second.out == "Hello! How can I help you today?\n"
    assert all(text in first.err for text in ("will be quantized", "no download", "MB of disk", "-int4"))
    assert "will be quantized" not in second.err
    os.utime(next(source.glob("*.safetensors")), ns=(0, 0))
    assert "will be quantized" in ling("chat", source, "--prompt", "Hi").err
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_eval_writes_json_and_names_a_quantized_reference(checkpoint, quantized, tmp_path):
    reports = {}
    for release in ("bf16", "int4"):
        options = "--reference", checkpoint("tiny", release), "--max-tokens", 100, "--json", tmp_path / "report.json"
        result = ling("eval", quantized("tiny", "int4"), *options)
        assert ("itself quantized" in " ".join(result.out.split())) == (release == "int4")
        reports[release] = json.loads((tmp_path / "report.json").read_text())
        assert reports[release]["reference_release"] == release
    assert 0 < reports["int4"]["kl_mean"] < reports["bf16"]["kl_mean"]


def test_eval_reads_a_windows_file_like_a_clean_one(quantized, tmp_path):
    def report(data):
        (tmp_path / "text.txt").write_bytes(data)
        return ling("eval", quantized("miniature"), "--reference", ling_edge.MINIATURE, "--text", tmp_path / "text.txt")

    clean = report("Hello\n你好\n".encode())
    assert "KL divergence" in clean.out
    assert report("\ufeffHello\r\n你好\r\n".encode()).out == clean.out
    assert "Save it as UTF-8" in report("Hello".encode("utf-16")).err
    assert "is empty" in report(b"").err
    assert "fewer than two tokens" in report(b"a").err


def test_bench(quantized, tmp_path):
    assert ling("bench", quantized(), "--prompt-tokens", 20, "--new-tokens", 5, "--json", tmp_path / "b.json").code == 0
    speed = json.loads((tmp_path / "b.json").read_text())
    assert (speed["prompt_tokens"], speed["new_tokens"]) == (20, 5)
    assert speed["decode_bytes_per_second"] == speed["decode_tokens_per_second"] * speed["weight_bytes_per_token"] > 0
    assert min(speed["load_seconds"], speed["prefill_tokens_per_second"], speed["peak_ram_bytes"]) > 0


@pytest.mark.skipif(ON_GPU, reason="needs a machine without a GPU")
def test_asking_for_cuda_without_it_says_why_before_any_work(checkpoint, tmp_path):
    assert "CUDA cannot be used: " in refused("chat", checkpoint(), "--device", "cuda", "--prompt", "Hi")
    assert not (tmp_path / "cache").exists()


def test_piped_input_follows_the_prompt(quantized, monkeypatch):
    asked = []
    stream = Model.stream
    monkeypatch.setattr(Model, "stream", lambda *given, **options: asked.append(given[1]) or stream(*given, **options))
    ling("chat", quantized("miniature"), "--prompt", "Summarise.", stdin=b"notes\n")
    assert asked == [[{"role": "user", "content": "Summarise.\n\nnotes"}]]


def test_a_silent_open_stdin_and_a_windows_code_page(quantized):
    command = [sys.executable, "-m", "ling_edge.cli", "chat", quantized("miniature"), "--prompt", "你好"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            assert child.wait(timeout=200) == 0
        finally:
            child.kill()
        assert child.stdout.read().decode() == "你好！很高兴见到你。😊\n"


def test_control_sequences_do_not_reach_a_terminal():
    assert printable("a\x1b]0;title\x07\x9b2J\r\tb\n[red]") == "a]0;title2J\tb\n[red]"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_conversation_at_a_terminal(quantized):
    pexpect = pytest.importorskip("pexpect")
    arguments = ["-m", "tests.support.slow_chat", "chat", str(quantized("miniature")), "--temperature", "0"]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    child = pexpect.spawn(
        sys.executable, arguments, cwd=Path(__file__).parents[2], env=environment, encoding="utf-8", timeout=120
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


@pytest.mark.parametrize(
    ("size", "tokens"), [("24GB", "32k"), ("24 gb", "32 K"), ("24G", "32,768"), ("24000MB", "32768")]
)
def test_sizes_as_people_type_them(checkpoint, tmp_path, size, tokens):
    options = "--gpu-memory", size, "--ram", "24 gib", "--context", tokens, "--json", tmp_path / "plan.json"
    out = ling("plan", checkpoint(), *options).out
    assert "of 24.0 GB" in out and "of 25.8 GB" in out and "32,768 tokens" in out


def test_a_piped_reply_loses_its_control_characters(quantized, monkeypatch):
    monkeypatch.setattr("ling_edge.chat.vocabulary.Vocabulary.decode", lambda *_: iter(["a\x1b", "[2J\t[red]b"]))
    assert (
        ling("chat", quantized("miniature"), "--prompt", "Hi", "--no-think", "--max-tokens", "1k").out
        == "a[2J\t[red]b\n"
    )
