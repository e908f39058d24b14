"""The random checkpoints of the CPU benchmarks and both engines' files of them, each made once and kept."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.support.peer import Peer
from tools.configs import Config
from tools.make_checkpoint import make_checkpoint, write_all_but_weights

_GENERATION = 2  # in the files' names, and raised whenever the random weights change
_NO_MTP = {"num_nextn_predict_layers": 0}
# As in flash itself, none on the two dense layers: llama.cpp would apply them there, and transformers does not.
_SHARED_LIMITS = {"share_expert_swiglu_limit_list": [0, 0, 1.0, 1.0, 1.4, 1.4]}
CHECKPOINTS = {
    "tiny": dict(model="tiny"),
    "flash": dict(model="flash", layers=6, overrides=_NO_MTP),
    "shrunk-tiny": dict(model="tiny", shrink=True),
    "shrunk-flash": dict(model="flash", shrink=True, overrides=_NO_MTP | _SHARED_LIMITS),
}


class Files:
    """Makes each file when it is first asked for."""

    def __init__(self, work: Path, peer: Peer) -> None:
        self._work = work
        self._peer = peer

    def checkpoint(self, model: str) -> Path:
        return self._once(model, lambda out: make_checkpoint(out, **CHECKPOINTS[model]))

    def folder(self, model: str, experts: str, dense: str = "int8") -> Path:
        def quantize(out: Path) -> None:
            options = ["--experts", experts, "--dense", dense, "--method", "fast", "--no-report"]
            command = [sys.executable, "-m", "ling_edge.cli", "quantize", self.checkpoint(model), out, *options]
            subprocess.check_call(command)

        return self._once(f"{model}-{experts}-{dense}", quantize)

    def gguf(self, model: str, kind: str) -> Path:
        def write(out: Path) -> None:
            if kind == "Q4_K_M":
                self._peer.requantize(self.gguf(model, "Q8_0"), out, kind)
            else:
                self._peer.convert(self.checkpoint(model), out, kind, "F32" if kind == "F32" else "Q8_0")

        return self._once(f"{model}-{kind}.gguf", write)

    def random_gguf(self, model: str, config: Config, experts: str, rest: str) -> Path:
        """This takes seconds and needs no checkpoint, but has no counterpart among our files."""

        def write(out: Path) -> None:
            with tempfile.TemporaryDirectory() as metadata:
                write_all_but_weights(Path(metadata), model, config)
                self._peer.write_random(Path(metadata), out, experts, rest)

        return self._once(f"{model}-{config['num_hidden_layers']}-random-{experts}-{rest}.gguf", write)

    def _once(self, name: str, write: Callable[[Path], object]) -> Path:
        path = self._work / f"{_GENERATION}-{name}"
        partial = self._work / f"partial-{name}"
        if not path.exists():
            print(f"Writing {path}", file=sys.stderr)
            shutil.rmtree(partial, ignore_errors=True)
            write(partial)
            partial.rename(path)
        return path
