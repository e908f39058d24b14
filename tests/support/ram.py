"""Stands in for the system's figure of free RAM."""

import psutil

_virtual_memory = psutil.virtual_memory


def set_free_ram(monkeypatch, size):
    figures = _virtual_memory()._replace(available=int(size))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: figures)
