"""The ways in which compressed-tensors holds routed experts, and the config that declares them to vLLM and SGLang."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ling_edge.format.schemes import FP8, INT4, Matrix, Scheme
from ling_edge.quant.output.writer import LazyTensor

# SGLang raises on a linear layer that is neither targeted nor ignored, and each engine fuses and renames them in its
# own way. Only "all but the routed experts" is complete for both.
_IGNORE = r"re:(?!.*\.experts(\.|$)).*"


@dataclass(frozen=True, eq=False)
class Encoding:
    """One way in which compressed-tensors stores an expert's matrix, with the settings that declare it."""

    label: str
    scheme: Scheme
    format: str
    shared: tuple[int, int | None]  # the rows and groups that share one scale; None is all of a row's groups
    weights: dict[str, Any]
    activations: dict[str, Any] | None = None  # neither engine takes fp8 experts without them

    def holds(self, matrix: Matrix) -> bool:
        """Whether no weight would change. Signed scales are untested on the engines' kernels."""
        if matrix.scheme is not self.scheme:
            return False
        blocks = self._scale_blocks(matrix)
        return bool((blocks >= 0).all() and (blocks == blocks[:, :1, :, :1]).all())

    def tensors(self, name: str, matrix: Matrix) -> list[LazyTensor]:
        """Returns what takes the place of the publisher's tensor `name`. Nothing is read before it is written."""
        rows, columns = matrix.rows, matrix.columns
        shared_rows, shared_groups = self.shared
        scales_per_row = 1 if shared_groups is None else columns // self.scheme.group
        scale_shape = rows // shared_rows, scales_per_row
        scale = LazyTensor(f"{name}_scale", self.scheme.metadata[0].dtype, scale_shape, self._scales(matrix))
        if self.scheme is FP8:
            return [LazyTensor(name, torch.float8_e4m3fn, (rows, columns), self._codes(matrix)), scale]
        return [
            LazyTensor(f"{name}_packed", torch.int32, (rows, columns // 8), self._codes(matrix)),
            scale,
            LazyTensor(f"{name}_shape", torch.int64, (2,), [torch.tensor([rows, columns])]),
        ]

    def _codes(self, matrix: Matrix) -> Iterator[Tensor]:
        codes = matrix.codes()
        yield codes if self.scheme is FP8 else codes[:, 0::2] | codes[:, 1::2] << 4

    def _scales(self, matrix: Matrix) -> Iterator[Tensor]:
        yield self._scale_blocks(matrix)[:, 0, :, 0].flatten()

    def _scale_blocks(self, matrix: Matrix) -> Tensor:
        """Returns the scales as [row blocks, rows that share, group blocks, groups that share]."""
        (scales,) = matrix.metadata()
        rows, groups = self.shared
        return scales.unflatten(1, (-1, groups or scales.shape[1])).unflatten(0, (-1, rows))


_FLOAT8 = dict(num_bits=8, type="float", symmetric=True)
_PACKED = Encoding(
    "int4",
    INT4,
    "pack-quantized",
    shared=(1, 1),
    weights=dict(num_bits=4, type="int", symmetric=True, dynamic=False, strategy="group", group_size=INT4.group),
)
ENCODINGS = (
    _PACKED,
    Encoding(
        "fp8 by row",
        FP8,
        "float-quantized",
        shared=(1, None),
        weights=dict(_FLOAT8, dynamic=False, strategy="channel"),
        activations=dict(_FLOAT8, dynamic=True, strategy="token"),
    ),
    Encoding(
        "fp8 by block",
        FP8,
        "float-quantized",
        shared=(FP8.group, 1),
        weights=dict(_FLOAT8, dynamic=False, strategy="block", block_structure=[FP8.group, FP8.group]),
        activations=dict(_FLOAT8, dynamic=True, strategy="group", group_size=FP8.group),
    ),
)


def quantization_config(layers: dict[int, Encoding]) -> dict[str, Any]:
    used = [encoding for encoding in ENCODINGS if encoding in layers.values()]
    groups = {
        f"group_{number}": {
            "targets": [_target([layer for layer in layers if layers[layer] is encoding])],
            "format": encoding.format,
            "weights": encoding.weights,
            "input_activations": encoding.activations,
            "output_activations": None,
        }
        for number, encoding in enumerate(used)
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        # Each group's own format wins, but SGLang's int4 experts refuse "mixed-precision" here.
        "format": _PACKED.format if _PACKED in used else "float-quantized",
        "config_groups": groups,
        "ignore": [_IGNORE],
        "kv_cache_scheme": None,
    }


def _target(layers: list[int]) -> str:
    """Returns a pattern for those layers' experts. SGLang's names for these modules lack `mlp`."""
    return rf"re:.*\.layers\.({'|'.join(map(str, layers))})\.(mlp\.)?experts\.\d+\.(gate|up|down)_proj$"
