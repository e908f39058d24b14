"""What quantizing cost: models' next-token distributions against their reference's, over a text."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from rich.filesize import decimal

from ling_edge import host_memory
from ling_edge.cache_folder import cache_root
from ling_edge.chat.files import ChatFiles
from ling_edge.disk_space import require_space
from ling_edge.errors import LingEdgeError
from ling_edge.format.architecture import Architecture
from ling_edge.format.folder import ModelFolder
from ling_edge.format.manifest import Manifest
from ling_edge.format.mapping import MappedFiles
from ling_edge.format.tensors import Kind, mean_bits
from ling_edge.progress import Notify, Progress, no_notices, no_progress, single_step
from ling_edge.quant.evaluation.passages import SEQUENCE_TOKENS, Text, cut_passages
from ling_edge.quant.evaluation.reference import BATCH_TOKENS, Tracing
from ling_edge.quant.evaluation.reference_run import ReferenceRun, batches, reference_device, token_bytes, was_streamed
from ling_edge.quant.evaluation.report import ModelReport, Report, Tally, weight_bytes
from ling_edge.quant.evaluation.trace import Predictor, Scores, trace_model
from ling_edge.quant.sources.checkpoint import Checkpoint
from ling_edge.quant.sources.shard_streaming import open_checkpoint, scratch_folder
from ling_edge.quant.sources.source import Source
from ling_edge.runtime.devices import GPU, Gpu, check_device, release_gpu_memory, try_gpu
from ling_edge.runtime.startup import Limits, start_engine

SHORT_TOKENS = 2048
_SCORING_GPU_BYTES = 1_000_000_000  # two sets of logits, and what comparing them takes
_SAME_IN_BOTH = ("vocabulary", "hidden", "layers", "dense_layers", "experts", "experts_per_token")


@dataclass
class _Subject:
    """A subject is a model under test. Its layers are in memory only while it runs."""

    name: str
    path: Path
    device: str
    batches: list[Scores] = field(default_factory=list)

    def restart(self, device: str) -> None:
        self.device = device
        self.batches.clear()


def evaluate(
    models: Sequence[Path],
    source: Source,
    text: Text | None = None,
    *,
    max_tokens: int | None = None,
    sequence_length: int | None = None,
    noise_floor: bool = True,
    device: str = "auto",
    batch_tokens: int = BATCH_TOKENS,
    notify: Notify = no_notices,
    progress: Progress = no_progress,
    gpu: Gpu = GPU,
) -> Report:
    """Measures each of the model folders against `source`. Without `text`, it reads the default one."""
    check_device(device, gpu=gpu)
    text = text or Text.read()
    check_sequence_length(sequence_length, source.architecture, source.label)
    subjects = _subjects(models, source, sequence_length, device, notify, progress)
    notify = functools.cache(notify)  # each batch would repeat the same notices
    with _opened(source, notify, progress) as checkpoint:
        architecture = checkpoint.architecture
        files = ChatFiles(checkpoint.folder, checkpoint.config)
        length = sequence_length or min(SEQUENCE_TOKENS, architecture.context)
        with single_step(progress, "Tokenizing the text"):
            passages = cut_passages(text, files, architecture.context, max_tokens, length)
        longest = max(len(passage.tokens) - 1 for passage in passages)
        if sequence_length:
            _check_passages(longest, sequence_length, architecture, max_tokens, notify)
        sequence_bytes = (longest - SEQUENCE_TOKENS) * token_bytes(architecture)

        def measure(gpu: Gpu | None) -> list[Scores]:
            """Fills in the subjects' scores, and returns the noise floor's."""
            for subject in subjects:
                subject.restart(device if gpu or device == "reference" else "cpu")
            place = reference_device(device, gpu, notify, sequence_bytes)
            floors = []
            for batch in batches(passages, batch_tokens):
                reference_run = ReferenceRun(checkpoint, source.revision, place, batch, progress)
                reference_run.prepare(noise_floor)
                if floor := _score_batch(subjects, reference_run, noise_floor, gpu or GPU, notify, progress):
                    floors.append(floor)
                del reference_run  # before the next is made
            return floors

        floors = try_gpu(functools.partial(measure, gpu), device, notify, gpu)
        if floors is None:
            floors = measure(None)
    tally = Tally(architecture, passages)
    scores = [Scores.join(subject.batches) for subject in subjects]
    floor = Scores.join(floors) if floors else None
    reports = [
        _model_report(subject, tally, own, scores[0], floor) for subject, own in zip(subjects, scores, strict=True)
    ]
    return Report(
        reports, source.label, checkpoint.release, text.name, length, tally.measurement(floor) if floor else None
    )


def check_sequence_length(length: int | None, architecture: Architecture, name: str) -> None:
    if length is not None and not 1 <= length <= architecture.context:
        raise LingEdgeError(
            f"The context of {name} is {architecture.context:,} tokens, so it cannot read sequences of {length:,}. "
            f"Give a --sequence-length from 1 to {architecture.context}."
        )


def short_report(model: Path, source: Source, device: str, notify: Notify, progress: Progress) -> Report:
    """Measures a model on the start of each domain of the default text, with no noise floor."""
    return evaluate(
        [model], source, max_tokens=SHORT_TOKENS, noise_floor=False, device=device, notify=notify, progress=progress
    )


class ReferenceCompanion:
    """A companion runs the reference beside a conversion, so that streamed shards need not be fetched again.

    It covers the texts of the short report and of `eval`.
    """

    def __init__(
        self, checkpoint: Checkpoint, files: ChatFiles, revision: str, place: torch.device, progress: Progress
    ) -> None:
        self._reference_runs = list[ReferenceRun]()
        self._tracings = list[Tracing]()
        text = Text.read()
        dtypes_by_limit = {SHORT_TOKENS: [torch.float32], None: [torch.float32, torch.bfloat16]}
        for max_tokens, dtypes in dtypes_by_limit.items():
            for batch in batches(cut_passages(text, files, checkpoint.architecture.context, max_tokens)):
                reference_run = ReferenceRun(checkpoint, revision, place, batch, progress)
                self._reference_runs.append(reference_run)
                self._tracings += [reference_run.begin(dtype) for dtype in dtypes]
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


def _check_passages(
    longest: int, wanted: int, architecture: Architecture, max_tokens: int | None, notify: Notify
) -> None:
    """Refuses sequences that the RAM cannot hold, and says if the text is too short for the length that is wanted."""
    per_token = token_bytes(architecture)
    free = host_memory.available_ram()
    most = max(free // per_token, SEQUENCE_TOKENS)
    if longest > most:
        raise LingEdgeError(
            f"A sequence of {longest:,} tokens needs {decimal(longest * per_token)} of RAM, and {decimal(free)} is "
            f"free. Give a --sequence-length under {most}, or close other programs."
        )
    if longest < wanted:
        remedy = "Give a longer --text, or raise --max-tokens." if max_tokens else "Give a longer --text."
        notify(f"No domain of the text fills a sequence of {wanted:,} tokens: the longest has {longest:,}. {remedy}")


def _subjects(
    models: Sequence[Path], source: Source, sequence_length: int | None, device: str, notify: Notify, progress: Progress
) -> list[_Subject]:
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
        check_sequence_length(sequence_length, ours, name)
        folder.verify(notify, progress)
        seen[name] += 1
        if seen[name] > 1:
            name = f"{name} ({seen[name]})"
        subjects.append(_Subject(name, folder.path, device))
    return subjects


def _score_batch(
    subjects: list[_Subject],
    reference_run: ReferenceRun,
    noise_floor: bool,
    gpu: Gpu,
    notify: Notify,
    progress: Progress,
) -> Scores | None:
    """Adds to each subject's scores, and returns the noise floor's."""
    runs = [_run(subject, reference_run.inputs, gpu, notify, progress) for subject in subjects]
    all_scores, floor = reference_run.score([predictor for predictor, _ in runs], noise_floor)
    for subject, scores, (_, files) in zip(subjects, all_scores, runs, strict=True):
        files.check()  # eval runs the layers itself, so the engine's own checks for an overwrite do not cover it
        subject.batches.append(scores)
    return floor


def _run(
    subject: _Subject, inputs: list[list[int]], gpu: Gpu, notify: Notify, progress: Progress
) -> tuple[Predictor, MappedFiles]:
    folder = ModelFolder(subject.path)
    longest = max(map(len, inputs))
    context = min(max(longest, SEQUENCE_TOKENS), folder.architecture.context)
    limits = Limits(context, spared_gpu_bytes=_SCORING_GPU_BYTES, drafts=False)
    engine = start_engine(folder, subject.device, limits, notify, progress, gpu)
    model = engine.model
    if subject.device == "auto":
        subject.device = model.backend.device.type
    trace = trace_model(engine, inputs, "Running the quantized model", progress)
    # The model's layers are freed before the next model or the reference's head is loaded.
    device = model.backend.device
    head = model.output
    files = folder.files
    files.release_all_but("ends.safetensors")
    del engine, model, folder
    release_gpu_memory()
    return Predictor(subject.name, trace, lambda x: head(x.to(device))), files


def _model_report(subject: _Subject, tally: Tally, scores: Scores, first: Scores, floor: Scores | None) -> ModelReport:
    manifest = Manifest.read(subject.path)
    return ModelReport(
        model=subject.name,
        device=subject.device,
        method=manifest.method,
        weight_bytes=weight_bytes(subject.path),
        expert_bits=mean_bits(tally.architecture, manifest.schemes, Kind.EXPERTS),
        dense_bits=mean_bits(tally.architecture, manifest.schemes, Kind.DENSE),
        measurement=tally.measurement(scores, manifest.expert_schemes),
        kl_over_first=tally.kl_ratio(scores, first),
        kl_over_noise_floor=tally.kl_ratio(scores, floor) if floor else None,
        calibration=tally.calibration(manifest.calibration, scores) if manifest.calibration else None,
    )
