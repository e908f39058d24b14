"""What quantizing cost: models' next-token distributions against their reference's, over a text."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers

from ling_edge.chat.files import ChatFiles
from ling_edge.engine.devices import check_device, cuda_obstacle, free_gpu_bytes, release_gpu_memory
from ling_edge.engine.startup import Limits, start_engine
from ling_edge.errors import LingEdgeError
from ling_edge.format.folder import ModelFolder
from ling_edge.format.manifest import Manifest
from ling_edge.progress import Notify, Progress, no_notices, no_progress
from ling_edge.quant.cache import runnable_folder
from ling_edge.quant.checkpoint import Checkpoint
from ling_edge.quant.output import require_space
from ling_edge.quant.passages import SEQUENCE_TOKENS, Passage, Text, cut_passages
from ling_edge.quant.reference import Reference
from ling_edge.quant.reference_cache import cached
from ling_edge.quant.report import ModelReport, Report, Tally, weight_bytes
from ling_edge.quant.source import Source
from ling_edge.quant.trace import SAMPLE_STRIDE, Head, Scores, Trace, score, trace_model

SHORT_TOKENS = 2048
_BATCH_TOKENS = 24_576  # per pass of the reference over its weights; this bounds memory on long texts
_REFERENCE_GPU_BYTES = 7_000_000_000  # a batch in one layer, or two heads, at flash's widths
_SCORING_GPU_BYTES = 1_000_000_000  # two sets of logits, and what comparing them takes
_CACHE_VERSION = 1  # to be raised when the meaning of a Trace or of Scores changes
_SAME_IN_BOTH = ("vocabulary", "hidden", "layers", "dense_layers", "experts", "experts_per_token")


@dataclass
class _Subject:
    """A model under test. Its weights are in memory only while it runs."""

    name: str
    path: Path
    device: str
    batches: list[Scores] = field(default_factory=list)


def evaluate(
    models: Sequence[str | Path],
    source: Source,
    text: Text | None = None,
    *,
    max_tokens: int | None = None,
    noise_floor: bool = True,
    device: str = "auto",
    notify: Notify = no_notices,
    progress: Progress = no_progress,
) -> Report:
    """`models` are whatever `ling_edge.load` takes. Without `text`, the default one is read."""
    check_device(device)
    text, subjects = text or Text.read(), _subjects(models, source, device, notify, progress)
    require_space(source.download)
    checkpoint = Checkpoint(source.fetch(progress))
    architecture, files = checkpoint.architecture, ChatFiles(checkpoint.folder, checkpoint.config)
    passages, floors = cut_passages(text, files, architecture.context, max_tokens), []
    reference_device, notify = _reference_device(device), functools.cache(notify)  # say each thing once
    for batch in _batches(passages):
        yardstick = _Yardstick(checkpoint, source.revision, reference_device, batch, progress)
        for subject in subjects:
            subject.batches.append(_run(subject, yardstick, notify, progress))
        if noise_floor:
            floors.append(yardstick.noise_floor())
        del yardstick  # before the next is made
    tally, scores = Tally(architecture, passages), [Scores.join(subject.batches) for subject in subjects]
    reports = [_model_report(subject, tally, own, scores[0]) for subject, own in zip(subjects, scores, strict=True)]
    floor = tally.measurement(Scores.join(floors)) if floors else None
    return Report(reports, source.label, checkpoint.release, text.name, floor)


def short_report(model: Path, source: Source, device: str, notify: Notify, progress: Progress) -> Report:
    """The start of each domain of the default text, with no noise floor."""
    return evaluate(
        [model], source, max_tokens=SHORT_TOKENS, noise_floor=False, device=device, notify=notify, progress=progress
    )


class _Yardstick:
    """The reference's results over one batch."""

    def __init__(
        self, checkpoint: Checkpoint, revision: str, device: torch.device, batch: list[Passage], progress: Progress
    ) -> None:
        self.inputs = [passage.inputs for passage in batch]
        self._checkpoint, self._device, self._progress = checkpoint, device, progress
        self._targets = torch.tensor([token for passage in batch for token in passage.targets])
        tokens = [passage.tokens for passage in batch]
        self._key = _CACHE_VERSION, SAMPLE_STRIDE, transformers.__version__, revision, tokens
        self._reference = reference = Reference(checkpoint, device)
        self._trace = Trace(**cached(("trace", self._key), lambda: reference.trace(self.inputs, progress)._asdict()))

    @functools.cached_property
    def _head(self) -> Head:
        return self._reference.head()

    def score(self, name: str, trace: Trace, head: Head) -> Scores:
        architecture = self._checkpoint.architecture
        scores = score(architecture, (trace, head), (self._trace, self._head), self._targets, self._progress)
        if not all(values.isfinite().all() for values in scores):
            raise LingEdgeError(f"The scores of {name} are NaN or infinite, so its files are damaged. Replace them.")
        return scores

    def noise_floor(self) -> Scores:
        def compute() -> dict[str, torch.Tensor]:
            rounded = Reference(self._checkpoint, self._device, torch.bfloat16)
            return self.score("the reference", rounded.trace(self.inputs, self._progress), rounded.head())._asdict()

        return Scores(**cached(("noise floor", self._device.type, self._key), compute))


def _subjects(
    models: Sequence[str | Path], source: Source, device: str, notify: Notify, progress: Progress
) -> list[_Subject]:
    """Every model is checked before the long work begins."""
    subjects, seen, theirs = [], Counter[str](), source.architecture
    for model in models:
        folder = ModelFolder(runnable_folder(model, device, notify, progress))
        ours, name = folder.architecture, folder.path.resolve().name
        for size in _SAME_IN_BOTH:
            if getattr(ours, size) != getattr(theirs, size):
                raise LingEdgeError(
                    f"{source.label} is a different model ({size}: {getattr(theirs, size)}, against "
                    f"{getattr(ours, size)}). Give the checkpoint that {name} was made from, {folder.manifest.source}."
                )
        seen[name] += 1
        subjects.append(_Subject(name if seen[name] == 1 else f"{name} ({seen[name]})", folder.path, device))
    return subjects


def _reference_device(device: str) -> torch.device:
    """It holds one layer at a time, so it can use a GPU that the model does not fit."""
    if device not in ("auto", "cuda") or cuda_obstacle():
        return torch.device("cpu")
    return torch.device("cuda" if device == "cuda" or free_gpu_bytes() > _REFERENCE_GPU_BYTES else "cpu")


def _batches(passages: list[Passage]) -> Iterator[list[Passage]]:
    batch, size = list[Passage](), 0
    for passage in passages:
        # Every sequence has a sampled token, which holds as much as a stride of others.
        weight = max(len(passage.targets), SAMPLE_STRIDE)
        if batch and size + weight > _BATCH_TOKENS:
            yield batch
            batch, size = [], 0
        batch.append(passage)
        size += weight
    yield batch


def _run(subject: _Subject, yardstick: _Yardstick, notify: Notify, progress: Progress) -> Scores:
    folder = ModelFolder(subject.path)
    limits = Limits(
        min(SEQUENCE_TOKENS, folder.architecture.context), spared_gpu_bytes=_SCORING_GPU_BYTES, drafts=False
    )
    model = start_engine(folder, subject.device, limits, notify, progress).model
    if subject.device == "auto":
        subject.device = model.backend.device.type
    trace = trace_model(model, yardstick.inputs, "Running the quantized model", progress)
    # The layers go before the reference's head comes.
    backend, head, norm = model.backend, model.head, model.norm
    del model, folder
    release_gpu_memory()
    return yardstick.score(subject.name, trace, lambda x: backend.linear(x.to(backend.device), head, norm=norm))


def _model_report(subject: _Subject, tally: Tally, scores: Scores, first: Scores) -> ModelReport:
    manifest = Manifest.read(subject.path)
    return ModelReport(
        model=subject.name,
        device=subject.device,
        method=manifest.method,
        weight_bytes=weight_bytes(subject.path),
        measurement=tally.measurement(scores),
        kl_over_first=tally.kl_ratio(scores, first),
        calibration=tally.calibration(manifest.calibration, scores) if manifest.calibration else None,
    )
