"""Damages a file in place, as a failing disk or a careless copy would."""

import os


def flip_byte(path, offset=-5, keep_mtime=False):
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(offset % status.st_size)
        (byte,) = file.read(1)
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    if keep_mtime:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def zero_second_half(path):
    size = path.stat().st_size
    with path.open("r+b") as file:
        file.seek(size // 2)
        file.write(bytes(size - size // 2))
