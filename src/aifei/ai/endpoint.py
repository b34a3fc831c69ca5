"""Where a model is, which dialect it speaks, and how to reach it."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit


@dataclass(frozen=True)
class DoerRequest:
    """The HTTP request that a doer answers."""

    url: str
    headers: Mapping[str, str] = field(repr=False)
    json: Any


Doer = Callable[[DoerRequest], Any]
doers: dict[str, Doer] = {}


def register_doer(name: str, doer: Doer) -> None:
    """Name a stand-in for the HTTP layer, for models with `doer=name`.

    It is plain or async, gets a `DoerRequest`, and returns a body or `(status, body)`. A body is JSON data, or the
    text of an event stream.
    """
    doers[name] = doer


class _Dialect(NamedTuple):
    aliases: tuple[str, ...]
    selected_by: str | None  # A pattern for the URL.
    home: str
    key_variables: tuple[str, ...]


_OPENAI = "https://api.openai.com/v1", ("OPENAI_API_KEY",)
_GOOGLE = "https://generativelanguage.googleapis.com/v1beta", ("GOOGLE_API_KEY", "GEMINI_API_KEY")
_DIALECTS = {
    "openai-completions": _Dialect(("openai",), None, *_OPENAI),
    "openai-responses": _Dialect((), r"/responses$", *_OPENAI),
    "anthropic": _Dialect(
        ("claude", "anthropic-messages"), r"/messages$", "https://api.anthropic.com/v1", ("ANTHROPIC_API_KEY",)
    ),
    "gemini": _Dialect(("google",), r":((streamG|g)enerateContent|embedContent|batchEmbedContents)", *_GOOGLE),
    "google-interactions": _Dialect(("gemini-interactions",), r"/interactions$", *_GOOGLE),
    "ollama": _Dialect((), r"/api/(chat|embed)$", "http://localhost:11434/v1", ()),
    "dashscope": _Dialect(
        (),
        r"^dashscope[\w-]*\.aliyuncs\.com/(api/v1/services/|compatible-mode/)",
        "https://dashscope.aliyuncs.com/compatible-mode/v1",
        ("DASHSCOPE_API_KEY",),
    ),
}
GOOGLE_DIALECTS = ("gemini", "google-interactions")
CHAT_COMPLETIONS = ("openai-completions", "ollama", "dashscope")
_BY_NAME = {alias: name for name, dialect in _DIALECTS.items() for alias in (name, *dialect.aliases)}
# Services that speak OpenAI's dialects, each with its own departures: pydantic-ai's name for one, and its domains.
_SERVICES = {
    "alibaba": ("aliyuncs.com",),
    "cerebras": ("cerebras.ai",),
    "deepseek": ("deepseek.com",),
    "fireworks": ("fireworks.ai",),
    "litellm": (),
    "mistral": ("mistral.ai",),
    "moonshotai": ("moonshot.ai", "moonshot.cn"),
    "nebius": ("nebius.com",),
    "ollama": ("ollama.com",),
    "openrouter": ("openrouter.ai",),
    "sambanova": ("sambanova.ai",),
    "together": ("together.xyz",),
    "vllm": (),
    "zai": ("z.ai", "bigmodel.cn"),
}
_SERVICE_ALIASES = {"dashscope": "alibaba", "moonshot": "moonshotai", "zhipu": "zai"}
_OPERATION = re.compile(r"/(chat/completions|responses|embeddings|messages|interactions|models(/[^:]+:\w+)?)$")


def _dialect(standard: str | None, provider: str | None, location: str | None) -> str:
    provider = (provider or "").lower()
    named, chosen = _BY_NAME.get(provider), _BY_NAME.get((standard or "").lower())
    if standard and not chosen:
        raise ValueError(f"Unknown standard {standard!r}. The known ones are: {', '.join(_BY_NAME)}.")
    if provider and location is None:  # One provider's key and prompts must not go to another's host.
        if not named:
            raise ValueError(f"The provider {provider!r} needs an API URL. These need none: {', '.join(_BY_NAME)}.")
        if chosen and _DIALECTS[chosen].home != _DIALECTS[named].home:
            raise ValueError(f"The provider {provider!r} needs an API URL to be asked in the standard {standard!r}.")
    if chosen:
        return chosen
    found = next((n for n, d in _DIALECTS.items() if d.selected_by and re.search(d.selected_by, location or "")), None)
    # "openai" and "google" each name a vendor with two dialects, and then the URL says which.
    if named is None or (found and provider in ("openai", "google") and _DIALECTS[found].home == _DIALECTS[named].home):
        return found or "openai-completions"
    return named


def _base_path(dialect: str, path: str) -> str:
    """The path up to the API's version, from a base URL or a whole endpoint."""
    if dialect == "ollama":
        path = re.sub(r"/api(/chat|/embed|/embeddings|/generate)?$", "/v1", path)
    elif dialect == "dashscope":
        path = re.sub(r"/api/v1(/services/.*)?$", "/compatible-mode/v1", path)
    if _OPERATION.search(path):
        return _OPERATION.sub("", path)
    versioned = re.search(r"/v\d\w*$", path) or (path and dialect.startswith("openai"))
    return path if versioned else path + urlsplit(_DIALECTS[dialect].home).path


def _service(dialect: str, provider: str | None, host: str) -> str | None:
    for given in (provider or "").lower(), dialect:
        if (name := _SERVICE_ALIASES.get(given, given)) in _SERVICES:
            return name
    return next((n for n, domains in _SERVICES.items() if any(f".{host}".endswith(f".{d}") for d in domains)), None)


class Endpoint:
    """A model server's address, dialect and key. Raises ValueError if the settings do not say where it is."""

    def __init__(
        self, api_url: str | None, standard: str | None, provider: str | None, api_key: str | None = None
    ) -> None:
        url = urlsplit((api_url or "").strip())
        if api_url and (url.scheme not in ("http", "https") or not url.hostname):
            raise ValueError("The API URL must start with http:// or https:// and a host.")
        self.dialect = _dialect(standard, provider, f"{url.hostname}{url.path.rstrip('/')}" if api_url else None)
        home = urlsplit(_DIALECTS[self.dialect].home)
        url = url if api_url else home
        self.origin = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
        self.host, self.port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
        self.service = _service(self.dialect, provider, self.host)
        self.base_path = _base_path(self.dialect, url.path.rstrip("/"))
        self.is_vendor = self.origin == f"{home.scheme}://{home.netloc}"
        # Ollama and DashScope are reached through OpenAI's SDK, but they are not OpenAI.
        self.is_sdk_vendor = self.is_vendor and self.dialect not in ("ollama", "dashscope")
        self.query = {key: value for key, value in parse_qsl(url.query) if key != "alt"}  # The SDK adds alt=sse.
        self.login = (unquote(url.username), unquote(url.password or "")) if url.username else None
        self._api_key = (api_key or self.query.pop("key", "")).strip()

    def api_key(self) -> str:
        """The key as given, or else the vendor's usual variable, which is never sent to another host."""
        variables = _DIALECTS[self.dialect].key_variables if self.is_vendor else ()
        return self._api_key or next(filter(None, map(os.environ.get, variables)), "").strip()

    def missing_key(self) -> str | None:
        """The variable to set, if the vendor is sure to refuse us."""
        variables = _DIALECTS[self.dialect].key_variables
        return variables[-1] if variables and self.is_vendor and not self.api_key() else None
