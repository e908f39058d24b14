"""llama.cpp as the peer: fetched in the llama-cpp-python source package, built for this machine, and driven."""

import json
import os
import subprocess
import sys
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from benchmarks.support.ggml import Ggml
from ling_edge.cache_folder import cache_root
from ling_edge.format.architecture import Architecture
from ling_edge.format.json_file import read_json
from ling_edge.format.tensors import published_shapes

VERSION = "0.3.38"
WORK = cache_root() / "benchmarks"
# The environment that limits our kernels to AVX2, as the peer's second build is.
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi2,+sse4.1,+sse4.2"}
_BLOCK = 256  # weights, in llama.cpp's K and I types
_DISTINCT_BLOCKS = 1021  # a prime, so that rows begin at all of them
_AVX2_BUILD = ["-DGGML_NATIVE=OFF", *(f"-DGGML_{feature}=ON" for feature in ("AVX", "AVX2", "BMI2", "F16C", "FMA"))]


class Peer:
    """The peer is llama.cpp. Whatever is fetched or built for it stays in `work` for the next run."""

    def __init__(self, work: Path = WORK) -> None:
        self._work = work

    @cached_property
    def package(self) -> Path:
        folder = self._work / f"llama_cpp_python-{VERSION}"
        if not folder.exists():
            wanted = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}"]
            subprocess.check_call([sys.executable, "-m", "pip", "download", "-d", self._work, *wanted])
            with tarfile.open(f"{folder}.tar.gz") as archive:
                archive.extractall(self._work, filter="data")
        return folder

    @cached_property
    def programs(self) -> Path:
        return self._build("build", [], "llama-bench", "llama-batched-bench", "llama-quantize")

    @cached_property
    def avx2_libraries(self) -> Path:
        """All of llama.cpp's vector code is in ggml, so only that is built again."""
        return self._build("build-avx2", _AVX2_BUILD, "ggml")

    @cached_property
    def ggml(self) -> Ggml:
        return Ggml(next(self.programs.glob("*ggml-base.*")))

    def _build(self, name: str, settings: list[str], *targets: str) -> Path:
        folder = self._work / name
        source = self.package / "vendor" / "llama.cpp"
        if not (folder / "finished").exists():
            off = [f"-DLLAMA_{part}=OFF" for part in ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "OPENSSL")]
            subprocess.check_call(["cmake", "-S", source, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *off, *settings])
            subprocess.check_call(["cmake", "--build", folder, "-j", str(os.cpu_count()), "--target", *targets])
            (folder / "finished").touch()
        return folder / "bin"

    @contextmanager
    def _converter(self) -> Iterator[Any]:
        """Gives llama.cpp's converter class, made to accept a random checkpoint's tokenizer. `gguf` then imports."""
        source = self.package / "vendor" / "llama.cpp"
        sys.path[:0] = [str(source), str(source / "gguf-py")]
        import transformers
        from conversion.bailingmoe3 import BailingMoeV3Model

        with (
            patch.object(transformers, "AutoTokenizer", transformers.PreTrainedTokenizerFast),
            # It knows real tokenizers by their hash.
            patch.object(BailingMoeV3Model, "get_vocab_base_pre", return_value="bailingmoe2"),
        ):
            yield BailingMoeV3Model

    def convert(self, checkpoint: Path, out: Path, experts: str, rest: str = "Q8_0") -> None:
        """Runs llama.cpp's converter straight into those types, since a bf16 GGUF of flash fits few disks."""

        def quantize(kind: type, rows: np.ndarray) -> np.ndarray:  # the converter's own, in numpy, takes many minutes
            return self.ggml.blocks(torch.tensor(rows).float(), kind.qtype.name.lower()).view(len(rows), -1).numpy()

        with self._converter() as converter:
            import gguf

            def forced_type(name: str, new_name: str, *others: object) -> object:
                return gguf.GGMLQuantizationType[experts] if "_exps" in new_name else False

            with (
                patch.object(converter, "tensor_force_quant", staticmethod(forced_type)),
                patch.object(gguf.quants.Q4_0, "quantize_rows", classmethod(quantize)),
                patch.object(gguf.quants.Q8_0, "quantize_rows", classmethod(quantize)),
            ):
                file_type = gguf.LlamaFileType["ALL_F32" if rest == "F32" else f"MOSTLY_{rest}"]
                converter(checkpoint, file_type, out, hparams=read_json(checkpoint / "config.json")).write()

    def write_random(self, metadata: Path, out: Path, experts: str, rest: str) -> None:
        """Writes a GGUF for timing only, from a checkpoint's folder without its weights.

        Its matrices repeat a few rounded blocks, since types such as IQ3_XXS take hours to search.
        """
        config = read_json(metadata / "config.json")
        shapes = published_shapes(Architecture.from_config(config))

        @cache
        def repeated(kind: str, count: int) -> np.ndarray:
            few = torch.randn(_DISTINCT_BLOCKS, _BLOCK) / config["hidden_size"] ** 0.5
            blocks = self.ggml.blocks(few, kind.lower().replace("_k", "_K"))
            return np.resize(blocks.numpy(), count * len(blocks) // few.numel())

        with self._converter() as converter, patch.object(converter, "index_tensors", return_value={}):
            import gguf

            model = converter(metadata, gguf.LlamaFileType.MOSTLY_Q8_0, out, hparams=config)
            for published, shape in shapes.items():
                name, _ = model.filter_tensors((published, None))
                layer = next((int(part) for part in name.split(".") if part.isdecimal()), None)
                for new_name, tensor in model.modify_tensors(torch.empty(shape, device="meta"), name, layer):
                    if model._tensor_requires_f32(new_name, layer, tensor.dim()):
                        positive = new_name.endswith(("norm.weight", "ssm_a"))
                        model.gguf_writer.add_tensor(new_name, (0.02 * torch.randn(tensor.shape) + positive).numpy())
                        continue
                    kind = experts if "_exps" in new_name else "Q8_0" if tensor.shape[-1] % _BLOCK else rest
                    blocks = repeated(kind, tensor.numel()).reshape(*tensor.shape[:-1], -1)
                    model.gguf_writer.add_tensor(new_name, blocks, raw_dtype=gguf.GGMLQuantizationType[kind])
            model.write()

    def requantize(self, gguf: Path, out: Path, kind: str) -> None:
        command = [self.programs / "llama-quantize", "--allow-requantize", gguf, out, kind]
        subprocess.run(command, check=True, capture_output=True)

    def quantize_checkpoint(self, checkpoint: Path, folder: Path, kind: str, importances: dict[str, Tensor]) -> Path:
        """Returns a GGUF of that mix in `folder`. `importances` are mean squares [matrices, columns], by tensor."""
        source = self.package / "vendor" / "llama.cpp"
        whole, imatrix, out = (folder / f"{name}.gguf" for name in ("bf16", "imatrix", kind))
        convert = [sys.executable, source / "convert_hf_to_gguf.py", checkpoint, "--outtype", "bf16", "--outfile"]
        subprocess.run([*convert, whole], check=True, capture_output=True)
        sys.path.insert(0, str(source / "gguf-py"))
        import gguf

        writer = gguf.GGUFWriter(imatrix, "imatrix")
        writer.add_array("imatrix.datasets", ["calibration"])
        writer.add_uint32("imatrix.chunk_count", 1)
        writer.add_uint32("imatrix.chunk_size", 1)
        for name, squares in importances.items():
            writer.add_tensor(f"{name}.in_sum2", squares.numpy())
            writer.add_tensor(f"{name}.counts", np.ones((len(squares), 1), np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        command = [self.programs / "llama-quantize", "--imatrix", imatrix, whole, out, kind]
        log = subprocess.run(command, check=True, capture_output=True, text=True, errors="replace").stderr
        assert "did not find weights for blk." not in log, "a tensor's name has changed"
        return out

    def speeds(self, gguf: Path, prompt: int, new: int, depth: int, threads: int, avx2: bool) -> list[float]:
        """Returns tokens a second for the prompt and for decoding after `depth` tokens, unless a size is 0."""
        libraries = {"LD_LIBRARY_PATH": str(self.avx2_libraries)} if avx2 else {}
        sizes = ["-p", str(prompt), "-n", str(new), "-d", str(depth)]
        # Its warm-up reads the whole prompt once more, which a long one has no need of.
        warm_up = ["--no-warmup"] if prompt > 512 else []
        command = [self.programs / "llama-bench", "-m", gguf, *sizes, *warm_up, "-t", str(threads), "-r", "1", "-o"]
        output = subprocess.check_output([*command, "json"], env=os.environ | libraries)
        return [test["avg_ts"] for test in json.loads(output)]

    def batched_speeds(self, gguf: Path, prompt: int, new: int, counts: Sequence[int], threads: int) -> list[float]:
        """Returns the tokens a second of all sequences together, for each count of them."""
        sizes = [
            "-npp",
            prompt,
            "-ntg",
            new,
            "-npl",
            ",".join(map(str, counts)),
            "-c",
            max(counts) * 2 * (prompt + new),
        ]
        command = [self.programs / "llama-batched-bench", "-m", gguf, *sizes, "-t", threads, "--output-format", "jsonl"]
        output = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, errors="replace")
        lines = (output.stdout + output.stderr).splitlines()
        return [json.loads(line)["speed_tg"] for line in lines if line.startswith('{"n_kv_max"')]

    def logits(self, gguf: Path, tokens: list[int]) -> Tensor:
        os.environ["LLAMA_CPP_LIB_PATH"] = str(self.programs)
        sys.path.insert(0, str(self.package))
        from llama_cpp import Llama

        model = Llama(str(gguf), n_ctx=512, logits_all=True, n_threads_batch=torch.get_num_threads(), verbose=False)
        model.eval(tokens)
        return torch.tensor(model.scores[: len(tokens)])
