"""The fields that every protocol has, which are chiefly the sampling options."""

from typing import Annotated, Any, ClassVar, cast

from pydantic import AliasChoices, Field, create_model

from ling_edge.engine.sampling import OPTION_TYPES, Options
from ling_edge.server.protocols.requests.tolerance import Json, Tolerant

MOST_CHOICES = 128
ONE_CHOICE_ONLY = {"n": "Only Chat Completions and Completions give several choices."}

# Larger integers can be made to share one hash, and a dict of those takes quadratic time to fill.
_TokenId = Annotated[int, Field(gt=-(2**31), lt=2**31)]
_OTHER_SAMPLERS = (
    *("mirostat", "mirostat_mode", "typical_p", "typical", "tfs_z", "tfs", "top_a", "top_n_sigma", "dynatemp_range"),
    *("dry_multiplier", "xtc_probability", "smoothing_factor", "epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size"),
    *("best_of", "use_beam_search", "num_beams"),
)
_OFF_AT_ONE = ("typical_p", "typical", "tfs_z", "tfs", "best_of", "num_beams", "n")
_OTHER_GRAMMARS = (
    *("grammar", "json_schema", "regex", "ebnf", "structured_outputs", "structural_tag"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
_OTHER_FEATURES = (
    *("ignore_eos", "min_tokens", "stop_token_ids", "include_stop_str_in_output", "bad_words", "allowed_token_ids"),
    *("suffix", "truncate_prompt_tokens", "chat_template", "lora"),
)

_MAX_TOKENS_NAMES = AliasChoices(
    "max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens", "n_predict", "num_predict"
)

_OPTION_FIELDS: Json = {name: (kind, None) for name, kind in OPTION_TYPES.items()}
_SamplingOptions: Any = create_model("SamplingOptions", __base__=Tolerant, **_OPTION_FIELDS)


class Request(_SamplingOptions):
    """A request of any protocol has these fields, and one for each of the sampling `Options`."""

    unsupported: ClassVar[dict[str, str]] = (
        dict.fromkeys(_OTHER_SAMPLERS, "Switch it off, and use temperature, top_p, top_k, min_p or the penalties.")
        | dict.fromkeys(_OTHER_GRAMMARS, "In a chat, give a JSON schema as the format of the answer instead.")
        | dict.fromkeys(_OTHER_FEATURES, "Leave it out.")
    )
    off_values: ClassVar[Json] = {"top_n_sigma": -1} | dict.fromkeys(_OFF_AT_ONE, 1)

    model: str = ""  # there is only one, whatever a client calls it
    stream: bool = False
    cache_salt: str = Field("", max_length=1024)
    stop: str | Annotated[list[str], Field(max_length=64, fail_fast=True)] = Field(
        [], validation_alias=AliasChoices("stop", "stop_sequences"), description="a string, or a list of up to 64"
    )
    # These sampling options need more than their types. Of several spellings, the first wins.
    max_tokens: int | None = Field(None, validation_alias=_MAX_TOKENS_NAMES)
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: dict[_TokenId, float] | None = None

    def options(self, defaults: Options, choice: int = 0) -> Options:
        """Returns the sampling options of a choice. Other servers take -1 for "none", and a top-p of 0 for greedy."""
        options: Json = {name: getattr(self, name) for name in OPTION_TYPES}
        options |= {name: value for name, value in defaults.items() if options[name] is None}
        for name, unset in (("max_tokens", None), ("top_k", 0), ("seed", None)):
            if options[name] == -1:
                options[name] = unset
        if options["top_p"] == 0:
            options["top_p"] = 1e-9
        if options["seed"] is not None:
            options["seed"] = (options["seed"] + choice) % 2**64
        return cast(Options, options)

    @property
    def stops(self) -> list[str]:
        strings = [self.stop] if isinstance(self.stop, str) else self.stop
        return [string for string in strings if string]


class StreamOptions(Tolerant):
    """These options say what a stream holds beside its choices."""

    include_usage: bool = False


class ChoicesRequest(Request):
    """Chat Completions and Completions can ask for several replies at once."""

    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream_options: StreamOptions = StreamOptions()
