"""The keys of models and agents."""

from collections.abc import Mapping
from typing import Any

from aifei.app.imports import ImportPath
from aifei.app.schema.checks import check_headers, check_positive, check_url
from aifei.app.sections import Document, Entry, Section
from aifei.functions import Validator


class ModelConfig(Entry, kw_only=True):
    """What chat and embedding models share."""

    model: str = ""

    @property
    def may_lack_url(self) -> bool:
        """Whether its provider and standard may point to two vendors. That fails this model alone, when it is used."""
        return bool(self.option("provider") and self.option("standard") and not self.option("api_url"))

    def check(self) -> None:
        """Raise if the model has no name, or a setting cannot be used."""
        if not self.model:
            raise self.error("", "needs `model`, the name that the vendor knows it by")
        check_url(self, "api_url")
        check_headers(self, self.option("headers"))


class ChatModelConfig(ModelConfig, kw_only=True):
    """An entry of `ai.models`."""

    fallback: list[str] | None = None

    @staticmethod
    def takes() -> dict[Any, Mapping[str, str]]:
        """Return the settings of `ChatModel`."""
        from aifei.ai.settings import ChatOptions

        return {ChatOptions: {}}


class EmbeddingModelConfig(ModelConfig, kw_only=True):
    """An entry of `ai.embedding.models`."""

    @staticmethod
    def takes() -> dict[Any, Mapping[str, str]]:
        """Return the settings of `EmbeddingModel`."""
        from aifei.ai.settings import EmbeddingOptions

        return {EmbeddingOptions: {}}


class EmbeddingConfig(Section, kw_only=True):
    """The embedding models, and the one to use when none is named."""

    default: str | None = None
    models: dict[str, EmbeddingModelConfig] = {}


class AgentConfig(Entry, kw_only=True):
    """An entry of `ai.agents`. `description` and `scopes` are for the tool that it can become."""

    model: str | None = None
    """By default, `ai.default`."""
    scopes: list[str] = []
    """What its callers must have, if it is exposed."""
    instruction_from: ImportPath | None = None
    """In place of `instruction`, a function from the prompt to text."""
    tools: list[str] = []
    """Servers whose tools it gets. A disabled one is left out."""
    agents: list[str] = []
    """Other agents of this file, which it gets [as tools](agents.md#agents-as-tools)."""
    functions: list[ImportPath] = []
    """Import paths of your own functions, `FunctionTool`s, providers and `Talent`s."""
    talents: list[str] = []
    """Servers that export a talent. Also [skills](skills.md): `docs/refunds` or `docs/*` of the server `docs`, or a
    folder, as in `./skills`."""
    needs_approval: bool | list[ImportPath] | None = None
    """`true` for each tool that is not read-only. Or a list of tools' names, globs, and import paths of functions."""
    output_type: ImportPath | None = None
    """In place of `outputSchema`, the import path of a type."""
    tools_timeout: float | None = None
    """If set, it is also the wait for a server's skills (10) and for each step of its talent (30)."""

    # These are described where Python's keywords are declared.
    role: str | None = None
    description: str | None = None
    instruction: str | None = None
    server_instructions: bool | None = None
    search: bool | str | None = None
    approve: ImportPath | None = None
    output_key: str | None = None
    output_schema: Document | None = None
    max_retries: int | None = None
    retry_delay_ms: float | None = None
    session_window_size: int | None = None
    max_steps: int | None = None
    max_result_chars: int | None = None
    max_media_bytes: int | None = None

    @staticmethod
    def takes() -> dict[Any, Mapping[str, str]]:
        """Return the limits of `Agent`."""
        from aifei.ai.budget import LimitOptions

        return {LimitOptions: {}}

    def check(self) -> None:
        """Raise if a number or the schema is invalid, or one thing is given in two ways."""
        check_positive(self, "max_retries", "max_steps", "tools_timeout", "max_result_chars")
        if self.instruction and self.instruction_from:
            raise self.error("instruction_from", "does not go with `instruction`")
        if self.output_schema and self.output_type:
            raise self.error("output_type", "does not go with `outputSchema`")
        if self.output_schema:
            with self.blamed():
                Validator(self.output_schema)
