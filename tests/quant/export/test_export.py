"""An exported checkpoint holds the model's weights, in the form that compressed-tensors and the engines read."""

import functools
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils.match import is_match
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from ling_edge import MINIATURE
from ling_edge.chat.files import ChatFiles
from ling_edge.errors import DamagedModel, LingEdgeError
from ling_edge.format.folder import ModelFolder
from ling_edge.format.integrity import checksum
from ling_edge.format.manifest import store_checksums
from ling_edge.format.schemes import FP8, Matrix
from ling_edge.quant.export.checkpoint import export
from ling_edge.quant.export.unpack import expert_matrices
from ling_edge.quant.sources.checkpoint import Checkpoint
from ling_edge.quant.sources.source import locate
from tests.support.command import ling, refused
from tests.support.damage import flip_byte
from tests.support.files import edit_json, fingerprint, write_files
from tests.support.oracle import dequantized, published, transformers_model

CASES = ["flash-block", "flash-mixed"]  # between them, they have every encoding
CASES += [
    pytest.param(case, marks=pytest.mark.slow) for case in ("tiny-int4", "flash-int4", "tiny-row", "tiny-calibrated")
]
SHARD_BYTES = 3_000_000
LINEAR = torch.nn.Linear(1, 1)


def edit_experts(model, layer, change, only=None):
    """`change` maps a matrix to the codes and scales that replace its own."""
    folder = ModelFolder(model)
    name = f"layers.{layer}.experts"
    folder.tensors[name] = folder.tensors[name].clone()
    for part, matrix in expert_matrices(folder, folder.stored[name]):
        if only is None or only in part:
            matrix.tiles.copy_(Matrix.pack(matrix.scheme, *change(matrix)).tiles)
    file = model / f"layer-{layer:02d}.safetensors"
    save_file({key: folder.tensors[key].clone() for key in load_file(file)}, file)
    store_checksums(model, folder.manifest.checksums | {file.name: checksum(file)})


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def portable(checkpoint, quantized, tmp_path_factory):
    @functools.cache
    def make(case):
        model, kind = case.split("-")
        if kind in ("int4", "block"):  # the releases' own codes
            code = "int4" if kind == "int4" else "fp8"
            return quantized(model, code, code, "bf16")
        if kind == "mixed":
            return quantized(model, dense="bf16", portable=True, layer_experts=((4, FP8),))
        out = tmp_path_factory.mktemp(case)
        text = MINIATURE / "held_out.txt"
        options = {
            "row": [checkpoint(model), out, "--experts", "fp8"],
            "calibrated": [checkpoint(model), out, "--calibration", text],
        }
        assert ling("quantize", *options[kind], "--portable", "--no-report").code == 0
        return out

    return make


@pytest.fixture(scope="module")
def exported(portable, tmp_path_factory):
    @functools.cache
    def make(case):
        out = tmp_path_factory.mktemp(f"{case}-export")
        export(locate(portable(case)), out, shard_bytes=SHARD_BYTES)
        return out

    return make


def parsed(folder):
    return QuantizationConfig.model_validate(read(folder / "config.json")["quantization_config"])


def schemes_of(module, config):
    """Every module must be ignored or targeted once, or SGLang raises."""
    schemes = [scheme for scheme in config.config_groups.values() if is_match(module, LINEAR, scheme.targets)]
    assert len(schemes) + is_match(module, LINEAR, config.ignore) == 1, module
    return schemes


@pytest.mark.parametrize("case", CASES)
def test_compressed_tensors_selects_the_routed_experts_and_decodes_our_weights(portable, exported, case):
    tensors = published(exported(case))
    config = parsed(exported(case))
    ours = {name: weights for name, weights in dequantized(ModelFolder(portable(case))) if ".experts." in name}
    modules = {name.rpartition(".")[0] for name in tensors}
    selected = {module: scheme for module in modules for scheme in schemes_of(module, config)}
    assert {f"{module}.weight" for module in selected} == set(ours)
    for module, scheme in selected.items():
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        state = {name: tensors.pop(f"{module}.{name}") for name in compressor.compression_param_names(scheme)}
        # It multiplies in the dtype of the scales, and bf16 cannot hold the exact products.
        exact = compressor.decompress(state | {"weight_scale": state["weight_scale"].float()}, scheme)["weight"]
        assert torch.equal(exact, ours[f"{module}.weight"]), module
        as_stored = compressor.decompress(state, scheme)["weight"]
        assert torch.equal(as_stored, exact.to(as_stored.dtype)), module
    assert not any(".experts." in name for name in tensors)


@pytest.mark.parametrize("model", ["tiny", "flash"])
def test_the_int4_release_comes_back_bit_for_bit(checkpoint, exported, model):
    source = published(checkpoint(model, "int4"))
    ours = published(exported(f"{model}-int4"))
    assert ours.keys() == source.keys()
    assert any(".layers.6.eh_proj" in name for name in ours) == (model == "flash")
    for name, tensor in source.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(ours[name].view(torch.uint8), tensor.view(torch.uint8)), name


def test_the_fp8_releases_experts_come_back_and_its_other_matrices_are_bf16(checkpoint, exported):
    source = Checkpoint(checkpoint("flash", "fp8"))
    ours = published(exported("flash-block"))
    for name, tensor in published(source.folder).items():
        if ".experts." in name:
            assert torch.equal(ours[name.removesuffix("_inv")].view(torch.uint8), tensor.view(torch.uint8)), name
        elif name in source.shapes:
            dtype = torch.bfloat16 if tensor.itemsize == 1 else tensor.dtype
            assert ours[name].dtype == dtype and torch.equal(ours[name], source.weights(name).to(dtype)), name


def test_each_layer_of_a_mix_is_declared_as_the_engines_need(exported):
    config = parsed(exported("flash-mixed"))
    assert config.format == "pack-quantized"
    for (case, layer), expected in {
        ("flash-mixed", 2): ("pack-quantized", "group", None),
        ("flash-block", 3): ("float-quantized", "block", ("group", 128, True)),
        ("flash-mixed", 4): ("float-quantized", "channel", ("token", None, True)),
        ("flash-mixed", 6): ("pack-quantized", "group", None),
    }.items():
        config = parsed(exported(case))
        for experts in ("mlp.experts", "experts"):  # vLLM's name and SGLang's
            (scheme,) = schemes_of(f"model.layers.{layer}.{experts}.0.up_proj", config)
            inputs = scheme.input_activations
            declared = inputs and (inputs.strategy, inputs.group_size, inputs.dynamic)
            assert (scheme.format, scheme.weights.strategy, declared) == expected


def test_the_engines_fused_modules_are_ignored(exported):
    config = parsed(exported("flash-int4"))
    modules = ["self_attn.qkvb_proj", "self_attn.fused_qkv_a_proj", "self_attn.fused_qkvbfg_proj"]
    modules += ["attention.fused_qkv_a_proj_with_mqa", "eh_proj", "shared_head.head"]
    modules += ["gate_up_proj", "mlp.gate_up_proj", "mlp.shared_experts.gate_up_proj", "shared_experts.down_proj"]
    for module in modules:
        assert not schemes_of(f"model.layers.3.{module}", config)


def test_the_files_are_the_publishers(checkpoint, exported):
    source = checkpoint("tiny", "int4")
    out = exported("tiny-int4")
    config = read(out / "config.json")
    expected = read(source / "config.json")
    del expected["auto_map"]
    assert config == expected | {"quantization_config": config["quantization_config"]}
    assert (type(expected["kda_lower_bound"]), type(config["kda_lower_bound"])) == (int, float)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    shards = {path.name: load_file(path) for path in out.glob("*.safetensors")}
    sizes = [sum(tensor.nbytes for tensor in shard.values()) for shard in shards.values()]
    assert len(sizes) > 1 and max(sizes) <= SHARD_BYTES
    assert read(out / "model.safetensors.index.json") == {
        "metadata": {"total_size": sum(sizes)},
        "weight_map": {name: file for file, shard in shards.items() for name in shard},
    }


def test_the_clamp_limits_are_written_as_transformers_and_vllm_demand(portable, tmp_path):
    model = shutil.copytree(portable("flash-int4"), tmp_path / "model")
    with_mtp = [None, 0, 0, 0, 4, 5, 7]
    edit_json(model / "config.json", expert_swiglu_limit_list=with_mtp, share_expert_swiglu_limit_list=[0, 0, 3])
    assert ling("verify", model, "--accept-edits").code == 0
    export(locate(model), tmp_path / "out")
    config = AutoConfig.from_pretrained(tmp_path / "out")
    assert config.expert_swiglu_limit_list == [0, 0, 0, 0, 4, 5]
    assert config.share_expert_swiglu_limit_list == [0, 0, 3, 0, 0, 0]


@pytest.mark.slow
def test_transformers_loads_fp8_by_row(checkpoint, portable, exported):
    # It leaves the convolutions of a quantized checkpoint in bf16, whatever the dtype asked for.
    model = AutoModelForCausalLM.from_pretrained(exported("tiny-row"), dtype=torch.float32)
    torch.nn.Module.float(model)
    tokens = torch.tensor([[3, 1, 4, 1, 5]])
    expected = transformers_model(checkpoint("tiny"), portable("tiny-row"))
    assert torch.equal(model(tokens).logits, expected(tokens).logits)


def test_the_command_writes_int4_that_quantize_reads_back(portable, tmp_path):
    model = portable("flash-int4")
    result = ling("export", model, tmp_path / "out")
    assert result.code == 0 and "int4 in 5 layers" in result.out and "not been served on a GPU" in result.out
    assert """--hf-overrides '{"head_dim": 128}'""" in result.out
    ours = Checkpoint(tmp_path / "out")
    assert (ours.release, ours.architecture) == ("int4", ModelFolder(model).architecture)
    assert all(torch.equal(ours.weights(name).float(), weights) for name, weights in dequantized(ModelFolder(model)))


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (("int4", "int4", "int8"), "head is stored as int8"),
        (("bf16", "int4", "bf16"), "layers.1.experts is stored as int4-rotated"),
        (("bf16", "fp8", "bf16"), "neither by row nor by 128x128 block"),
        (None, "not a ling-edge model"),
    ],
)
def test_a_model_that_is_not_portable_is_refused(checkpoint, quantized, tmp_path, recipe, cause):
    model = quantized("tiny", *recipe) if recipe else checkpoint()
    error = refused("export", model, tmp_path / "out")
    assert cause in error and "quantize --portable" in error
    assert not (tmp_path / "out").exists()


def test_one_negative_scale_in_the_last_matrix_is_found(portable, tmp_path):
    def flip(matrix):
        (scales,) = matrix.metadata()
        scales[-1, -1] *= -1
        return matrix.codes(), scales

    model = shutil.copytree(portable("flash-int4"), tmp_path / "model")
    edit_experts(model, 6, flip, only="experts.31.down_proj")
    assert "layers.6.experts has negative scales" in refused("export", model, tmp_path / "out")


def test_a_config_saved_by_transformers_is_refused_with_a_remedy_that_works(portable, checkpoint, tmp_path):
    model = shutil.copytree(portable("tiny-int4"), tmp_path / "model")
    edit_json(model / "config.json", architectures=["BailingHybridForCausalLM"])
    assert ling("verify", model, "--accept-edits").code == 0
    error = refused("export", model, tmp_path / "out")
    assert "saved by transformers" in error and "--accept-edits" in error
    shutil.copyfile(checkpoint("tiny") / "config.json", model / "config.json")
    assert ling("verify", model, "--accept-edits").code == 0
    assert ling("export", model, tmp_path / "out").code == 0


def test_a_model_that_is_overwritten_during_the_export_leaves_no_checkpoint(portable, tmp_path):
    model = shutil.copytree(portable("tiny-int4"), tmp_path / "model")

    def overwrite(stage, done, total):
        if stage == "Checking the scales" and done == total:
            flip_byte(model / "ends.safetensors")

    with pytest.raises(DamagedModel, match=r"ends\.safetensors was overwritten"):
        export(locate(model), tmp_path / "out", overwrite)
    assert not (tmp_path / "out").exists()


def test_other_peoples_files_are_kept(portable, tmp_path):
    model = portable("tiny-int4")
    card = tmp_path / "README.md"
    card.write_text("mine")
    assert "holds other files, such as README.md" in refused("export", model, tmp_path)
    assert card.read_text() == "mine"
    assert "already holds a model" in refused("export", model, model)


def test_a_full_disk_is_found_first(portable, tmp_path, monkeypatch):
    model = portable("tiny-int4")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=33_000_000))
    assert "Not enough disk space" in refused("export", model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_failed_run_leaves_nothing_and_a_killed_one_is_replaced(portable, exported, tmp_path):
    source = locate(portable("tiny-int4"))
    killed = tmp_path / "killed"

    def interrupt(stage, done, total):
        if stage == "Exporting" and done == total:
            shutil.copytree(tmp_path / "out", killed)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export(source, tmp_path / "out", interrupt)
    assert not (tmp_path / "out").exists()
    with pytest.raises(LingEdgeError, match=r"config\.json is missing"):
        Checkpoint(killed)
    (killed / "README.md").write_text("A model card counts as ours.")
    export(source, killed, shard_bytes=SHARD_BYTES)
    assert fingerprint(killed) == fingerprint(exported("tiny-int4"))


def test_a_template_for_tools_survives_quantizing_and_exporting(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("short-tiny"), tmp_path / "source")
    published_template = "additional_chat_templates/tool_use.jinja"
    write_files(source, {published_template: "with tools"})
    model = tmp_path / "model"
    assert ling("quantize", source, model, "--portable", "--method", "fast", "--no-report").code == 0
    template = ChatFiles(model, ModelFolder(model).config).template
    assert template.render([{"role": "user", "content": "Hi"}], [{"name": "now"}], think=True) == "with tools"
    export(locate(model), tmp_path / "export")
    assert (tmp_path / "export" / published_template).read_text() == "with tools\n"
