"""What one call or answer brings stays with it."""

import contextvars
from typing import Annotated

import pytest

from aifei.ai import FunctionTool, Prompt
from aifei.ai.output import Output
from aifei.mcp import Depends

who = contextvars.ContextVar("who", default="nobody")


async def log_in(prompt: Prompt):
    if "user" in prompt.attrs:
        who.set(prompt.attrs["user"])


async def test_a_context_variable_of_a_dependency_does_not_reach_the_next_call():
    async def me(_: Annotated[None, Depends(log_in)]) -> str:
        return who.get()

    tool = FunctionTool.from_function(me)
    assert (await tool.call({}, Prompt(attrs={"user": "ada"}))).text == "ada"
    assert (await tool.call({}, Prompt())).text == "nobody"


@pytest.mark.parametrize("words", ["In a ```json block:\n{}", "{}\nThat was a ``` fence.", "{}"])
def test_backticks_in_the_words_around_a_fence_are_not_the_fence(words):
    assert Output({"type": "object"}).parse(words.format('```json\n{"a": 1}\n```')) == {"a": 1}
