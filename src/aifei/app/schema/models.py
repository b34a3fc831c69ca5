"""The keys of models and agents."""

from aifei.app.imports import ImportPath
from aifei.app.schema.checks import check_headers, check_positive, check_url
from aifei.app.sections import Document, Entry, Section
from aifei.functions import Validator


class ModelConfig(Entry, kw_only=True):
    """What chat and embedding models share."""

    model: str = ""
    api_url: str | None = None
    provider: str | None = None
    standard: str | None = None
    api_key: str | None = None
    description: str | None = None
    user_agent: str | None = None
    proxy: str | None = None
    headers: dict[str, str] | None = None
    timeout: float | None = None
    context_length: int | None = None
    default_auto_tool_call: bool | None = None
    doer: str | None = None
    max_retries: int | None = None
    retry_delay_ms: float | None = None
    extra_body: Document | None = None

    @property
    def may_lack_url(self) -> bool:
        """Whether its provider and standard may point to two vendors. That fails this model alone, when it is used."""
        return bool(self.provider and self.standard and not self.api_url)

    def check(self) -> None:
        """Raise if the model has no name, or a setting cannot be used."""
        if not self.model:
            raise self.error("", "needs `model`, the name that the vendor knows it by")
        check_url(self, "api_url")
        check_headers(self, self.headers)
        check_positive(self, "timeout", "context_length", "max_retries")


class ChatModelConfig(ModelConfig, kw_only=True):
    """An entry of `ai.models`."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop_sequences: list[str] | None = None
    max_tools: int | None = None
    native_output: bool | None = None
    fallback: list[str] | None = None


class EmbeddingModelConfig(ModelConfig, kw_only=True):
    """An entry of `ai.embedding.models`."""

    batch_size: int | None = None
    dimensions: int | None = None


class EmbeddingConfig(Section, kw_only=True):
    """The embedding models, and the one to use when none is named."""

    default: str | None = None
    models: dict[str, EmbeddingModelConfig] = {}


class AgentConfig(Entry, kw_only=True):
    """An entry of `ai.agents`. `description` and `scopes` are for the tool that it becomes when it is exposed."""

    model: str | None = None
    role: str | None = None
    description: str | None = None
    scopes: list[str] = []
    instruction: str | None = None
    instruction_from: ImportPath | None = None
    server_instructions: bool | None = None
    tools: list[str] = []
    functions: list[ImportPath] = []
    talents: list[str] = []
    search: bool | str | None = None
    needs_approval: bool | list[ImportPath] | None = None
    approve: ImportPath | None = None
    output_key: str | None = None
    output_schema: Document | None = None
    output_type: ImportPath | None = None
    max_retries: int | None = None
    retry_delay_ms: float | None = None
    session_window_size: int | None = None
    max_steps: int | None = None
    tools_timeout: float | None = None
    max_result_chars: int | None = None
    max_media_bytes: int | None = None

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
