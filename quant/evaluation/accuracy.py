"""What quantizing cost: models' next-token distributions against their reference's, over a text."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ling_edge.cache_folder import cache_root
from ling_edge.chat.files import ChatFiles
from ling_edge.disk_space import require_space
from ling_edge.errors import LingEdgeError
from ling_edge.format.folder import ModelFolder
from ling_edge.format.manifest import Manifest
from ling_edge.progress import Notify, Progress, no_notices, no_progress
from ling_edge.quant.evaluation.passages import SEQUENCE_TOKENS, Text, cut_passages
from ling_edge.quant.evaluation.reference import Tracing
from ling_edge.quant.evaluation.reference_run import ReferenceRun, batches, reference_device, was_streamed
from ling_edge.quant.evaluation.report import ModelReport, Report, Tally, weight_bytes
from ling_edge.quant.evaluation.trace import Scores, trace_model
from ling_edge.quant.sources.checkpoint import Checkpoint
from ling_edge.quant.sources.shard_streaming import open_checkpoint, scratch_folder
from ling_edge.quant.sources.source import Source
from ling_edge.runtime.devices import check_device, release_gpu_memory
from ling_edge.runtime.startup import Limits, start_engine

SHORT_TOKENS = 2048
_SCORING_GPU_BYTES = 1_000_000_000  # two sets of logits, and what comparing them takes
_SAME_IN_BOTH = ("vocabulary", "hidden", "layers", "dense_layers", "experts", "experts_per_token")


@dataclass
class _Subject:
    """A model under test. Its weights are in memory only while it runs."""

    name: str
    path: Path
    device: str
    batches: list[Scores] = field(default_factory=list)


def evaluate(
    models: Sequence[Path],
    source: Source,
    text: Text | None = None,
    *,
    max_tokens: int | None = None,
    noise_floor: bool = True,
    device: str = "auto",
    notify: Notify = no_notices,
    progress: Progress = no_progress,
) -> Report:
    """`models` are model folders. Without `text`, the default one is read."""
    check_device(device)
    text = text or Text.read()
    subjects = _subjects(models, source, device)
    notify, floors = functools.cache(notify), []  # say each thing once
    with _opened(source, notify, progress) as checkpoint:
        architecture = checkpoint.architecture
        files = ChatFiles(checkpoint.folder, checkpoint.config)
        passages = cut_passages(text, files, architecture.context, max_tokens)
        place = reference_device(device)
        for batch in batches(passages):
            reference_run = ReferenceRun(checkpoint, source.revision, place, batch, progress)
            reference_run.prepare(noise_floor)
            for subject in subjects:
                subject.batches.append(_run(subject, reference_run, notify, progress))
            if noise_floor:
                floors.append(reference_run.noise_floor())
            del reference_run  # before the next is made
    tally = Tally(architecture, passages)
    scores = [Scores.join(subject.batches) for subject in subjects]
    reports = [_model_report(subject, tally, own, scores[0]) for subject, own in zip(subjects, scores, strict=True)]
    floor = tally.measurement(Scores.join(floors)) if floors else None
    return Report(reports, source.label, checkpoint.release, text.name, floor)


def short_report(model: Path, source: Source, device: str, notify: Notify, progress: Progress) -> Report:
    """The start of each domain of the default text, with no noise floor."""
    return evaluate(
        [model], source, max_tokens=SHORT_TOKENS, noise_floor=False, device=device, notify=notify, progress=progress
    )


class ReferenceCompanion:
    """Takes the reference through the layers beside a conversion, over the texts of the short report and of `eval`."""

    def __init__(
        self, checkpoint: Checkpoint, files: ChatFiles, revision: str, device: str, progress: Progress
    ) -> None:
        self._reference_runs = list[ReferenceRun]()
        self._tracings = list[Tracing]()
        for most, dtypes in ((SHORT_TOKENS, [torch.float32]), (None, [torch.float32, torch.bfloat16])):
            for batch in batches(cut_passages(Text.read(), files, checkpoint.architecture.context, most)):
                self._reference_runs.append(
                    ReferenceRun(checkpoint, revision, reference_device(device), batch, progress)
                )
                self._tracings += map(self._reference_runs[-1].begin, dtypes)
        self.tensors = {
            f"reference.{number}.{name}": tensor
            for number, tracing in enumerate(self._tracings)
            for name, tensor in tracing.tensors.items()
        }
        head_bytes = 2 * checkpoint.architecture.vocabulary * checkpoint.architecture.hidden
        require_space((cache_root(), head_bytes + sum(tensor.nbytes for tensor in self.tensors.values())))

    def advance(self) -> None:
        for tracing in self._tracings:
            tracing.advance()

    def save(self) -> None:
        while self._reference_runs:  # one head in memory at a time
            self._reference_runs.pop().save()


@contextmanager
def _opened(source: Source, notify: Notify, progress: Progress) -> Iterator[Checkpoint]:
    if not source.missing_shards:
        yield Checkpoint(source.fetch(progress))
        return
    with (
        scratch_folder() as scratch,
        open_checkpoint(source, scratch, (scratch, 0), was_streamed(source.revision), notify, progress) as checkpoint,
    ):
        yield checkpoint


def _subjects(models: Sequence[Path], source: Source, device: str) -> list[_Subject]:
    """Every model is checked before the long work begins."""
    subjects = []
    seen = Counter[str]()
    theirs = source.architecture
    for model in models:
        folder = ModelFolder(model)
        ours = folder.architecture
        name = folder.path.resolve().name
        for size in _SAME_IN_BOTH:
            if getattr(ours, size) != getattr(theirs, size):
                raise LingEdgeError(
                    f"{source.label} is a different model ({size}: {getattr(theirs, size)}, against "
                    f"{getattr(ours, size)}). Give the checkpoint that {name} was made from, {folder.manifest.source}."
                )
        seen[name] += 1
        subjects.append(_Subject(name if seen[name] == 1 else f"{name} ({seen[name]})", folder.path, device))
    return subjects


def _run(subject: _Subject, reference_run: ReferenceRun, notify: Notify, progress: Progress) -> Scores:
    folder = ModelFolder(subject.path)
    limits = Limits(
        min(SEQUENCE_TOKENS, folder.architecture.context), spared_gpu_bytes=_SCORING_GPU_BYTES, drafts=False
    )
    model = start_engine(folder, subject.device, limits, notify, progress).model
    if subject.device == "auto":
        subject.device = model.backend.device.type
    trace = trace_model(model, reference_run.inputs, "Running the quantized model", progress)
    # The layers go before the reference's head comes.
    backend = model.backend
    head = model.head
    norm = model.norm
    del model, folder
    release_gpu_memory()
    return reference_run.score(subject.name, trace, lambda x: backend.linear(x.to(backend.device), head, norm=norm))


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
