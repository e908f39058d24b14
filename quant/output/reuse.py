"""Lets a finished conversion serve a source whose name or small files have changed, without quantizing again."""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from ling_edge.disk_space import explain_full_disk, require_space
from ling_edge.errors import LingEdgeError
from ling_edge.format.integrity import checksum, remembered_checksums
from ling_edge.format.manifest import MANIFEST, Manifest, replace_model_file
from ling_edge.progress import no_progress
from ling_edge.quant.output.folder import locked
from ling_edge.quant.output.small_files import SMALL_FILES, SmallFiles
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.sources.source import Source

REPLACED = "replaced"
VARIANTS = "variants"


def find_recipes(candidates: Collection[str | None], source: Source, recipes: Collection[Recipe]) -> dict[str, Recipe]:
    """Returns the candidates that belong to this source and one of the recipes, each with its recipe.

    Shards are hashed only as a last resort.
    """

    def matching(identity: str) -> dict[str, Recipe]:
        known = {recipe.fingerprint(identity): recipe for recipe in recipes}
        return {fingerprint: recipe for fingerprint, recipe in known.items() if fingerprint in candidates}

    if not candidates:
        return {}
    return matching(source.stamp) or matching(source.identity)


def renew_fingerprint(folder: Path, source: Source, recipe: Recipe) -> None:
    """Replaces a fingerprint that was made from the source's stamp, which the next rename or edit would invalidate."""
    if not os.access(folder, os.W_OK):
        return  # a read-only model still serves, and the shards would be hashed for nothing at every start
    manifest = Manifest.read(folder)
    fingerprint = recipe.fingerprint(source.identity)
    if manifest.fingerprint != fingerprint:
        with suppress(OSError):  # so does one on a full disk
            _write_manifest(folder, replace(manifest, fingerprint=fingerprint))


def update_small_files(out: Path, small_files: SmallFiles) -> list[str]:
    """Gives a model folder these small files, and returns the names of those that changed.

    The manifest is replaced last. A run that is stopped leaves each file either old or new, and the next one goes on.
    """
    if not _outdated(out, small_files):
        return []
    small_files.check()
    with explain_full_disk(out), locked(out):
        manifest = Manifest.read(out)
        for name, found in _checksums(out).items():
            if found not in (manifest.checksums.get(name), small_files.checksums.get(name)):
                raise LingEdgeError(
                    f"{out / name} is damaged or edited. Move it away, and this command will restore the source's."
                )
        outdated = _outdated(out, small_files)
        for name in outdated:
            _keep_copy(out / name)
            if name in small_files.contents:
                replace_model_file(out, name, small_files.contents[name])
            else:
                (out / name).unlink(missing_ok=True)
        _write_manifest(out, replace(manifest, checksums=weight_checksums(manifest) | small_files.checksums))
    return outdated


def with_small_files(conversion: Path, small_files: SmallFiles, label: str, name: str) -> Path:
    """Returns a model folder with the weights of `conversion` and these small files.

    The conversion itself is never changed, since another source or a running model may be using it. If its files
    differ, the result is a variant: a folder inside it that links to its weights, and that is deleted with it.
    """
    if not _outdated(conversion, small_files):
        return conversion
    variant = conversion / VARIANTS / f"{name}-{small_files.digest[:16]}"
    if _is_finished(variant, small_files):
        return variant
    small_files.check()
    with explain_full_disk(conversion), FileLock(conversion / f"{VARIANTS}.lock"):
        if not _is_finished(variant, small_files):  # another run may have made it meanwhile
            _make_variant(conversion, variant, small_files, label)
    return variant


def weight_checksums(manifest: Manifest) -> dict[str, str]:
    return {name: digest for name, digest in manifest.checksums.items() if name not in SMALL_FILES}


def _keep_copy(path: Path) -> None:
    """After `verify --accept-edits`, nothing tells a user's own edit from an earlier version of the source's file."""
    if path.is_file():
        copy = path.parent / REPLACED / f"{checksum(path)[:8]}-{path.name}"
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)


def _is_finished(variant: Path, small_files: SmallFiles) -> bool:
    try:
        return not _outdated(variant, small_files)
    except LingEdgeError:  # its manifest is missing or damaged
        return False


def _make_variant(conversion: Path, variant: Path, small_files: SmallFiles, label: str) -> None:
    manifest = Manifest.read(conversion)
    weights = weight_checksums(manifest)
    shutil.rmtree(variant, ignore_errors=True)
    variant.mkdir(parents=True)
    for name in weights:
        try:
            (variant / name).symlink_to(Path("..", "..", name))
        except OSError:  # exFAT, the usual format of external disks, has no links
            require_space((variant, (conversion / name).stat().st_size))
            shutil.copyfile(conversion / name, variant / name)
    small_files.write(variant)
    _write_manifest(variant, replace(manifest, source=label, checksums=weights | small_files.checksums))


def _outdated(folder: Path, small_files: SmallFiles) -> list[str]:
    """Returns the names of the small files that differ from these, on disk or in the manifest."""
    listed = Manifest.read(folder).checksums
    found = _checksums(folder)
    wanted = small_files.checksums
    return [name for name in SMALL_FILES if wanted.get(name) != listed.get(name) or wanted.get(name) != found.get(name)]


def _checksums(folder: Path) -> dict[str, str]:
    paths = [folder / name for name in SMALL_FILES if (folder / name).is_file()]
    return {path.name: digest for path, digest in remembered_checksums(paths, no_progress).items()}


def _write_manifest(folder: Path, manifest: Manifest) -> None:
    replace_model_file(folder, MANIFEST, manifest.to_json().encode())
