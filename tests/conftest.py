"""Fixtures that all folders of tests share."""

import contextlib

import pytest

from tests.ways import connect, reach, way

__all__ = ["connect", "reach", "way"]


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as exits:
        yield exits
