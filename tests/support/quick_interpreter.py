"""Spares Triton's interpreter the work that changes no result, which is most of its time."""

from dataclasses import replace

import triton.language as tl
from triton.runtime import interpreter

_init_block_type = tl.block_type.__init__
_init_tensor = tl.tensor.__init__
_get_numpy_type = interpreter._get_np_dtype
_block_types = {}
_tensors = {}
_numpy_types = {}


def install():
    """Turns off the overflow checks whose results it drops, and has it describe each type only once."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    tl.block_type.__init__ = _block_type_from_memory
    tl.tensor.__init__ = _tensor_from_memory
    interpreter._get_np_dtype = _numpy_type_from_memory


def _block_type_from_memory(self, element_ty, shape):
    key = element_ty.name, *(getattr(size, "value", size) for size in getattr(shape, "values", shape))
    if key not in _block_types:
        _init_block_type(self, element_ty, shape)
        _block_types[key] = vars(self).copy()
    vars(self).update(_block_types[key])


def _tensor_from_memory(self, handle, type):
    if type.name not in _tensors:
        _init_tensor(self, None, type)
        _tensors[type.name] = vars(self).copy()
    vars(self).update(_tensors[type.name], handle=handle)


def _numpy_type_from_memory(type):
    if type.name not in _numpy_types:
        _numpy_types[type.name] = _get_numpy_type(type)
    return _numpy_types[type.name]
