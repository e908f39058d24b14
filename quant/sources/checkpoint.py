"""A release of Ling 3.0, checked against its config and read by the publisher's bf16 names.

How a tensor is encoded is told from its dtype and its siblings. The releases' own exclusion lists are ambiguous.
"""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ling_edge.errors import LingEdgeError
from ling_edge.format.architecture import Architecture
from ling_edge.format.json_file import read_json
from ling_edge.format.manifest import MANIFEST
from ling_edge.format.schemes import FP8, INT4, Scheme, dequantize
from ling_edge.format.tensors import Shape, published_shapes
from ling_edge.quant.sources.shards import Shards

_FLOATS = ("BF16", "F16", "F32")
_FP8_BLOCK = 128
_TEXT_TOWER_DEFAULTS = {"num_shared_experts": 1, "rope_interleave": True, "hidden_act": "silu", "use_bias": False}
_VISION_SETTINGS = ("text_config", "vision_", "image_", "video_", "mrope_section", "norm_query_embeds")
_FP4_REFUSAL = "This is the fp4 (MXFP4) release, which ling-edge does not read. Use the bf16, fp8 or int4 release."


class Codes(NamedTuple):
    """Holds a matrix as a quantized release stores it."""

    scheme: Scheme
    codes: Tensor
    scales: Tensor


def read_config(path: Path) -> dict[str, Any]:
    """Returns the config, or a vision-language model's text tower's. For text, its three axes of positions agree."""
    config = read_json(path)
    if config.get("model_type") != "bailing_moe_v3_vl" or not isinstance(config.get("text_config"), dict):
        return config
    merged = _TEXT_TOWER_DEFAULTS | config | config["text_config"]
    kept = {key: value for key, value in merged.items() if not key.startswith(_VISION_SETTINGS)}
    return kept | {"architectures": ["BailingMoeV3ForCausalLM"], "model_type": "bailing_hybrid"}


def source_architecture(config: dict[str, Any]) -> Architecture:
    """Refuses what can be refused from config.json alone, before any weights are downloaded."""
    architecture = Architecture.from_config(config)
    quantization = config.get("quantization_config")
    # The fp4 release calls its quant_method "fp8".
    if isinstance(quantization, dict) and "fp4" in str(quantization.get("routed_experts_quant_method")):
        raise LingEdgeError(_FP4_REFUSAL)
    return architecture


def already_converted(name: Path | str) -> LingEdgeError:
    return LingEdgeError(f"{name} is already a ling-edge model. Give the checkpoint that it was made from.")


def release_of(tensors: Collection[str]) -> str:
    """Tells from the names of a checkpoint's tensors whether it is the int4, the fp8 or the bf16 release."""
    for release, suffix in (("int4", ".weight_packed"), ("fp8", ".weight_scale_inv")):
        if any(name.endswith(suffix) for name in tensors):
            return release
    return "bf16"


class Checkpoint:
    """Reads a release's weights by name, and checks them against the release's config."""

    def __init__(self, folder: Path, streamed: Shards | None = None) -> None:
        """With `streamed`, shards come and go, so each tensor is checked only when it is read."""
        if (folder / MANIFEST).exists():
            raise already_converted(folder)
        self.folder = folder
        self.config = read_config(folder / "config.json")
        self.architecture = source_architecture(self.config)
        self._shards = streamed or Shards(folder)
        self.streams_shards = streamed is not None
        names = self._shards.files
        if not any(name.startswith(f"model.layers.{self.architecture.layers}.") for name in names):
            self.architecture = replace(self.architecture, mtp_layers=0)  # transformers drops them when it saves
        beyond = f"model.layers.{self.architecture.layers + self.architecture.mtp_layers}"
        if f"{beyond}.input_layernorm.weight" in names and f"{beyond}.enorm.weight" not in names:
            raise LingEdgeError(f"{folder} holds more layers than its config.json names. Use the release's own config.")
        self.shapes = published_shapes(self.architecture)
        self._schemes: dict[str, Scheme | None] = {}
        if not self.streams_shards:
            for name in self.shapes:
                self._scheme(name)
        self.release = release_of(self._shards.files)

    def codes(self, name: str, scheme: Scheme) -> Codes | None:
        """Returns the release's own codes and scales, if it holds this matrix in `scheme`."""
        if self._scheme(name) is not scheme:
            return None
        stored = self._spelling(name)
        rows, columns = self.shapes[name]
        if scheme is INT4:
            pairs = self._shards.read(f"{stored}_packed").view(torch.uint8)
            codes = torch.stack([pairs & 15, pairs >> 4], dim=2).view(rows, columns)
            return Codes(scheme, codes, self._read_finite(f"{stored}_scale"))
        codes = self._shards.read(stored).view(torch.uint8)
        if (codes & 0x7F).max() == 0x7F:
            raise _not_finite(stored)
        # Despite its name, the weights are multiplied by scale_inv.
        scales = self._read_finite(f"{stored}_scale_inv")
        return Codes(scheme, codes, scales.float().repeat_interleave(_FP8_BLOCK, dim=0)[:rows])

    def weights(self, name: str) -> Tensor:
        """Returns a tensor in the precision of the release, or in float32 where that is quantized."""
        scheme = self._scheme(name)
        if scheme and (codes := self.codes(name, scheme)):
            return dequantize(*codes)
        return self._read_finite(self._spelling(name)).view(self.shapes[name])

    def _scheme(self, name: str) -> Scheme | None:
        if name not in self._schemes:
            self._schemes[name] = self._check(self._spelling(name), self.shapes[name])
        return self._schemes[name]

    def _read_finite(self, stored: str) -> Tensor:
        tensor = self._shards.read(stored)
        if tensor.itemsize == 1:  # an E8M0 scale
            tensor = tensor.view(torch.float8_e8m0fnu).float()
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise _not_finite(stored)
        return tensor

    def _spelling(self, name: str) -> str:
        """transformers saves KDA's output projection under MLA's name for it."""
        other = name.replace(".o_proj.", ".dense.")
        return other if other in self._shards.files else name

    def _check(self, stored: str, shape: Shape) -> Scheme | None:
        entries = self._shards.files
        dtype, found = self._shards.entry(stored) or (None, ())
        if len(shape) == 2 and f"{stored}_packed" in entries:
            if f"{stored}_zero_point" in entries or f"{stored}_g_idx" in entries:
                raise LingEdgeError(f"{stored} has zero points or reordered groups. Use an official release.")
            self._expect(f"{stored}_packed", ("I32",), (shape[0], shape[1] // 8))
            self._expect(f"{stored}_scale", ("BF16",), (shape[0], shape[1] // INT4.group))
            return INT4
        if dtype in ("I8", "U8") and f"{stored}_scale_inv" in entries:
            raise LingEdgeError(_FP4_REFUSAL)
        if len(shape) == 2 and dtype == "F8_E4M3":
            if f"{stored}_scale" in entries:
                raise LingEdgeError(
                    f"{self.folder} is compressed-tensors fp8, which is not read. Use an official release."
                )
            self._expect(stored, (dtype,), shape)
            blocks = tuple(-(-size // _FP8_BLOCK) for size in shape)
            self._expect(f"{stored}_scale_inv", (*_FLOATS, "F8_E8M0", "U8"), blocks)
            return FP8
        flat_convolution = len(shape) == 3 and len(found) == 2
        self._expect(stored, _FLOATS, shape[::2] if flat_convolution else shape)
        return None

    def _expect(self, stored: str, dtypes: tuple[str, ...], shape: Shape) -> None:
        entry = self._shards.entry(stored)
        if entry is None:
            raise LingEdgeError(f"The tensor {stored} is missing from {self.folder}. Download the checkpoint again.")
        if entry.dtype not in dtypes or entry.shape != shape:
            raise LingEdgeError(
                f"The tensor {stored} is {entry.dtype} of shape {list(entry.shape)}, where config.json calls for "
                f"{dtypes[0]} of shape {list(shape)}. Use the config and weights of one official release."
            )


def _not_finite(stored: str) -> LingEdgeError:
    return LingEdgeError(f"The tensor {stored} holds NaN or infinite values. Download the checkpoint again.")
