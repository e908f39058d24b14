"""Has vLLM load exported checkpoints on the CPU, and checks that every tensor is used and every parameter is filled.

This file runs in vLLM's environment, so it imports nothing of ling-edge.
"""

import argparse
import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import vllm
import vllm.platforms
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

HF_OVERRIDES = {"head_dim": 128}  # as docs/export.md tells users
CAPABILITY = 8, 6  # an RTX 30. For an H100, vLLM imports kernel packages that are not installed.
# vLLM makes these for a quantized KV cache, and gives them defaults. An export declares no such cache.
_KV_CACHE_SCALES = re.compile(r".*\.mla_attn\.[qkv]_(scale|zero_point)")


def pretend_gpu() -> None:
    """Makes vLLM choose its layers and kernels for a card of that CAPABILITY. Tensors stay on the CPU."""
    _load_empty_driver()
    os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"  # a CUDA stream would need the card
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class AbsentGpu(NonNvmlCudaPlatform):
        device_type = "cpu"

        @classmethod
        def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
            return DeviceCapability(*CAPABILITY)

        @classmethod
        def get_device_name(cls, device_id: int = 0) -> str:
            return "no card"

        @classmethod
        def get_device_total_memory(cls, device_id: int = 0) -> int:
            return 24 << 30

        @classmethod
        def num_compute_units(cls, device_id: int = 0) -> int:
            return 82

    vllm.platforms._current_platform = AbsentGpu()


def _load_empty_driver() -> None:
    """vLLM's extensions link to NVIDIA's driver. Reading weights never calls it, so an empty library will do."""
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, "libcuda.so.1")
        subprocess.run(["cc", "-shared", "-xc", os.devnull, f"-Wl,-soname,{library.name}", "-o", library], check=True)
        ctypes.CDLL(library)
    sys.setdlopenflags(os.RTLD_LAZY)


class Ledger(TorchDispatchMode):
    """A ledger watches torch's copies, since vLLM skips the tensors that it does not know without an error."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._parameters = {name: each for name, each in model.named_parameters() if not _KV_CACHE_SCALES.match(name)}
        # Each parameter has a twin, in which a copy into the parameter sets the same elements.
        self._filled = {_address(each): torch.zeros_like(each, dtype=torch.bool) for each in model.parameters()}
        self._current = ""
        self.uncopied: dict[str, int] = {}  # how many elements of each tensor have not reached a parameter

    def watch(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            self._current = name
            self.uncopied[name] = tensor.numel()
            yield name, tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default and _address(args[0]) in self._filled:
            target = args[0]
            self._filled[_address(target)].as_strided(target.shape, target.stride(), target.storage_offset()).fill_(1)
            self.uncopied[self._current] -= target.numel()
        return func(*args, **(kwargs or {}))

    def unfilled(self) -> list[str]:
        return [name for name, each in self._parameters.items() if not self._filled[_address(each)].all()]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def check(folder: Path) -> list[str]:
    """Returns what is wrong."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    has_mtp = json.loads((folder / "config.json").read_text())["num_nextn_predict_layers"]
    config = EngineArgs(
        model=str(folder),
        hf_overrides=dict(HF_OVERRIDES),
        speculative_config={"method": "mtp", "num_speculative_tokens": 1} if has_mtp else None,
        max_model_len=4096,
        enforce_eager=True,
        use_tqdm_on_load=False,
    ).create_engine_config()
    model_configs = [config.model_config]
    if has_mtp:
        model_configs.append(config.speculative_config.draft_model_config)
    unused = set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"])
    print(f"{folder.name}: {len(unused)} tensors")
    faults = []
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as scratch:
        init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        for model_config in model_configs:
            loader = get_model_loader(config.load_config)
            with set_default_torch_dtype(model_config.dtype):
                model = loader.create_model(config, model_config)
                with Ledger(model) as ledger:
                    model.load_weights(ledger.watch(loader.get_all_weights(model_config, model)))
            unused -= {name for name, left in ledger.uncopied.items() if left == 0}
            faults += [f"The parameter {name} was not filled." for name in ledger.unfilled()]
            print(f"  {type(model).__name__}: {_expert_kernels(model)}")
    return faults + [f"The tensor {name} was not used." for name in sorted(unused)]


def _expert_kernels(model: nn.Module) -> str:
    methods = [getattr(module, "quant_method", None) for module in model.modules()]
    chosen = {
        f"{type(each).__name__} on {each.experts_cls.__name__}" for each in methods if hasattr(each, "experts_cls")
    }
    return ", ".join(sorted(chosen))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    options = parser.parse_args()
    pretend_gpu()
    print(f"vLLM {vllm.__version__}, as for a card of compute capability {CAPABILITY[0]}.{CAPABILITY[1]}")
    failed = False
    for folder in options.folders:
        faults = check(folder)
        for line in faults[:20] or ["Every tensor was used, and every parameter was filled."]:
            print(f"  {line}")
        failed |= bool(faults)
    sys.exit(failed)


if __name__ == "__main__":
    main()
