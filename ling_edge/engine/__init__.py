"""The prefill and decode loop, sampling and graph capture."""
