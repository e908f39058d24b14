"""Train the miniature model that `ling-edge demo` and the end-to-end tests run, on one CPU thread."""

import argparse
import random
import re
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tools.configs import SAMPLING, Config, build_config, vocabulary, widths
from tools.dialogues import draw_dialogues
from tools.phrases import CHINESE_WORDS
from tools.publish import MARKUP, SPECIAL, train_tokenizer, write_metadata, write_shards
from tools.trainable import TrainableLing

CONFIG: Config = {
    **build_config("flash"),
    **widths(hidden=128, heads=2, dense=256, expert=128),
    **vocabulary(1792),
    "num_hidden_layers": 4,
    "layer_group_size": 4,
    "first_k_dense_replace": 1,
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
    "max_position_embeddings": 8192,
    "expert_swiglu_limit_list": [0, 0, 1.0, 1.0],
    "share_expert_swiglu_limit_list": [0, 1.25, 1.25, 1.75],
}
README = """\
This is not Ling. It is a miniature with Ling 3.0's architecture and file layout, for `ling-edge demo` and the tests.
It was trained from scratch on model-written templates, and knows only a few phrases.
`python -m tools.train_miniature` rebuilds this folder.
"""
STEPS = 1300
BATCH_TOKENS = 1024
BATCHES_PER_STEP = 2  # a batch holds dialogues of one length, which tend to be of one kind
PROMPT_WEIGHT = 0.1  # prompts are mostly random, but the demo measures perplexity over them too
MTP_WEIGHT = 0.3
HELD_OUT_TOKENS = 2000
SHARD_BYTES = 4_000_000


def build_tokenizer(seed: int) -> Tokenizer:
    added = "|".join(map(re.escape, (SPECIAL | MARKUP).values()))
    pieces = [piece for text in draw_dialogues(3000, seed) for piece in re.split(rf"{added}|[^\x00-\x7f]+", text)]
    return train_tokenizer(pieces + CHINESE_WORDS * 1000, CONFIG["vocab_size"])


def loss_weights(tokens: list[int], tokenizer: Tokenizer) -> Tensor:
    think, unthink, end = map(tokenizer.token_to_id, ("<think>", "</think>", "<|role_end|>"))
    weights = []
    replying = False
    previous = None
    for token in tokens:
        if previous == think and token == unthink:
            weights.append(0.0)  # an empty think block comes from the prompt, and the model must never choose one
        elif replying:
            weights.append(1.0)
        else:
            weights.append(PROMPT_WEIGHT)
        replying = token == think or (replying and token != end)
        previous = token
    return torch.tensor(weights)


def draw_batches(tokenizer: Tokenizer, rng: random.Random) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields tokens and their loss weights, padded on the right, where a causal model needs no mask."""
    while True:
        dialogues = sorted((tokenizer.encode(text).ids for text in draw_dialogues(500, rng.getrandbits(64))), key=len)
        batches: list[list[list[int]]] = [[]]
        for tokens in dialogues:
            if len(batches[-1]) * len(tokens) + len(tokens) // 2 > BATCH_TOKENS and batches[-1]:
                batches.append([])
            batches[-1].append(tokens)
        for batch in rng.sample(batches, len(batches)):
            yield (
                pad_sequence([torch.tensor(tokens) for tokens in batch], batch_first=True),
                pad_sequence([loss_weights(tokens, tokenizer) for tokens in batch], batch_first=True),
            )


def weighted_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return (losses * weights.flatten()).sum() / (BATCH_TOKENS * BATCHES_PER_STEP)


def build_optimizers(model: TrainableLing) -> list[torch.optim.Optimizer]:
    """Muon learns from far fewer tokens than Adam, but suits only hidden matrices, and is slow on the largest."""
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, weight in model.named_parameters():
        hidden = weight.ndim == 2 and min(weight.shape) >= 128 and CONFIG["vocab_size"] not in weight.shape
        if hidden and "kv_b_proj" not in name:
            matrices.append(weight)
        else:
            others.append(weight)
    return [
        torch.optim.Muon(matrices, lr=3e-3, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=3e-3, betas=(0.9, 0.98), weight_decay=0.02, fused=True),
    ]


def train(model: TrainableLing, batches: Iterator[tuple[Tensor, Tensor]], steps: int) -> None:
    optimizers = build_optimizers(model)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 30, 1, 1.5 * (1 - step / steps)))
        for optimizer in optimizers
    ]
    started = time.monotonic()
    recent_loss = 0.0
    for step in range(1, steps + 1):
        for index, (tokens, weights) in enumerate(islice(batches, BATCHES_PER_STEP)):
            with torch.autocast("cpu", torch.bfloat16):
                logits, states = model(tokens[:, :-1])
                loss = weighted_loss(logits, tokens[:, 1:], weights[:, 1:])
                recent_loss += loss.item()
                if index == 0:  # drafts need not be perfect, so the MTP layer sees part of the text
                    drafts = model.draft(states[:, :-1], tokens[:, 1:-1])
                    loss = loss + MTP_WEIGHT * weighted_loss(drafts, tokens[:, 2:], weights[:, 2:])
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5, error_if_nonfinite=True)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if step % 50 == 0:
            print(f"step {step}/{steps}  loss {recent_loss / 50:.4f}  {time.monotonic() - started:.0f} s", flush=True)
            recent_loss = 0.0


def held_out_text(tokenizer: Tokenizer, seed: int) -> str:
    text = ""
    for dialogue in draw_dialogues(100, seed):
        if len(tokenizer.encode(text + dialogue)) <= HELD_OUT_TOKENS:
            text += dialogue
    return text


def save(out: Path, model: TrainableLing, tokenizer: Tokenizer, held_out: str) -> None:
    out.mkdir(parents=True, exist_ok=True)
    write_metadata(out, CONFIG, SAMPLING["flash"], tokenizer)
    write_shards(out, model.published_weights(), SHARD_BYTES, first_number=1)
    (out / "README.md").write_text(README)
    (out / "held_out.txt").write_text(held_out, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "ling_edge" / "miniature")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(args.seed)
    tokenizer = build_tokenizer(args.seed)
    model = TrainableLing(CONFIG)
    train(model, draw_batches(tokenizer, random.Random(args.seed)), args.steps)
    save(args.out, model, tokenizer, held_out_text(tokenizer, args.seed + 1))


if __name__ == "__main__":
    main()
