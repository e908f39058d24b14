"""Write a checkpoint folder in the layout of InclusionAI's releases, oddities included."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors.torch import save
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from torch import Tensor

from tools.configs import ADDED_TOKENS, Config, ordinary_tokens

Weights = Iterator[tuple[str, Tensor]]

TEMPLATE = Path(__file__).with_name("chat_template.jinja")

# By offset from the end of the ordinary vocabulary. Only the first kind is flagged as special.
SPECIAL = {0: "<|startoftext|>", 1: "<|endoftext|>", 4: "<|role_end|>", 260: "<role>", 261: "</role>"}
MARKUP = {
    5: "<tool_call>",
    6: "</tool_call>",
    7: "<tool_response>",
    8: "</tool_response>",
    12: "<think>",
    13: "</think>",
    14: "<arg_key>",
    15: "</arg_key>",
    16: "<arg_value>",
    17: "</arg_value>",
}
WORD_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)


def train_tokenizer(texts: Iterable[str], rows: int) -> Tokenizer:
    """Trains a byte-level BPE with Ling's splitting and added tokens, for a head of `rows` rows."""
    ordinary = ordinary_tokens(rows)
    learner = Tokenizer(models.BPE())
    learner.normalizer = normalizers.NFC()
    learner.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORD_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    learner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    learner.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=ordinary, initial_alphabet=alphabet, show_progress=False)
    )
    # A short text runs out of merges, so filler words bring the added tokens to their ids.
    spec = json.loads(learner.to_str())
    spec["model"]["vocab"] |= {f"Ġw_{index}": index for index in range(learner.get_vocab_size(), ordinary)}
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    names = SPECIAL | MARKUP
    tokenizer.add_tokens(
        [
            AddedToken(
                names.get(offset, f"<|reserved_token_{offset}|>"), special=offset not in MARKUP, normalized=False
            )
            for offset in range(ADDED_TOKENS)
        ]
    )
    return tokenizer


def write_metadata(out: Path, config: Config, sampling: Config, tokenizer: Tokenizer) -> None:
    """As in the releases, the stop id is in config.json only, and the template has a file of its own."""
    tokens = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL[4], "pad_token": SPECIAL[1]}
    _write_json(out / "config.json", config)
    _write_json(out / "generation_config.json", sampling)
    _write_json(out / "tokenizer_config.json", tokens)
    tokenizer.save(str(out / "tokenizer.json"), pretty=False)
    shutil.copyfile(TEMPLATE, out / TEMPLATE.name)


def write_shards(out: Path, weights: Weights, shard_bytes: int, first_number: int) -> None:
    """Layers straddle shards and tensor data starts at an odd offset, as in the flash release."""
    contents: list[list[str]] = []
    total_bytes = 0
    for number, tensors in enumerate(_fill_shards(weights, shard_bytes)):
        _save_unaligned(out / f"{number}.part", tensors)
        contents.append(list(tensors))
        total_bytes += sum(tensor.nbytes for tensor in tensors.values())
    weight_map: dict[str, str] = {}
    for number, names in enumerate(contents):
        shard = f"model-{number + first_number:05d}-of-{len(contents):05d}.safetensors"
        (out / f"{number}.part").replace(out / shard)
        weight_map |= dict.fromkeys(names, shard)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    _write_json(out / "model.safetensors.index.json", index)


def _fill_shards(weights: Weights, shard_bytes: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    filled_bytes = 0
    for name, tensor in weights:
        if filled_bytes >= shard_bytes:
            yield shard
            shard = {}
            filled_bytes = 0
        shard[name] = tensor.contiguous()
        filled_bytes += tensor.nbytes
    yield shard


def _save_unaligned(path: Path, tensors: dict[str, Tensor]) -> None:
    blob = memoryview(save(tensors, {"format": "pt"}))
    size = int.from_bytes(blob[:8], "little")
    header = blob[8 : 8 + size]
    data = blob[8 + size :]
    with path.open("wb") as file:
        file.writelines([(size + 1).to_bytes(8, "little"), header, b" ", data])


def _write_json(path: Path, value: Config) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
