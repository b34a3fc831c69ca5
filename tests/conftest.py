"""Fixtures that all folders of tests share."""

import contextlib

import pytest

from tests.isolation import pytest_collection_modifyitems
from tests.ways import connect, reach, way

__all__ = ["connect", "pytest_collection_modifyitems", "reach", "way"]


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as exits:
        yield exits
