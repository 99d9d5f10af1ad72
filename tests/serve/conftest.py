"""Fixtures for the tests of generation."""

import pytest

from shardwise.serve import paged, sizing
from shardwise.serve.scheduler import Limits


@pytest.fixture
def engines(monkeypatch):
    """The paged engines that have been opened. Their steps are short, so that prompts come in chunks."""
    opened, start = [], paged.PagedEngine.__init__
    monkeypatch.setattr(
        paged.PagedEngine, "__init__", lambda self, *given: opened.append(self) or start(self, *given)
    )
    for name in ("ON_CPU", "ON_GPU"):
        monkeypatch.setattr(sizing, name, Limits(rows=4, tokens=24))
    return opened
