"""YaRN turns the positions as transformers does, and only for a context beyond the trained one."""

import shutil

import pytest
import torch
from transformers.models.bailing_hybrid.modeling_bailing_hybrid import BailingHybridRotaryEmbedding

import ling_edge
from ling_edge.format.architecture import Architecture
from ling_edge.format.rope import Yarn, rotation_table
from ling_edge.quant.evaluation.reference import transformers_config
from ling_edge.quant.sources.checkpoint import Checkpoint
from tests.support.backends import mean_kl
from tests.support.files import edit_json
from tools.configs import build_config

COOKBOOK_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 131072}


@pytest.mark.parametrize("more", [{}, {"factor": 4, "beta_fast": 16, "attention_factor": 1.2}])
def test_yarn_turns_as_transformers_does(checkpoint, tmp_path, more):
    path = shutil.copytree(checkpoint(), tmp_path / "yarn")
    edit_json(path / "config.json", rope_scaling=COOKBOOK_YARN | more)
    opened = Checkpoint(path)
    positions = torch.tensor([0, 1, 777, 131071, 262143])
    cos, sin = BailingHybridRotaryEmbedding(transformers_config(opened))(torch.zeros(1), positions[None])
    table = rotation_table(262144, 6e6, opened.architecture.yarn)[positions]
    torch.testing.assert_close(table, torch.stack([cos[0, :, :32], sin[0, :, :32]], dim=-1), atol=1e-5, rtol=0)
    assert opened.architecture.context == 131072 * (COOKBOOK_YARN | more)["factor"]


def test_a_context_beyond_the_trained_one_brings_yarn(quantized):
    config = build_config("tiny")
    published = Architecture.from_config(config | {"rope_scaling": COOKBOOK_YARN})
    assert Architecture.from_config(config).stretched_to(262144) == published
    plain, longest, stretched = (ling_edge.load(quantized(), "cpu", context=n) for n in (None, 131072, 262144))
    assert torch.equal(plain.logits(range(30)), longest.logits(range(30)))
    assert 1e-5 < mean_kl(plain.logits(range(30)), stretched.logits(range(30))) < 0.5
    with pytest.raises(ling_edge.LingEdgeError, match="262,144"):
        ling_edge.load(quantized(), context=262145)


@pytest.mark.parametrize("yarn", [None, Yarn(4.0, 4096)])
def test_a_table_may_be_built_in_parts(yarn):
    torch.testing.assert_close(rotation_table(24, 6e6, yarn, first=1000), rotation_table(1024, 6e6, yarn)[1000:])
