"""Lets the tests of a module share their workers' fork servers, which are slow to start.

Oxcart keeps only the last one, and pytest changes a variable that they inherit for each test.
"""

from functools import cache

import pytest

from oxcart._rollouts import workers

_launcher = cache(workers.launcher)


@pytest.fixture(autouse=True)
def shared_fork_servers(monkeypatch):
    monkeypatch.setattr(workers, "launcher", _launcher)
