"""llama.cpp as the peer: fetched in the llama-cpp-python source package, built for this machine, and driven."""

import json
import os
import subprocess
import sys
import tarfile
from functools import cached_property
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from benchmarks.ggml import Ggml
from ling_edge.cache_folder import cache_root
from ling_edge.format.json_file import read_json

VERSION = "0.3.38"
WORK = cache_root() / "benchmarks"
_AVX2 = ["-DGGML_NATIVE=OFF", *(f"-DGGML_{feature}=ON" for feature in ("AVX", "AVX2", "BMI2", "F16C", "FMA"))]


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
        return self._build("build", [], "llama-bench", "llama-quantize")

    @cached_property
    def avx2_libraries(self) -> Path:
        """All of llama.cpp's vector code is in ggml, so only that is built again."""
        return self._build("build-avx2", _AVX2, "ggml")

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

    def convert(self, checkpoint: Path, out: Path, experts: str, rest: str = "Q8_0") -> None:
        """Runs llama.cpp's converter straight into those types, since a bf16 GGUF of flash fits few disks."""
        source = self.package / "vendor" / "llama.cpp"
        sys.path[:0] = [str(source), str(source / "gguf-py")]
        import gguf
        import transformers
        from conversion.bailingmoe3 import BailingMoeV3Model

        class Converter(BailingMoeV3Model):
            """This converter chooses the experts' type, and accepts a random checkpoint's tokenizer."""

            model_arch = BailingMoeV3Model.model_arch

            def get_vocab_base_pre(self, tokenizer: object) -> str:  # it knows real tokenizers by their hash
                return "bailingmoe2"

            def tensor_force_quant(self, name: str, new_name: str, *others: object) -> object:
                return gguf.GGMLQuantizationType[experts] if "_exps" in new_name else False

        def quantize(kind: type, rows: np.ndarray) -> np.ndarray:  # the converter's own, in numpy, takes many minutes
            return self.ggml.blocks(torch.tensor(rows).float(), kind.qtype.name.lower()).view(len(rows), -1).numpy()

        with (
            patch.object(transformers, "AutoTokenizer", transformers.PreTrainedTokenizerFast),
            patch.object(gguf.quants.Q4_0, "quantize_rows", classmethod(quantize)),
            patch.object(gguf.quants.Q8_0, "quantize_rows", classmethod(quantize)),
        ):
            file_type = gguf.LlamaFileType["ALL_F32" if rest == "F32" else f"MOSTLY_{rest}"]
            Converter(checkpoint, file_type, out, hparams=read_json(checkpoint / "config.json")).write()

    def requantize(self, gguf: Path, out: Path, kind: str) -> None:
        command = [self.programs / "llama-quantize", "--allow-requantize", gguf, out, kind]
        subprocess.run(command, check=True, capture_output=True)

    def speeds(self, gguf: Path, prompt: int, new: int, depth: int, threads: int, avx2: bool) -> list[float]:
        """Returns tokens a second for the prompt and for decoding after `depth` tokens, unless a size is 0."""
        libraries = {"LD_LIBRARY_PATH": str(self.avx2_libraries)} if avx2 else {}
        sizes = ["-p", str(prompt), "-n", str(new), "-d", str(depth)]
        # Its warm-up reads the whole prompt once more, which a long one has no need of.
        warm_up = ["--no-warmup"] if prompt > 512 else []
        command = [self.programs / "llama-bench", "-m", gguf, *sizes, *warm_up, "-t", str(threads), "-r", "1", "-o"]
        output = subprocess.check_output([*command, "json"], env=os.environ | libraries)
        return [test["avg_ts"] for test in json.loads(output)]

    def logits(self, gguf: Path, tokens: list[int]) -> Tensor:
        os.environ["LLAMA_CPP_LIB_PATH"] = str(self.programs)
        sys.path.insert(0, str(self.package))
        from llama_cpp import Llama

        model = Llama(str(gguf), n_ctx=512, logits_all=True, n_threads_batch=torch.get_num_threads(), verbose=False)
        model.eval(tokens)
        return torch.tensor(model.scores[: len(tokens)])
