"""Recognises llama.cpp's GGUF files and the names that its users type, in order to refuse them as what they are."""

import re
from collections.abc import Collection
from pathlib import Path

from ling_edge.errors import LingEdgeError

_MAGIC = b"GGUF"
_TAGGED_ID = re.compile(r".+/.+(:(UD-)?([IT]?Q\d|B?F16|F32|MXFP4)\w*|GGUF:[\w.-]+)", re.IGNORECASE)


def refuse_gguf(path: Path) -> None:
    """Refuses a GGUF file under any name, a folder of them, and a name such as owner/name:Q4_K_M."""
    if path.is_dir():
        _refuse_folder(path)
    elif _has_magic(path) or _has_suffix(path.name):
        raise _refusal(f"{path} is a GGUF file")
    elif not path.exists() and _TAGGED_ID.fullmatch(str(path)):
        raise _refusal(f"{path} names a GGUF file")


def refuse_gguf_repository(repository: str, files: Collection[str]) -> None:
    """One that also holds safetensors weights is accepted."""
    has_weights = any(file.endswith(".safetensors") and "/" not in file for file in files)
    if not has_weights and any(map(_has_suffix, files)):
        raise _refusal(f"{repository} holds GGUF files")


def _refuse_folder(folder: Path) -> None:
    if any(not _has_magic(shard) for shard in folder.glob("*.safetensors")):
        return
    # Large models have a subfolder for each quantization.
    if any(folder.glob("*/*.gguf")) or any(_has_suffix(path.name) or _has_magic(path) for path in folder.iterdir()):
        raise _refusal(f"{folder} holds GGUF files")


def _has_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _has_magic(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except PermissionError:  # an unrelated file may be private, and a needed one is reported when it is opened
        return False


def _refusal(finding: str) -> LingEdgeError:
    return LingEdgeError(
        f"{finding}. That is llama.cpp's format, which ling-edge does not read. Give the folder or hub id of a "
        "safetensors release, such as inclusionAI/Ling-3.0-tiny, and ling-edge will quantize it."
    )
