"""The model class that `AutoModelForCausalLM` returns for a ling-edge model."""

import logging
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import can_return_tuple

import ling_edge
from ling_edge.chat.model import Model
from ling_edge.chat.template_files import optional_json
from ling_edge.transformers.configuration import LingEdgeConfig
from ling_edge.transformers.files import HUB_OPTIONS, Name, local_folder
from ling_edge.transformers.generation import EngineGenerationMixin
from ling_edge.transformers.padding import unpadded
from ling_edge.transformers.refusals import GRADIENTS, Unsupported, refuse_options, refused_method, refusing_gradients
from ling_edge.transformers.scoring import batch_logits, kept_columns, next_labels

_log = logging.getLogger(__name__)

_ENGINE_OPTIONS = ("context", "gpu_memory", "drafts", "snapshot_memory", "cache_disk", "parallel", "notify", "progress")
# These choose how transformers would load or compute the same model, so the engine has nothing to do for them.
_NEEDLESS_OPTIONS = (
    *("dtype", "torch_dtype", "attn_implementation", "experts_implementation", "use_cache"),
    *("low_cpu_mem_usage", "use_safetensors", "weights_only", "offload_folder", "trust_remote_code", "code_revision"),
    *("_from_auto", "_from_pipeline"),
)
_PACKED = "The engine holds the weights in its own packed form. Load the original checkpoint for that."


class LingEdgeForCausalLM(PreTrainedModel, EngineGenerationMixin):
    """This is a ling-edge model behind transformers' interface. The engine holds the only copy of the weights.

    Its `device` is the CPU, where it reads and makes its tensors. `ling_edge.device` says where the engine runs.
    """

    config_class = LingEdgeConfig

    get_input_embeddings = refused_method("get_input_embeddings", _PACKED)
    resize_token_embeddings = refused_method("resize_token_embeddings", _PACKED)
    load_adapter = refused_method("load_adapter", "Merge the adapter into the checkpoint, and quantize the result.")
    add_adapter = refused_method("add_adapter", GRADIENTS)
    save_pretrained = refused_method("save_pretrained", "Copy the model's folder, or use `ling-edge export`.")
    push_to_hub = refused_method("push_to_hub", "Upload the model's folder.")

    def __init__(self, config: LingEdgeConfig, model: Model | None = None) -> None:
        """Wraps a model from `ling_edge.load`."""
        if model is None:
            raise Unsupported("`from_config`", "Use `from_pretrained`.")
        super().__init__(config)
        self.ling_edge = model
        # Many tools learn a model's device and dtype from its first parameter.
        self.placeholder = nn.Parameter(torch.empty(0), requires_grad=False)
        self.config.max_position_embeddings = model.context
        self.generation_config = _generation_config(model)
        self.post_init()
        self.eval()

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        pretrained_model_name_or_path: Name,
        *,
        config: LingEdgeConfig | None = None,
        device_map: Any = None,
        **options: Any,
    ) -> Self:
        """Takes transformers' hub options and `device_map`, and the keyword arguments of `ling_edge.load`."""
        name = pretrained_model_name_or_path
        hub_options = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
        engine_options = {key: options.pop(key) for key in _ENGINE_OPTIONS if key in options}
        options.pop("adapter_kwargs", None)  # with peft installed, this holds only hub options
        refuse_options({key: value for key, value in options.items() if key not in _NEEDLESS_OPTIONS})
        device = _engine_device(device_map)
        described: Any = config or LingEdgeConfig.from_pretrained(name, **hub_options)
        return cls(described, ling_edge.load(local_folder(name, hub_options, weights=True), device, **engine_options))

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        use_cache: bool | None = None,
        token_type_ids: Tensor | None = None,
        **options: Any,
    ) -> CausalLMOutputWithPast:
        """Returns float32 logits on the device of `input_ids`, and the loss over them if there are labels."""
        asked_in_config = {key: getattr(self.config, key) for key in ("output_attentions", "output_hidden_states")}
        refuse_options(asked_in_config | options)
        rows = unpadded(input_ids, attention_mask)
        assert input_ids is not None
        width = input_ids.shape[1]
        kept = kept_columns(width, logits_to_keep)
        targets = None if labels is None else next_labels(labels, rows, width, kept)
        logits = refusing_gradients(batch_logits(self.ling_edge.engine, rows, kept))
        loss = None
        if targets is not None:
            loss = self.loss_function(logits, None, logits.shape[-1], shift_labels=targets).to(input_ids.device)
        # A loop that passes this cache back is refused. Given None, it would go on without its earlier tokens.
        cache = None if use_cache is False else DynamicCache()
        return CausalLMOutputWithPast(loss=loss, logits=logits.to(input_ids.device), cache=cache)

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise Unsupported("training", GRADIENTS)
        return super().train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            raise Unsupported("gradients", GRADIENTS)
        return self

    def _apply(self, convert: Any, recurse: bool = True) -> Self:
        """Backs `to`, `cuda` and `half`. They change nothing, since pipelines call them without being asked to."""
        asked = convert(torch.empty(0)).device.type
        if asked not in ("cpu", self.ling_edge.device):
            _log.warning(f"The model stays on {self.ling_edge.device}. Only device_map chooses its device, at loading.")
        return self


def _engine_device(device_map: Any) -> str:
    """Returns the device for `ling_edge.load`."""
    places = list(device_map.values()) if isinstance(device_map, dict) else [device_map]
    match sorted(set(map(str, places))):
        case ["None" | "auto" | "balanced" | "balanced_low_0" | "sequential"]:
            return "auto"
        case ["cpu"]:
            return "cpu"
        case ["cuda" | "cuda:0" | "0"]:
            return "cuda"
    raise Unsupported(
        f"device_map={device_map!r}",
        'Pass "auto", "cpu" or "cuda". The engine runs on one GPU, which CUDA_VISIBLE_DEVICES chooses.',
    )


def _generation_config(model: Model) -> GenerationConfig:
    """Returns the folder's settings, with the stop tokens that the releases leave out of generation_config.json."""
    settings = optional_json(model.folder.path / "generation_config.json")
    settings["eos_token_id"] = sorted(model.files.stops)
    settings.setdefault("pad_token_id", model.folder.config.get("pad_token_id"))
    return GenerationConfig(**settings)
