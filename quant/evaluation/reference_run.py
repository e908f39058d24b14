"""The reference's results over a batch of passages, from the cache or from the checkpoint."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
import transformers
from torch import Tensor

from ling_edge.errors import LingEdgeError
from ling_edge.format.architecture import HEAD, ROPE, Architecture
from ling_edge.progress import Notify, Progress
from ling_edge.quant.evaluation.passages import Passage
from ling_edge.quant.evaluation.reference import BATCH_TOKENS, Reference, Tracing
from ling_edge.quant.evaluation.reference_cache import cached, is_cached
from ling_edge.quant.evaluation.trace import SAMPLE_STRIDE, Head, Predictor, Scores, Trace, score
from ling_edge.quant.sources.checkpoint import Checkpoint
from ling_edge.runtime.devices import Gpu

_REFERENCE_GPU_BYTES = 7_000_000_000  # a batch in one layer, or two heads, at flash's widths
_CACHE_VERSION = 3  # to be raised when the meaning of a Trace or of Scores changes


def token_bytes(architecture: Architecture) -> int:
    """Returns the memory for each token of the longest sequence, which no batch can split."""
    a = architecture
    keys_and_values = a.heads * (3 * HEAD + ROPE)  # MLA expands its cache, and then copies the keys
    scores = 2048  # a few copies of one head's, for a chunk of queries
    trace = a.hidden + a.layers * a.hidden // SAMPLE_STRIDE
    return 4 * (keys_and_values + scores + 2 * a.hidden + 3 * trace)


def reference_device(device: str, gpu: Gpu | None, notify: Notify, sequence_bytes: int = 0) -> torch.device:
    """The reference holds one layer at a time, so it can use a GPU that the model does not fit."""
    if gpu is None:
        return torch.device("cpu")
    if device == "auto" and (shortage := gpu.shortage(_REFERENCE_GPU_BYTES + sequence_bytes)):
        notify(f"The reference runs on the CPU: {shortage}.")
        return torch.device("cpu")
    return gpu.open().device


def batches(passages: list[Passage], batch_tokens: int = BATCH_TOKENS) -> Iterator[list[Passage]]:
    batch = list[Passage]()
    size = 0
    for passage in passages:
        # Even the shortest sequence has a sampled token, whose hidden states take as much memory as a whole stride.
        weight = max(len(passage.targets), SAMPLE_STRIDE)
        if batch and size + weight > batch_tokens:
            yield batch
            batch = []
            size = 0
        batch.append(passage)
        size += weight
    yield batch


def was_streamed(revision: str) -> bool:
    """Returns whether an earlier run streamed these shards, and so kept the head in the cache."""
    return is_cached(("head", revision))


class ReferenceRun:
    """A reference run is the unquantized model's pass over one batch of passages. It scores other traces of them."""

    def __init__(
        self, checkpoint: Checkpoint, revision: str, device: torch.device, batch: list[Passage], progress: Progress
    ) -> None:
        self.inputs = [passage.inputs for passage in batch]
        self._checkpoint = checkpoint
        self._revision = revision
        self._device = device
        self._progress = progress
        self._targets = torch.tensor([token for passage in batch for token in passage.targets])
        tokens = [list(passage.tokens) for passage in batch]
        self._key = _CACHE_VERSION, SAMPLE_STRIDE, transformers.__version__, device.type, revision, tokens
        self._begun: dict[torch.dtype, Tracing] = {}

    def begin(self, dtype: torch.dtype) -> Tracing:
        """Starts a pass that the caller advances, a layer at a time, while each layer's shards are on the disk."""
        self._begun[dtype] = Tracing(self._reference(dtype), self.inputs)
        return self._begun[dtype]

    def prepare(self, noise_floor: bool) -> None:
        """Runs the reference before a model takes the memory. Streamed shards serve both of its passes at once."""
        if self._checkpoint.streams_shards and noise_floor and not is_cached(("trace", self._key)):
            both = [self.begin(torch.float32), self.begin(torch.bfloat16)]
            layers = self._checkpoint.architecture.layers
            for layer in range(layers):
                self._progress("Running the reference", layer, layers)
                for tracing in both:
                    tracing.advance()
        _ = self.trace

    def save(self) -> None:
        """Finishes what was begun, and leaves all in the cache that scoring needs."""
        _ = self.trace, self._head
        if torch.bfloat16 in self._begun:
            self.score([], noise_floor=True)

    @cached_property
    def trace(self) -> Trace:
        return Trace(**cached(("trace", self._key), lambda: self._finish(torch.float32)._asdict()))

    def score(self, models: Sequence[Predictor], noise_floor: bool) -> tuple[list[Scores], Scores | None]:
        """Returns the models' scores and the noise floor's. One pass over the reference's logits serves them all."""
        scores = list[Scores]()

        def score_with_floor() -> dict[str, Tensor]:
            trace = self._finish(torch.bfloat16)
            head = self._reference(torch.bfloat16).head(self._head_weights())
            scores.extend(self._score([*models, Predictor("the reference", trace, head)]))
            return scores.pop()._asdict()

        floor = Scores(**cached(("noise floor", self._key), score_with_floor)) if noise_floor else None
        if models and not scores:
            scores = self._score(models)
        return scores, floor

    def _score(self, predictors: Sequence[Predictor]) -> list[Scores]:
        reference = Predictor("the reference", self.trace, self._head)
        all_scores = score(self._checkpoint.architecture, predictors, reference, self._targets, self._progress)
        for predictor, scores in zip(predictors, all_scores, strict=True):
            if not all(values.isfinite().all() for values in scores):
                raise LingEdgeError(
                    f"The scores of {predictor.name} are NaN or infinite, so its files are damaged. Replace them."
                )
        return all_scores

    @cached_property
    def _head(self) -> Head:
        return self._reference(torch.float32).head(self._head_weights())

    def _head_weights(self) -> Tensor:
        def read() -> dict[str, Tensor]:
            return {"head": self._checkpoint.weights("lm_head.weight")}

        if self._checkpoint.streams_shards:
            return cached(("head", self._revision), read)["head"]
        return read()["head"]

    def _reference(self, dtype: torch.dtype) -> Reference:
        return Reference(self._checkpoint, self._device, dtype)

    def _finish(self, dtype: torch.dtype) -> Trace:
        if dtype not in self._begun:
            self.begin(dtype)
        return self._begun.pop(dtype).finish(self._progress)
