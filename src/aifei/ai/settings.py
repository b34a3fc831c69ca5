"""Where a model is, and how it is to be asked."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, Unpack

from ..options import Option, above_zero, not_negative, options_among, read_options
from .endpoint import CHAT_COMPLETIONS, GOOGLE_DIALECTS, Doer, Endpoint
from .supplied import CONNECTION_OPTIONS, SuppliedEndpoint, is_pydantic_ai_model

if TYPE_CHECKING:
    from pydantic_ai.models import Model as PydanticAIModel

_SAMPLING = Option("Passed on to the vendor.")


class BodyOptions(TypedDict, total=False):
    """What the requests of chat and embedding models both take."""

    extra_body: Annotated[
        dict[str, Any],
        Option(
            "More fields for each request's body. Its `tools`, such as a vendor's web search, are sent after yours."
        ),
    ]


class SamplingOptions(BodyOptions, total=False):
    """How to generate. Give them to a `ChatModel`, or to one request. The defaults are the vendor's."""

    max_tokens: Annotated[int, _SAMPLING]
    temperature: Annotated[float, _SAMPLING]
    top_p: Annotated[float, _SAMPLING]
    seed: Annotated[int, _SAMPLING]
    stop_sequences: Annotated[list[str], _SAMPLING]
    thinking: Annotated[
        bool | Literal["minimal", "low", "medium", "high", "xhigh", "max"],
        Option(
            "True, False, or an effort: `minimal`, `low`, `medium`, `high`, `xhigh` or `max`. It is sent only to a"
            " model that pydantic-ai knows to take it; for others use `extra_body`."
        ),
    ]
    prompt_cache: Annotated[
        bool | Literal["5m", "30m", "1h", "12h"],
        Option(
            "True, `5m`, `30m`, `1h` or `12h`. Asks a vendor that caches only on request, such as Anthropic, to"
            " cache the tools, the system prompt and the history."
        ),
    ]


class ModelOptions(BodyOptions, total=False):
    """The settings that chat and embedding models share."""

    api_url: Annotated[
        str | None,
        Option("A base URL or the whole endpoint, with any query and `user:password@`. By default, the vendor's."),
    ]
    provider: Annotated[str | None, Option("The vendor, which implies a URL and a [dialect](models.md#dialects).")]
    standard: Annotated[str | None, Option("The dialect. It wins over that of `provider`.")]
    api_key: Annotated[
        str | None,
        Option(
            "By default, the vendor's variable. That, and those for headers, organization and project, go only to"
            " the vendor's own host."
        ),
    ]
    description: Annotated[str | None, Option("For your own use.")]
    user_agent: Annotated[str | None, Option("The `User-Agent` header.")]
    proxy: Annotated[
        str | None,
        Option("By default `HTTPS_PROXY` and its like, which never apply to this machine. SOCKS needs `socksio`."),
    ]
    headers: Annotated[Mapping[str, str] | None, Option("Further HTTP headers.")]
    timeout: Annotated[float, Option("Seconds of silence to allow.", default=300, check=above_zero)]
    context_length: Annotated[
        int | None,
        Option("Requests are [made to fit](agents.md#fitting-the-context) so many tokens.", check=not_negative),
    ]
    default_auto_tool_call: Annotated[
        bool, Option("Whether `ask` runs the tools that the model calls. An agent always does.", default=True)
    ]
    doer: Annotated[
        str | Doer | None, Option("A [stand-in for HTTP](models.md#testing-without-a-server), or its registered name.")
    ]
    max_retries: Annotated[int, Option("Attempts at one request, the first one too.", default=3, check=not_negative)]
    retry_delay_ms: Annotated[
        float, Option("The longest first wait. It doubles each time, up to a minute.", default=1000, check=not_negative)
    ]


class ChatOptions(ModelOptions, SamplingOptions, total=False):
    """The settings of a `ChatModel`."""

    max_tools: Annotated[
        int | None,
        Option(
            "With so many tools, the model [searches them](agents.md#searching-many-tools). It is 128 for chat"
            " completions, and 512 for Google."
        ),
    ]
    native_output: Annotated[
        bool | None,
        Option(
            "Whether the vendor [enforces an output schema](models.md#structured-output). By default, where that works."
        ),
    ]


class EmbeddingOptions(ModelOptions, total=False):
    """The settings of an `EmbeddingModel`."""

    batch_size: Annotated[
        int | None, Option("The texts in one embedding request: 100, or 10 for DashScope.", check=above_zero)
    ]
    dimensions: Annotated[int | None, Option("The length of each embedding. By default, the model's.")]


class ModelSettings:
    """The settings of a chat or embedding model.

    Raises ValueError for an address or dialect that cannot be used, and TypeError for an unknown option.
    """

    def __init__(self, model: "str | PydanticAIModel", **settings: Unpack[ChatOptions]) -> None:
        if not model:
            raise ValueError("A model needs the name that its server knows it by.")
        given = read_options(ChatOptions, settings)
        self.endpoint: Endpoint
        self._supplied: PydanticAIModel | None = None
        if isinstance(model, str):
            self.model = model
            self.endpoint = Endpoint(*map(given.get, ("api_url", "standard", "provider", "api_key")))
        elif is_pydantic_ai_model(model):
            if unused := [name for name in CONNECTION_OPTIONS if settings.get(name) is not None]:
                raise TypeError(f"A pydantic-ai model has its own connection, so `{unused[0]}` would have no effect.")
            self.model, self.endpoint, self._supplied = model.model_name, SuppliedEndpoint(model), model
            given.setdefault("native_output", False)  # We cannot tell what its server enforces alongside tools.
        else:
            raise TypeError(f"A model is a name or a pydantic-ai model, not a {type(model).__name__}.")
        self.dialect = self.endpoint.dialect
        usual_limit = 128 if self.dialect in CHAT_COMPLETIONS else 512 if self.dialect in GOOGLE_DIALECTS else None
        self.max_tools: int | None = given.get("max_tools") or usual_limit
        self.native_output: bool | None = given.get("native_output")
        self.description: str | None = given.get("description")
        self.context_length: int | None = given.get("context_length") or None
        self.headers: dict[str, str] = {"User-Agent": given["user_agent"]} if given.get("user_agent") else {}
        self.headers |= given.get("headers", {})
        self.proxy: str | None = given.get("proxy")
        self.timeout: float = given["timeout"]
        self.doer: str | Doer | None = given.get("doer")
        self.default_auto_tool_call: bool = given["default_auto_tool_call"]
        self.max_retries: int = given["max_retries"]
        self.retry_delay_ms: float = given["retry_delay_ms"]
        self.options = options_among(SamplingOptions, given)
