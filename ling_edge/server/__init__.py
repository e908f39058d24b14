"""Serves a model over OpenAI's and Anthropic's APIs.

The server answers while torch is still being imported. So the modules that `running` imports must not import torch,
and `Service.start` brings in the rest.
"""
