"""Turn bf16 weights into the tensors of the publisher's quantized releases."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from tools.configs import Config
from tools.publish import Weights

FP8_BLOCK = 128
INT4_GROUP = 32
FP8_SKIPS = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "b_proj", "gate", "lm_head", "word_embeddings")


@dataclass(frozen=True)
class Release:
    """Describes one kind of release: how its tensors are encoded, and what its config says of that."""

    encode: Callable[[Weights], Weights]
    quantization_config: Config | None = None


def as_int4(weights: Weights) -> Weights:
    for name, weight in weights:
        if ".experts." not in name:
            yield name, weight
            continue
        groups = weight.float().unflatten(1, (-1, INT4_GROUP))
        scale = (groups.abs().amax(2) / 7).bfloat16()
        nibbles = ((groups / scale[..., None]).round().clamp(-7, 7) + 8).to(torch.uint8).flatten(1)
        yield f"{name}_packed", (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(torch.int32)
        yield f"{name}_scale", scale
        yield f"{name}_shape", torch.tensor(weight.shape)


def as_fp8(weights: Weights, power_of_two_scales: bool = False) -> Weights:
    for name, weight in weights:
        if weight.ndim != 2 or name.split(".")[-2] in FP8_SKIPS or len(weight) % FP8_BLOCK:
            yield name, weight
            continue
        blocks = weight.float().unflatten(1, (-1, FP8_BLOCK)).unflatten(0, (-1, FP8_BLOCK))
        scale = blocks.abs().amax((1, 3)) / torch.finfo(torch.float8_e4m3fn).max
        if power_of_two_scales:
            scale = scale.log2().ceil().exp2().to(torch.float8_e8m0fnu)
        codes = (blocks / scale.float()[:, None, :, None]).to(torch.float8_e4m3fn)
        yield name, codes.view(weight.shape)
        yield f"{name}_scale_inv", scale


_FP8: Config = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
}
RELEASES = {
    "bf16": Release(lambda weights: weights),
    "fp8": Release(as_fp8, _FP8),
    "fp8-e8m0": Release(partial(as_fp8, power_of_two_scales=True), _FP8 | {"scale_fmt": "ue8m0"}),
    # The published object's other keys are not known, so readers must go by tensor names and dtypes.
    "int4": Release(as_int4, {"quant_method": "compressed-tensors", "format": "pack-quantized"}),
}
