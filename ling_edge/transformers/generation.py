"""The decoding loop of `generate`. transformers prepares its inputs, processors and criteria as for any model."""

from contextlib import closing
from typing import Any

import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    StoppingCriteriaList,
)
from transformers.generation import BaseStreamer, GenerateDecoderOnlyOutput, GenerationMode

from ling_edge.chat.model import Model
from ling_edge.errors import LingEdgeError
from ling_edge.transformers.decoding import ENGINE_PROCESSORS, EngineDraws, ProcessedDraws
from ling_edge.transformers.padding import unpadded
from ling_edge.transformers.refusals import Unsupported, refuse_options, refused_method

_CACHE_OPTIONS = ("cache", "past_key_values", "cache_implementation")


class EngineGenerationMixin(GenerationMixin):
    """This mixin replaces the loop behind greedy search and sampling with one over the engine."""

    ling_edge: Model

    generate_batch = refused_method("generate_batch", "Pass a left-padded batch to `generate`.")

    def generate(self, inputs: Tensor | None = None, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        """Takes the arguments of transformers' `generate`, and returns the sequences on the device of the prompts."""
        refuse_options({name: options.get(name) for name in (*_CACHE_OPTIONS, "inputs_embeds", "position_ids")})
        prompts = options.get("input_ids", inputs)
        device = prompts.device if isinstance(prompts, Tensor) else "cpu"
        # The loop stays on the host, since a GPU cannot record a pass while another thread is using it.
        on_host = {name: _on_host(value) for name, value in options.items()}
        result = super().generate(_on_host(inputs), *arguments, **on_host)
        if isinstance(result, Tensor):
            return result.to(device)
        result.sequences = result.sequences.to(device)
        return result

    def _get_deprecated_gen_repo(self, mode: GenerationMode, *_: Any) -> None:  # type: ignore[override]
        """Refuses the other modes. This is `generate`'s first check of one, before it would fetch code for it."""
        if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
            raise Unsupported(mode.value.replace("_", " "), "Use greedy search or sampling, with num_beams=1.")

    def _prepare_cache_for_generation(self, generation_config: GenerationConfig, *_: Any) -> None:  # type: ignore[override]
        refuse_options({"cache_implementation": generation_config.cache_implementation})

    def _prepare_attention_mask_for_generation(self, inputs: Tensor, config: Any, *_: Any) -> Tensor:  # type: ignore[override]
        """Masks the left padding. transformers would infer no mask, because Ling also stops on its padding token."""
        is_token = inputs != _padding_token(config)
        is_token[..., -1:] = True
        return (is_token.cumsum(-1) > 0).long()

    def _get_logits_processor(self, generation_config: GenerationConfig, **options: Any) -> LogitsProcessorList:  # type: ignore[override]
        """Also notes on the config, which is this call's own copy, whether the engine can do the processors' work."""
        config: Any = generation_config
        if config.guidance_scale not in (None, 1):
            raise Unsupported("`guidance_scale`", "Leave it out.")
        processors = super()._get_logits_processor(config, **options)  # type: ignore[misc]
        wants_scores = config.return_dict_in_generate and (config.output_scores or config.output_logits)
        is_plain = not options.get("logits_processor") and set(map(type, processors)) <= ENGINE_PROCESSORS
        config._engine_draws = is_plain and not wants_scores
        return processors

    def _sample(  # type: ignore[override]
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        streamer: BaseStreamer | None = None,
        attention_mask: Tensor | None = None,
        **options: Any,
    ) -> Tensor | GenerateDecoderOnlyOutput:
        config: Any = generation_config
        for name in ("use_cache", "logits_to_keep", "tokenizer", "token_type_ids"):  # none changes the result
            options.pop(name, None)
        refuse_options(options)
        engine = self.ling_edge.engine
        prompts = [engine.checked(row.tokens, room=1) for row in unpadded(input_ids, attention_mask)]
        width = input_ids.shape[1]
        draws: EngineDraws | ProcessedDraws
        if config._engine_draws:
            draws = EngineDraws(self.ling_edge, prompts, width, config, _stop_tokens(stopping_criteria))
        else:
            draws = ProcessedDraws(engine, prompts, width, config, logits_processor)
        with closing(draws):
            output = _decode(draws, input_ids, stopping_criteria, config, streamer)
        return output if config.return_dict_in_generate else output.sequences


def _decode(
    draws: EngineDraws | ProcessedDraws,
    sequences: Tensor,
    stopping_criteria: StoppingCriteriaList,
    config: GenerationConfig,
    streamer: BaseStreamer | None,
) -> GenerateDecoderOnlyOutput:
    """Extends the rows together until each has met a criterion or filled the context. Rows that ended get padding."""
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    padding = _padding_token(config)
    rows = list(range(len(sequences)))
    while rows:
        step = draws.step(sequences, rows)
        if not step.tokens:
            break
        if scores is not None:
            scores += (step.scores,)
        if logits is not None:
            logits += (step.logits,)
        column = torch.tensor([step.tokens.get(row, padding) for row in range(len(sequences))])
        sequences = torch.cat([sequences, column[:, None]], dim=1)
        if streamer:
            streamer.put(column)
        is_done = stopping_criteria(sequences, scores).tolist()
        rows = [row for row in step.tokens if not is_done[row]]
    if streamer:
        streamer.end()
    return GenerateDecoderOnlyOutput(sequences=sequences, scores=scores, logits=logits)  # type: ignore[arg-type]


def _padding_token(config: GenerationConfig) -> int:
    if config._pad_token_tensor is None:
        raise LingEdgeError("The model has no padding token and no stop token. Pass pad_token_id.")
    return int(config._pad_token_tensor)


def _stop_tokens(criteria: StoppingCriteriaList) -> set[int]:
    return {token for each in criteria if type(each) is EosTokenCriteria for token in each.eos_token_id.tolist()}


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value
