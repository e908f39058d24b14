"""A config is read as the publisher means it, or refused."""

import math

import pytest

from ling_edge.errors import LingEdgeError
from ling_edge.format.architecture import Architecture
from ling_edge.format.tensors import published_shapes
from tools.configs import build_config


@pytest.mark.parametrize(
    ("model", "tensors", "elements"), [("tiny", 9283, 7_893_392_800), ("flash", 63783, 127_486_405_600)]
)
def test_tensors_add_up_to_the_published_counts(model, tensors, elements):
    shapes = published_shapes(Architecture.from_config(build_config(model)))
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (tensors, elements)


def test_tiny_has_an_integer_bound_null_limits_and_a_query_lora():
    config = build_config("tiny")
    assert (repr(config["kda_lower_bound"]), config["expert_swiglu_limit_list"]) == ("-5", None)
    tiny = Architecture.from_config(config)
    assert tiny.decay_floor == -5
    assert tiny.query_rank == 256
    assert tiny.expert_limit(23) == tiny.mlp_limit(23) == math.inf


def test_flash_clamps_its_late_layers_and_not_its_mtp_layer():
    flash = Architecture.from_config(build_config("flash"))
    assert flash.query_rank is None
    assert [flash.expert_limit(layer) for layer in (34, 35, 41, 42)] == [math.inf, 4, 4, math.inf]
    assert [flash.mlp_limit(layer) for layer in (33, 34, 39, 40, 42)] == [math.inf, 5, 5, 7, math.inf]


def test_the_same_names_have_other_shapes_in_kda_and_mla_layers():
    shapes = published_shapes(Architecture.from_config(build_config("flash")))
    rows = [shapes[f"model.layers.{n}.attention.{name}_proj.weight"][0] for n in (4, 5, 42) for name in "qg"]
    assert rows == [4096, 4096, 6144, 32, 6144, 32]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["BailingMoeV2ForCausalLM"]}, "Ling 2.x"),
        ({"architectures": ["BailingMoeV2_5ForCausalLM"]}, "Ling 2.x"),
        ({"architectures": ["LlamaForCausalLM"]}, "LlamaForCausalLM is not Ling 3.0"),
        ({"architectures": 3}, "must be a list"),
        ({"kda_safe_gate": False}, "kda_safe_gate"),
        ({"head_dim": 64}, "head_dim"),
        ({"hidden_size": "1536"}, "hidden_size"),
        ({"hidden_size": 1000}, "multiple of 128"),
        ({"num_experts": 100}, "router"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE scaling"),
        ({"rope_scaling": {"type": "yarn", "factor": 0}}, "factor from 1"),
        ({"expert_swiglu_limit_list": ["x"]}, "must be a positive number"),
    ],
)
def test_what_would_run_wrongly_is_refused(change, message):
    with pytest.raises(LingEdgeError, match=message):
        Architecture.from_config(build_config("tiny") | change)
