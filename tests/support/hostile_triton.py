"""The CUDA backend with its scratch memory poisoned, and under the interpreter its blocks run in reverse on demand."""

from unittest.mock import patch

import numpy as np
import torch
from triton.runtime import interpreter
from triton.runtime.interpreter import interpreter_builder

from ling_edge.kernels.cuda.backend import CudaBackend
from ling_edge.kernels.cuda.launching.tuning import Tuning
from tests.support import quick_interpreter
from tests.support.backends import ON_GPU

if not ON_GPU:
    quick_interpreter.install()


def wide_tuning():
    """Returns launch settings with few and large blocks, since the interpreter's time goes by their number."""
    default = Tuning()
    return default._replace(
        tall_matvec=default.tall_matvec | {"ROWS": 64},
        short_matvec=default.short_matvec | {"ROWS": 64},
        rotating_matvec=default.rotating_matvec | {"ROWS": 64},
        gate_up=default.gate_up | {"ROWS": 128},
        rotating_gate_up=default.rotating_gate_up | {"ROWS": 128},
        trellis_gate_up=default.trellis_gate_up | {"ROWS": 128},
        down=default.down | {"ROWS": 128},
        matmul=default.matmul | {"ROWS": 128, "DEPTH": 128},
        grouped=default.grouped | {"ROWS": 128, "DEPTH": 128},
        kda_scan={"STRIP": 128},
        prefill_attention=default.prefill_attention | {"ROWS": 128},
    )


class HostileBackend(CudaBackend):
    """Fills new buffers with poison, so that a missed store shows. With `reverse`, the last block runs first."""

    def __init__(self, wide_blocks=False, reverse=False):
        tuning = wide_tuning() if wide_blocks and not ON_GPU else Tuning()
        super().__init__(torch.device("cuda" if ON_GPU else "cpu"), tuning)
        self.reverse = reverse

    def empty(self, *shape, dtype=torch.float32, lasting=False):
        poison = torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max // 2
        return super().empty(*shape, dtype=dtype, lasting=lasting).fill_(poison)

    def launch(self, kernel, grid, *arguments, **settings):
        forward = interpreter_builder.set_grid_idx
        patch_language = interpreter._patch_lang
        patched = set()

        def once_a_module(function):
            """The interpreter would patch the language anew at every call of a device function."""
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


class FencedBackend(HostileBackend):
    """Under the interpreter, it fails any load or store that lies outside the tensors of its launch."""

    def launch(self, kernel, grid, *arguments, **settings):
        tensors = [value for value in (*arguments, *settings.values()) if isinstance(value, torch.Tensor)]
        starts, lasts = np.array([_extent(tensor) for tensor in tensors], dtype=np.uint64).T

        def fenced(access, mask_place):
            def checked(pointers, *rest):
                addresses = pointers.data[np.broadcast_to(rest[mask_place].data, pointers.data.shape)][:, None]
                assert ((starts <= addresses) & (addresses <= lasts)).any(1).all(), "an access is out of bounds"
                return access(pointers, *rest)

            return checked

        load = fenced(interpreter_builder.create_masked_load, mask_place=0)
        store = fenced(interpreter_builder.create_masked_store, mask_place=1)
        with patch.multiple(interpreter_builder, create_masked_load=load, create_masked_store=store):
            super().launch(kernel, grid, *arguments, **settings)


def _extent(tensor):
    """Returns the addresses of a tensor's first and last elements."""
    return tensor.data_ptr(), tensor[(-1,) * tensor.ndim].data_ptr()
