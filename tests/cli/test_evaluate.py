"""`ling-edge eval`: its references, and the files that --text takes."""

import gzip
import json
import re
import shutil

import ling_edge
from tests.support.command import ling, refused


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


def test_a_data_set_scores_as_its_conversations_and_its_gaps_are_counted(quantized, tmp_path):
    def report(name, data):
        (tmp_path / name).write_bytes(data)
        options = "--reference", ling_edge.MINIATURE, "--no-noise-floor", "--json", tmp_path / "report.json"
        result = ling("eval", quantized("miniature"), *options, "--text", tmp_path / name)
        assert result.code == 0, result.err
        return json.loads((tmp_path / "report.json").read_text())["domains"], result.err

    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}]
    expected, err = report("chat.jsonl", json.dumps(chat).encode())
    assert "Skipped" not in err
    rows = [{"messages": chat, "tools": [{}]}, {"instruction": "Hi", "output": "Hello!"}, {"text": None}]
    found, err = report("chat.json.gz", gzip.compress(json.dumps(rows, indent=1).encode()))
    assert found == expected
    [notice] = re.findall("Skipped.*", err)
    assert re.search("2 unusable rows.*line 2: Each tool must", notice)


def test_a_wrong_text_is_refused_before_the_models_are_sought(tmp_path):
    (tmp_path / "a.json").write_text('{"title": "Mine"}')
    assert "no usable row" in refused("eval", "absent", "--reference", "absent", "--text", tmp_path / "a.json")


def test_a_damaged_model_is_refused_before_the_reference_runs(quantized, tmp_path):
    folder = shutil.copytree(quantized("miniature"), tmp_path / "model")
    path = folder / "ends.safetensors"
    path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    assert "ends.safetensors" in refused("eval", quantized("miniature"), folder, "--reference", ling_edge.MINIATURE)
    assert not (tmp_path / "cache" / "references").exists()
