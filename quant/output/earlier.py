"""Recognizes a conversion that was made or begun in a folder, though the options that are given leave its size open."""

from collections.abc import Collection
from pathlib import Path

from ling_edge.format.manifest import MANIFEST, Manifest
from ling_edge.quant.output.journal import Journal
from ling_edge.quant.output.reuse import find_recipes
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.sources.source import Source

_LAST_WITH_INT8_DEFAULT = 2  # the format version


def recipe_in(folder: Path, source: Source, recipes: Collection[Recipe]) -> Recipe | None:
    """Returns the recipe of the folder's conversion of this source, if it is one of these.

    In a folder of an earlier format, each stands for what its options meant then.
    """
    if (folder / MANIFEST).is_file():
        manifest = Manifest.read(folder)
        version = manifest.format_version
        fingerprints = [manifest.fingerprint]
    elif journal := Journal.load(folder):
        version = journal.format_version
        fingerprints = [*journal.sources]
    else:
        return None
    if version <= _LAST_WITH_INT8_DEFAULT:
        recipes = [recipe.with_int8_default() for recipe in recipes]
    return next(iter(find_recipes(fingerprints, source, recipes).values()), None)
