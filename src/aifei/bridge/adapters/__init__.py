"""A provider's tools in other frameworks' agents. A framework is imported only when its adapter is asked for."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Unpack

from ..provider import Provider
from .shared import AdapterOptions, Tools

if TYPE_CHECKING:
    from agents.mcp.server import RequireApprovalSetting

    from .langchain import ProviderMiddleware
    from .openai_agents import ProviderServer
    from .pydantic_ai import ProviderToolset


def for_pydantic_ai(provider: Provider, **options: Unpack[AdapterOptions]) -> "ProviderToolset":
    """Return a toolset for `pydantic_ai.Agent(toolsets=[...])`. A run's `deps` are the provider's `attrs`.

    `AdapterOptions` describes the options. Raises ImportError without pydantic-ai.

    A failed call uses up none of pydantic-ai's retries.
    """
    with _needing("pydantic-ai-slim"):
        from .pydantic_ai import ProviderToolset
    return ProviderToolset(Tools(provider, **options))


def for_langchain(provider: Provider, **options: Unpack[AdapterOptions]) -> "ProviderMiddleware":
    """Return middleware for `create_agent(middleware=[...])`. A run's `context` is the provider's `attrs`.

    `AdapterOptions` describes the options. Raises ImportError without LangChain.

    Structured content is the message's `artifact`, and a tool that the agent has already keeps its name. The tools that
    `list_tools` returns belong to no user: each call takes its user from the graph that is running.
    """
    with _needing("langchain"):
        from .langchain import ProviderMiddleware
    return ProviderMiddleware(Tools(provider, **options))


def for_openai_agents(
    provider: Provider, *, require_approval: "RequireApprovalSetting" = None, **options: Unpack[AdapterOptions]
) -> "ProviderServer":
    """Return a server for `agents.Agent(mcp_servers=[...])`. A run's `context` is the provider's `attrs`.

    `require_approval` takes what the SDK's own MCP servers take, with tools under the names that their server lists.
    `AdapterOptions` describes the other options. Raises ImportError without the OpenAI Agents SDK.
    """
    with _needing("openai-agents"):
        from .openai_agents import ProviderServer
    return ProviderServer(Tools(provider, **options), require_approval)


@contextlib.contextmanager
def _needing(package: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(f"This adapter needs its framework: pip install -U {package} ({error})") from error
