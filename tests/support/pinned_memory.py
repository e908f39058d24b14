"""A stand-in for torch's allocator of pinned memory."""

import torch
from torch.overrides import TorchFunctionMode


class PinnedMemory(TorchFunctionMode):
    """Inside it, `allocate` answers each call of `torch.empty` that says whether to pin."""

    def __init__(self, allocate):
        super().__init__()
        self._allocate = allocate

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.empty and "pin_memory" in kwargs:
            return self._allocate(*args, **kwargs)
        return func(*args, **kwargs)
