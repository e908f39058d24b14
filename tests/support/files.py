"""Ways to inspect and damage a checkpoint folder."""

import hashlib
import json
import os

from safetensors.torch import load_file, save_file


def fingerprint(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir() if path.is_file()}


def weight_files(folder):
    return {name: digest for name, digest in fingerprint(folder).items() if name.endswith(".safetensors")}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensor(folder, name, change):
    """`change` returns the tensor's replacement, or None to drop it."""
    shard = folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]
    tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
    changed = change(tensors.pop(name))
    if changed is not None:
        tensors[name] = changed.contiguous()
    save_file(tensors, shard)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1000])


def flip_bit(path):
    """Changes one bit in the middle of a file, and leaves its size and modification time as they were."""
    before = path.stat()
    data = bytearray(path.read_bytes())
    header_end = 8 + int.from_bytes(data[:8], "little")
    middle = (len(data) - header_end) // 8 * 4  # the lowest byte of a value, so that it stays finite
    data[header_end + middle] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_files(folder, lines):
    """Writes a file of one line for each relative path, and returns the folder."""
    for name, line in lines.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{line}\n")
    return folder
