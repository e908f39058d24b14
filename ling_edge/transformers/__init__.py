"""Importing this package makes transformers' Auto classes load ling-edge models, on ling-edge's engine."""

from ling_edge.transformers.auto import register
from ling_edge.transformers.configuration import LingEdgeConfig
from ling_edge.transformers.modeling import LingEdgeForCausalLM
from ling_edge.transformers.refusals import Unsupported

__all__ = ["LingEdgeConfig", "LingEdgeForCausalLM", "Unsupported"]

register()
