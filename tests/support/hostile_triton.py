"""The CUDA backend with its scratch memory poisoned, and under the interpreter its blocks run in reverse on demand."""

from dataclasses import replace
from unittest.mock import patch

import torch
from triton.runtime import interpreter
from triton.runtime.interpreter import interpreter_builder

from ling_edge.kernels.cuda.backend import CudaBackend
from ling_edge.kernels.cuda.tuning import Tuning
from tests.support.backends import ON_GPU

# Two thirds of the interpreter's time go to overflow checks whose results it drops, and to patching the language anew
# at every call of a device function. `launch` spares it the second.
interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)


class HostileBackend(CudaBackend):
    reverse = False

    def __init__(self, wide_blocks):
        tuning = Tuning()
        if wide_blocks and not ON_GPU:  # the interpreter's time goes by the number of blocks
            rows = {name: getattr(tuning, name) | {"ROWS": 128} for name in ("gate_up", "down", "prefill_attention")}
            rows |= {name: getattr(tuning, name) | {"ROWS": 64} for name in ("tall_matvec", "short_matvec")}
            rows |= {name: getattr(tuning, name) | {"ROWS": 128, "DEPTH": 128} for name in ("matmul", "grouped")}
            tuning = tuning._replace(**rows, kda_scan={"STRIP": 128})
        super().__init__(torch.device("cuda" if ON_GPU else "cpu"), tuning)

    def empty(self, *shape, dtype=torch.float32):
        poison = torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max // 2
        return super().empty(*shape, dtype=dtype).fill_(poison)

    def launch(self, kernel, grid, *arguments, **settings):
        forward = interpreter_builder.set_grid_idx
        patch_language = interpreter._patch_lang
        patched = set()

        def once_a_module(function):
            if function.__module__ not in patched:
                patched.add(function.__module__)
                return patch_language(function)
            return None

        def backward(*index):
            forward(*(size - 1 - place for size, place in zip(interpreter_builder.grid_dim, index, strict=True)))

        with (
            patch.object(interpreter_builder, "set_grid_idx", backward if self.reverse else forward),
            patch.object(interpreter, "_patch_lang", once_a_module),
        ):
            super().launch(kernel, grid, *arguments, **settings)
