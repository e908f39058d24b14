"""Ways to start, stop and inspect conversions."""

import hashlib
import json

import pytest

from ling_edge.progress import no_progress
from ling_edge.quant.cache import runnable_folder
from ling_edge.quant.convert import quantize
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.sources.source import locate


def start(name, progress=no_progress):
    """Returns the folder that `chat` would load, and the notices that it would give."""
    notices = []
    folder = runnable_folder(name, "cpu", notices.append, progress)
    return folder, "\n".join(notices)


def press_ctrl_c_late(stage, done, total):
    """A progress callback that interrupts a conversion after some of its files are finished."""
    if stage.lower().endswith("quantizing") and done > 0.7 * total:
        raise KeyboardInterrupt


def interrupt_quantizing(name, out, **options):
    with pytest.raises(KeyboardInterrupt):
        quantize(locate(name), out, Recipe(**options), press_ctrl_c_late)


def temperature(folder):
    return json.loads((folder / "generation_config.json").read_text()).get("temperature")


def fingerprint_of_0_3(listing):
    """What ling-edge 0.3 wrote into the manifest, for the default options and its listing of the source's files."""
    options = 2, "int4-g32-bfloat16", "int8-g128-bfloat16", "calibrated", False, None, None
    return hashlib.sha256(repr((listing, options)).encode()).hexdigest()
