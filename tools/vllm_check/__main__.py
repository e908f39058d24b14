"""Has vLLM's own config and weight-loading code take each kind of export. It needs Linux and a C compiler, but no GPU.

    python -m tools.vllm_check VENV --python python3.14

It installs the latest vLLM into VENV (6.5 GB), unless that has one already. `--python` must be a version that vLLM
supports.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path

from tools.vllm_check.exports import KINDS, make_export

# These requirements of vLLM are GPU kernels and media codecs, which take gigabytes and have no part in loading weights.
_NOT_INSTALLED = ("flashinfer", "humming", "nvidia", "quack", "tilelang", "tokenspeed")
_NOT_INSTALLED += ("fastsafetensors", "instanttensor", "pynvvideocodec", "torchaudio", "torchcodec")
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def install_vllm(venv: Path, python: str) -> None:
    if not venv.exists():
        subprocess.run([python, "-m", "venv", venv], check=True)
    pip = [str(venv / "bin" / "pip"), "install", "--quiet", "--no-compile", "--no-cache-dir", "--only-binary=vllm"]
    # Without the bound, pip would quietly take an old vLLM on a Python that is too new for the latest.
    subprocess.run([*pip, "--no-deps", "vllm>=0.36"], check=True)
    (vllm,) = distributions(name="vllm", path=list(map(str, venv.glob("lib/*/site-packages"))))
    needed = [each for each in vllm.requires or [] if not each.lower().startswith(_NOT_INSTALLED)]
    subprocess.run([*pip, "--no-warn-conflicts", *(each for each in needed if "extra ==" not in each)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("venv", type=Path, metavar="VENV")
    parser.add_argument("--python", required=True, help="the interpreter that makes VENV")
    options = parser.parse_args()
    install_vllm(options.venv, options.python)
    with tempfile.TemporaryDirectory() as scratch:
        exports = [make_export(kind, Path(scratch, kind)) for kind in KINDS]
        command = [options.venv / "bin" / "python", "-I", Path(__file__).with_name("load.py"), *exports]
        environment = os.environ | _OFFLINE | {"VLLM_CACHE_ROOT": scratch, "VLLM_LOGGING_LEVEL": "WARNING"}
        sys.exit(subprocess.run(command, env=environment).returncode)


if __name__ == "__main__":
    main()
