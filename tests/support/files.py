"""Ways to inspect and damage a checkpoint folder."""

import hashlib
import json

from safetensors.torch import load_file, save_file


def fingerprint(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensor(folder, name, change):
    """`change` returns the tensor's replacement, or None to drop it."""
    shard = folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]
    tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
    if (changed := change(tensors.pop(name))) is not None:
        tensors[name] = changed.contiguous()
    save_file(tensors, shard)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1000])
