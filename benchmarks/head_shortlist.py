"""The CPU's head shortlist against the plain head, on trained heads with their own hidden states.

    python -m benchmarks.head_shortlist

It downloads Granite and SmolLM2 (3 GB). Each head is rounded to 8 and 6 bits as a conversion does it, without
calibration. The last two are the random head of the other CPU benchmarks, and a head whose rows lie in two tight
clusters, on which the shortlist has to stand aside.
"""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.support.granite import MODEL as GRANITE
from benchmarks.support.granite import download
from ling_edge.engine.sampling import Sampler, Sampling
from ling_edge.format.architecture import WIDTH_STEP
from ling_edge.format.head import vocabulary_rows
from ling_edge.format.schemes import INT6, INT8, Matrix
from ling_edge.kernels.cpu.backend import CpuBackend
from ling_edge.kernels.interface import Norm
from ling_edge.quant.evaluation.passages import DEFAULT_FOLDER
from ling_edge.quant.rounding.head import round_head
from tools.make_checkpoint import head_column_gains

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_HEAD = 157_184, 1536
TOKENS_PER_DOMAIN = 128
TOP_K = 20  # the sampler's default
_FLUSH_FLOATS = 1 << 26  # the layers push the head out of the processor's caches between two tokens


class Case(NamedTuple):
    """A case is a head with the inputs of its final norm."""

    name: str
    weights: Tensor  # [vocabulary, D]
    norm: Tensor  # [D]
    hidden_states: Tensor  # [tokens, D]


@torch.no_grad()
def trained(name: str) -> Case:
    """Runs the model over the start of each plain domain of the evaluation text."""
    folder = download(name)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    seen = []
    model.model.norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    for path in sorted(DEFAULT_FOLDER.glob("*.txt")):
        tokens = tokenizer(path.read_text(encoding="utf-8")[:4000]).input_ids
        model.model(torch.tensor([tokens[:TOKENS_PER_DOMAIN]]))
    # SmolLM2's 576 columns are padded with zeros to whole groups, which only rescales the logits.
    padding = 0, -model.config.hidden_size % WIDTH_STEP
    parts = model.lm_head.weight, model.model.norm.weight, torch.cat(seen)
    return Case(name.partition("/")[2], *(pad(part, padding) for part in parts))


def cases() -> Iterator[Case]:
    yield trained(SMOLLM2)
    yield trained(GRANITE)
    columns = TINY_HEAD[1]
    inputs = torch.ones(columns), torch.randn(256, columns)
    noise = torch.randn(TINY_HEAD)
    yield Case("random, as in the benchmarks", noise * head_column_gains(*TINY_HEAD), *inputs)
    clusters = torch.randn(2, columns).repeat(len(noise) // 2, 1)
    yield Case("random, in two tight clusters", clusters.add_(noise, alpha=0.05), *inputs)


def measure(case: Case, head: Matrix, tokens: int) -> str:
    backend = CpuBackend()
    norm = Norm(case.norm, 1e-6)
    buffers = Sampler(Sampling(), torch.zeros(head.rows), (), 1).buffers
    x = torch.empty(tokens, head.columns)
    logits: dict[str, Tensor] = {}
    replays: dict[str, Callable[[], object]] = {
        "plain": backend.record(lambda: logits.update(plain=backend.linear(x, head, norm=norm))),
        "shortlist": backend.record(lambda: logits.update(shortlist=backend.score(x, head, norm, buffers))),
    }
    flush = torch.ones(_FLUSH_FLOATS)
    seconds = dict.fromkeys(replays, 0.0)
    wrong = 0
    for rows in case.hidden_states.split(tokens):
        x.copy_(rows)
        for name, replay in replays.items():
            flush.sum()
            started = time.perf_counter()
            replay()
            seconds[name] += time.perf_counter() - started
        wrong += not torch.equal(*(each.topk(TOP_K).values for each in logits.values()))
    totals = backend.shortlists[head].totals()
    aside = totals.passes - totals.coarse_passes
    rescored = (totals.exact_heads - aside) / totals.coarse_passes
    plain_ms = 1e3 * seconds["plain"] / totals.passes
    return (
        f"{seconds['shortlist'] / seconds['plain']:.2f} of the plain head's {plain_ms:.2f} ms; "
        f"rescored {rescored:.1%}; stood aside in {aside:.0f} and wrong in {wrong} of {totals.passes:.0f} passes"
    )


def main() -> None:
    torch.manual_seed(0)
    for case in cases():
        for scheme in (INT8, INT6):
            head = vocabulary_rows(round_head(case.weights, scheme))
            for tokens in (1, 2):
                print(f"{case.name}, {scheme.code}, {tokens} at a time: {measure(case, head, tokens)}", flush=True)


if __name__ == "__main__":
    main()
