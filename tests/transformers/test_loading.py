"""The Auto classes load ling-edge models without running their code, and other checkpoints as before."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoProcessor, AutoTokenizer, pipeline

import ling_edge
from ling_edge.format.manifest import FORMAT_VERSION, MANIFEST
from ling_edge.transformers import LingEdgeForCausalLM, Unsupported
from tests.quant.sources.conftest import hub, waits  # noqa: F401
from tests.support.backends import relative_error

DATA = Path(__file__).parents[1] / "data"


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture
def copied(tmp_path):
    """A folder of the first format, which has no checksums, so a test can edit it."""
    return shutil.copytree(DATA / "format-1", tmp_path / "model")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_format_gives_its_logits(version):
    folder = DATA / f"format-{version}"
    model = AutoModelForCausalLM.from_pretrained(folder, device_map="auto", dtype="auto")
    logits = model(torch.tensor([[3, 1, 4, 1, 5, 9]])).logits[0].detach()
    assert relative_error(logits, load_file(folder / "expected.safetensors")["logits"]) < 3e-2
    assert model.num_parameters() == 0
    assert AutoTokenizer.from_pretrained(folder).eos_token_id in model.generation_config.eos_token_id


def test_the_folders_code_is_never_run(copied):
    (copied / "theirs.py").write_text("raise SystemExit('The code was run.')")
    classes = dict.fromkeys(["AutoConfig", "AutoModelForCausalLM", "AutoProcessor"], "theirs.Class")
    pipelines = {"text-generation": {"impl": "theirs.Class", "pt": ["AutoModelForCausalLM"]}}
    # Tiny's real config has this integer, which transformers' own config class rejects.
    update_json(copied / "config.json", auto_map=classes, custom_pipelines=pipelines, kda_lower_bound=-5)
    update_json(copied / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "theirs.Class"]})
    generator = pipeline("text-generation", str(copied), trust_remote_code=True)
    assert isinstance(generator.model, LingEdgeForCausalLM)
    assert generator("Hi", max_new_tokens=2)[0]["generated_text"].startswith("Hi")
    assert AutoProcessor.from_pretrained(copied, trust_remote_code=True).eos_token == "<|role_end|>"


def test_lings_own_checkpoint_is_still_transformers_own():
    model = AutoModelForCausalLM.from_pretrained(ling_edge.MINIATURE, trust_remote_code=False)
    assert type(model).__name__ == "BailingHybridForCausalLM"
    assert model.num_parameters() > 0


def test_a_model_on_the_hub_loads_without_its_code(hub, tmp_path):  # noqa: F811
    hub.publish("someone/converted", DATA / "format-3", {"theirs.py": b""})
    hub.publish("someone/original", ling_edge.MINIATURE)
    options = {"cache_dir": tmp_path / "hub"}
    assert AutoTokenizer.from_pretrained("someone/converted", **options).chat_template
    assert not any(name.endswith(".safetensors") for name in hub.downloaded)
    assert isinstance(AutoModelForCausalLM.from_pretrained("someone/converted", **options), LingEdgeForCausalLM)
    assert "theirs.py" not in hub.downloaded
    assert AutoConfig.from_pretrained("someone/original", **options).model_type == "bailing_hybrid"


def test_the_template_for_tools_is_found(copied):
    (copied / "tool_use.jinja").write_text("{{ tools | length }} tool")
    tokenizer = AutoTokenizer.from_pretrained(copied)
    messages = [{"role": "user", "content": "Hi"}]
    assert tokenizer.apply_chat_template(messages, tools=[{"name": "f"}], tokenize=False) == "1 tool"
    assert "HUMAN" in tokenizer.apply_chat_template(messages, tokenize=False)


def test_an_unfinished_conversion_says_so(copied):
    (copied / MANIFEST).unlink()
    with pytest.raises(ling_edge.LingEdgeError, match="not a finished"):
        AutoModelForCausalLM.from_pretrained(copied)


def test_the_engines_options_are_passed_on():
    model = AutoModelForCausalLM.from_pretrained(DATA / "format-1", device_map={"": "cpu"}, context=20)
    assert model.config.max_position_embeddings == 20
    prompts = torch.ones(2, 12, dtype=torch.int64)
    mask = torch.tensor([[1] * 12, [0] * 4 + [1] * 8])
    for options in ({}, {"output_scores": True}):
        settings = dict(attention_mask=mask, min_new_tokens=30, max_new_tokens=30, return_dict_in_generate=True)
        replies = model.generate(prompts, **settings, **options).sequences[:, 12:]
        assert (replies != model.generation_config.pad_token_id).sum(1).tolist() == [8, 12]


@pytest.mark.parametrize("options", [{"device_map": "cuda:1"}, {"max_memory": {0: "4GB"}}, {"contxet": 5}])
def test_other_options_are_refused_by_name(options):
    with pytest.raises(Unsupported, match=next(iter(options))):
        AutoModelForCausalLM.from_pretrained(DATA / "format-1", **options)
