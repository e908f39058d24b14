"""Parametrizes a test over many cases, of which plain `pytest` runs only a few."""

import pytest


def sweep(names, cases, quick):
    """Works like `pytest.mark.parametrize`, but every case that is not among `quick` is marked slow."""
    cases = list(cases)
    assert all(case in cases for case in quick)
    parameters = []
    for case in cases:
        values = case if "," in names else (case,)
        parameters.append(pytest.param(*values, marks=() if case in quick else pytest.mark.slow))
    return pytest.mark.parametrize(names, parameters, ids=_scheme_code)


def _scheme_code(value):
    return getattr(value, "code", None)  # None leaves the id to pytest
