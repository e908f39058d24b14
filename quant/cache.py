"""Finds a runnable model for whatever the user named, quantizing it into a cache folder on first use."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple, get_args

from ling_edge.atomic import replacing
from ling_edge.cache_folder import cache_path, cache_root
from ling_edge.cache_use import note_use
from ling_edge.errors import LingEdgeError
from ling_edge.format.manifest import MANIFEST, Manifest
from ling_edge.progress import Notify, Progress
from ling_edge.quant.allocation.expected_kl import describe_accuracy
from ling_edge.quant.allocation.sizes import auto_bits, plan_size
from ling_edge.quant.announcements import Confirm, announce_conversion, announce_download, announce_spare_download
from ling_edge.quant.output.small_files import SmallFiles
from ling_edge.quant.recipe import DEFAULT_BITS, EXPERTS_BY_BITS, Method, Recipe, experts_of
from ling_edge.quant.sources.source import Source, Unreachable, hub_id, locate
from ling_edge.runtime.fit import Machine
from ling_edge.runtime.startup import Limits

METHODS: tuple[Method, ...] = get_args(Method)  # the most accurate first


class Wanted(NamedTuple):
    """This is what the user asked of a conversion. None leaves the choice open."""

    bits: float | None
    method: Method | None

    def recipes(self) -> list[Recipe]:
        """Returns the recipes whose conversions would serve, best first. It refuses options that conflict."""
        if self.method not in (None, *METHODS):
            raise LingEdgeError(f"There is no method {self.method!r}. Choose one of {', '.join(METHODS)}.")
        if self.bits is not None and self.method:
            return [Recipe(experts_of(self.bits), method=self.method)]
        schemes = reversed(EXPERTS_BY_BITS.values()) if self.bits is None else [experts_of(self.bits)]
        return [
            Recipe(scheme, method=method)
            for scheme, method in product(schemes, [self.method] if self.method else METHODS)
            if not (scheme.trellis and method == "quanto")
        ]

    def has_size(self, manifest: Manifest) -> bool:
        schemes = manifest.expert_schemes.values()
        return self.bits is None or all(scheme.bits_per_weight == self.bits for scheme in schemes)

    def has_method(self, manifest: Manifest) -> bool:
        """A model in which nothing needed rounding names no method, and is what `fast` makes of the int4 release."""
        return self.method in (None, manifest.method or "fast")

    def is_met_by(self, manifest: Manifest) -> bool:
        return self.has_size(manifest) and self.has_method(manifest)


def runnable_folder(
    name: str | Path,
    device: str | None,
    notify: Notify,
    progress: Progress,
    limits: Limits | None = None,
    bits: float | None = None,
    method: Method | None = None,
    confirm: Confirm | None = None,
) -> Path:
    """Returns a model folder for a folder or hub id. Without a device, nothing is converted.

    Without `bits`, a conversion of any size serves, and a first one is sized to the machine and the limits. Without
    `method`, one by any method serves, and a first one is calibrated. `confirm` is asked before very long work.
    """
    wanted = Wanted(bits, method)
    wanted.recipes()  # wrong options are refused before the hub is asked
    machine = cache(partial(Machine.installed, device or "auto", limits or Limits()))
    on_hub = hub_id(name) is not None
    last = _last_used(str(name), wanted) if on_hub else None  # its download may be long deleted
    try:
        source = locate(name, notify, progress, patient=last is None)
        if last and source.outage and not source.converted:
            raise source.outage
        folder = None if source.converted else _existing_conversion(source, wanted, machine, notify)
    except Unreachable as outage:
        if last is None:
            raise
        notify(f"{outage}\nMeanwhile this is the last conversion made: {Manifest.read(last).source}.")
        note_use(last)
        return last
    if source.converted:
        _check_options(source, wanted)
        announce_download(source, notify, confirm)
        note_use(source.folder)
        return source.fetch(progress)
    if folder is None:
        if device is None:
            raise LingEdgeError(f"{source.label} is not quantized yet. Name a folder that `ling-edge quantize` wrote.")
        begun = _unfinished_conversion(source, wanted, notify)
        folder, recipe = begun or _new_conversion(source, wanted, machine, notify)
        announce_conversion(source, folder, recipe, bool(machine().memory.gpu), notify, confirm)
        _convert(source, folder, recipe, device, notify, progress)
    if on_hub:
        _record_use(str(name), folder)
    note_use(folder)
    return folder


def _check_options(source: Source, wanted: Wanted) -> None:
    if wanted == (None, None):
        return
    source.fetch_file(MANIFEST)
    manifest = Manifest.read(source.folder)
    if not wanted.is_met_by(manifest):
        how = "by another method, and --method" if wanted.has_size(manifest) else "in another size, and --bits"
        raise LingEdgeError(
            f"{source.label} is quantized already, {how} cannot change it. "
            "Drop that option, or name the checkpoint that it was made from."
        )


def _existing_conversion(source: Source, wanted: Wanted, machine: Callable[[], Machine], notify: Notify) -> Path | None:
    """Returns a folder with the source's own small files, if its weights have been converted under any name."""
    # Imported here, so that a ling-edge model's own folder starts without the 30 ms that filelock takes.
    from ling_edge.quant.output.reuse import find_recipes, renew_fingerprint, with_small_files

    folders = dict[str | None, Path]()
    for folder, manifest in _conversions():
        folders.setdefault(manifest.fingerprint, folder)
    recipes = [each for recipe in wanted.recipes() for each in (recipe, recipe.with_int8_default())]
    found = find_recipes(folders, source, recipes)
    if not found:
        return None
    fingerprint = _best_suited(found, source, machine)
    found_bits = found[fingerprint].experts.bits_per_weight
    sizes = {recipe.experts for recipe in found.values()}
    if wanted.bits is None and (len(sizes) > 1 or found_bits < DEFAULT_BITS):
        notify(f"Using the conversion whose experts have {found_bits:g} bits. --bits chooses another size.")
    _mention_method(found[fingerprint], wanted, notify)
    renew_fingerprint(folders[fingerprint], source, found[fingerprint])
    return with_small_files(folders[fingerprint], SmallFiles.fetch(source), source.label, _readable(source.label))


def _best_suited(found: dict[str, Recipe], source: Source, machine: Callable[[], Machine]) -> str:
    """Of several conversions, which come best first, returns the best that stays off the disk, or else the smallest."""
    smallest = min(found, key=lambda fingerprint: found[fingerprint].experts.bits_per_weight)
    for fingerprint, recipe in found.items():
        if fingerprint == smallest or plan_size(recipe, source.architecture, machine()).off_disk:
            break
    return fingerprint


def _mention_method(recipe: Recipe, wanted: Wanted, notify: Notify) -> None:
    if wanted.method is None and recipe.method != "calibrated":
        notify(f"This conversion is by the {recipe.method} method. --method calibrated makes a more accurate one.")


def _unfinished_conversion(source: Source, wanted: Wanted, notify: Notify) -> tuple[Path, Recipe] | None:
    """Returns the folder in which a conversion of these weights was last stopped, under any name, and its recipe."""
    from ling_edge.quant.output.earlier import recipe_in
    from ling_edge.quant.output.folder import JOURNAL

    for journal in _newest_first(JOURNAL):
        if recipe := recipe_in(journal.parent, source, wanted.recipes()):
            begun_bits = recipe.experts.bits_per_weight
            notify(
                f"The experts get {begun_bits:g} bits, as in the conversion that was begun. "
                f"{_expected_accuracy(recipe, source)} --bits chooses another size."
            )
            _mention_method(recipe, wanted, notify)
            return journal.parent, recipe
    return None


def _new_conversion(
    source: Source, wanted: Wanted, machine: Callable[[], Machine], notify: Notify
) -> tuple[Path, Recipe]:
    _ = source.architecture  # another kind of model is refused before its index is fetched
    recipe, *_ = wanted.recipes()
    if wanted.bits is None and recipe.method != "quanto":  # which has only one size
        recipe = replace(recipe, experts=experts_of(auto_bits(recipe, source, machine(), notify)))
    else:
        notify(f"The experts get {recipe.experts.bits_per_weight:g} bits. {_expected_accuracy(recipe, source)}")
    return cache_root() / f"{_readable(source.label)}-{recipe.fingerprint(source.identity)[:16]}", recipe


def _expected_accuracy(recipe: Recipe, source: Source) -> str:
    return describe_accuracy(recipe.experts.bits_per_weight, source.release, recipe.method == "calibrated")


def _convert(source: Source, out: Path, recipe: Recipe, device: str, notify: Notify, progress: Progress) -> None:
    from ling_edge.quant.convert import quantize  # compiles the rounding kernel

    if device == "reference":  # the float32 twin would take days over the text
        device = "cpu"
    quantize(source, out, recipe, progress, device=device, notify=notify)
    announce_spare_download(source, notify)


def _newest_first(name: str) -> list[Path]:
    """Returns the files of this name in the cache's conversions."""
    return sorted(cache_root().glob(f"*/{name}"), key=os.path.getmtime, reverse=True)


def _conversions() -> Iterator[tuple[Path, Manifest]]:
    """Yields the finished conversions in the cache, newest first."""
    for path in _newest_first(MANIFEST):
        try:
            manifest = Manifest.read(path.parent)
        except (LingEdgeError, OSError):
            continue
        yield path.parent, manifest


def _record_use(name: str, folder: Path) -> None:
    """Notes which folder served a hub id, for the times when the hub cannot say what that id holds."""
    record = cache_path("hub-ids", name)
    with suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        with replacing(record) as partial:
            partial.write_bytes(os.fsencode(folder.relative_to(cache_root())))


def _last_used(name: str, wanted: Wanted) -> Path | None:
    """Returns the folder that last served a hub id, or else the newest conversion that was made from it.

    Only one of the size and the method that are wanted counts.
    """
    with suppress(OSError, ValueError, LingEdgeError):
        folder = cache_root() / os.fsdecode(cache_path("hub-ids", name).read_bytes())
        if wanted.is_met_by(Manifest.read(folder)):
            return folder
    prefix = name if "@" in name else f"{name}@"
    for folder, manifest in _conversions():
        if manifest.source.startswith(prefix) and wanted.is_met_by(manifest):
            return folder
    return None


def _readable(label: str) -> str:
    return re.sub(r"[^\w.-]", "-", label.partition("@")[0])
