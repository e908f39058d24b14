"""Compares a model folder with the checksums in its manifest, and says what to do about a difference."""

import codecs
import hashlib
import itertools
import json
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ling_edge.cache_folder import cache_path, cache_root
from ling_edge.errors import DamagedModel
from ling_edge.format.integrity import fresh_checksums, remembered_checksums
from ling_edge.progress import Notify, Progress

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
TOOL_TEMPLATE = "tool_use.jinja"
# People edit these, so an edit is no damage.
SETTINGS_FILES = ("chat_template.jinja", "chat_template.json", TOOL_TEMPLATE, "generation_config.json")
_TEXT_FILES = ("config.json", *TOKENIZER_FILES, *SETTINGS_FILES)
_NAMED_FILES = 3  # in one message


class Difference(NamedTuple):
    """A file that is not as the manifest records it."""

    name: str
    expected: str | None  # its checksum, or None if the manifest lists none
    found: str | None  # None if the file is missing

    @property
    def is_text(self) -> bool:
        return self.name in _TEXT_FILES

    @property
    def is_setting(self) -> bool:
        return self.name in SETTINGS_FILES

    @property
    def fault(self) -> str:
        if self.found is None:
            return "missing"
        if self.expected is None:
            return "not listed in the manifest"
        if self.is_setting:
            return "edited"
        return "damaged or edited" if self.is_text else "damaged"


def find_differences(
    folder: Path, checksums: dict[str, str], progress: Progress, reread: bool = False
) -> list[Difference]:
    """Without `reread`, only new and changed files are read. A folder that has no checksums has no differences."""
    if not checksums:
        return []
    names = dict.fromkeys([*checksums, *_TEXT_FILES])
    present = [folder / name for name in names if (folder / name).is_file()]
    compute = fresh_checksums if reread else remembered_checksums
    found = compute(present, progress)
    compared = [Difference(name, checksums.get(name), found.get(folder / name)) for name in names]
    return [each for each in compared if each.found != each.expected and not _is_only_saved_anew(folder, each)]


def refuse_damage(folder: Path, differences: list[Difference], notify: Notify) -> None:
    """Raises DamagedModel unless only settings differ, each of which gets a notice."""
    damaged = [each for each in differences if not each.is_setting]
    if damaged:
        raise damage_error(folder, damaged)
    for each in differences:
        notify(f"{each.name} is {each.fault}, so replies may differ. `{_accepting(folder)}` ends this notice.")


def damage_error(folder: Path, differences: list[Difference]) -> DamagedModel:
    faults = [f"{each.name} is {each.fault}" for each in differences[:_NAMED_FILES]]
    if len(differences) > _NAMED_FILES:
        faults.append(f"and {len(differences) - _NAMED_FILES} more")
    advice = remedy(folder, [each.name for each in differences])
    if all(each.is_text for each in differences):
        advice += f" If you made the change on purpose, run `{_accepting(folder)}`."
    return DamagedModel(f"{folder} is not as it was written: {', '.join(faults)}. {advice}")


def remedy(folder: Path, names: list[str]) -> str:
    """Says how to get sound copies of those files, which depends on where the folder came from."""
    # A variant lies inside the conversion whose weights it links to.
    for conversion in (folder.resolve(), *folder.resolve().parents):
        if conversion.parent == cache_root().resolve() and any(conversion.glob("*.safetensors")):
            return f"Delete {conversion}, and the next run on its source quantizes it again."
    if folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--"):
        # The files of a hub snapshot are links, and the hub's client would link a damaged blob again.
        blobs = [(folder / name).resolve() for name in names]
        target = blobs[0] if len(blobs) == 1 and blobs[0].exists() else folder.parents[1]
        return f"Delete {target}, and give the model's hub id to download it again."
    return "Copy or download the model's folder again, or delete it and quantize again."


def _accepting(folder: Path) -> str:
    return f"ling-edge verify {shlex.quote(str(folder))} --accept-edits"


def _is_only_saved_anew(folder: Path, difference: Difference) -> bool:
    """Whether a text file differs only in what editors and git change: line endings, a BOM or JSON's indentation."""
    if not (difference.is_text and difference.found and difference.expected):
        return False
    marker = cache_path("checksums", (difference.found, difference.expected))  # a tokenizer takes a second to try
    with suppress(OSError):
        if marker.exists():
            return True
    for form in _saved_forms(folder / difference.name):
        if hashlib.sha256(form).hexdigest() == difference.expected:
            with suppress(OSError):
                marker.touch()
            return True
    return False


def _saved_forms(path: Path) -> Iterator[bytes]:
    """Yields the bytes that the file may have had before an editor or git saved it."""
    for text in _layouts(path):
        for ending, newline, mark in itertools.product((b"", b"\n"), (b"\n", b"\r\n"), (b"", codecs.BOM_UTF8)):
            yield mark + (text + ending).replace(b"\n", newline)


def _layouts(path: Path) -> Iterator[bytes]:
    """Yields the file's text, and then its JSON in each usual layout. None has a BOM, a CR or a final newline."""
    data = path.read_bytes()
    yield data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").removesuffix(b"\n")
    if path.suffix != ".json":
        return
    with suppress(ValueError, RecursionError):
        content = json.loads(data)
        for escaped in (False, True):
            yield json.dumps(content, ensure_ascii=escaped, separators=(",", ":")).encode()
            for indent in (2, 4, None):
                yield json.dumps(content, ensure_ascii=escaped, indent=indent).encode()
