"""The options of the policies that limit a call, and of the sources that take them.

A new policy option is one field of `CallOptions`. Entries, overrides, mounts, APIs, the server and their keys in
`app.yml` all get it from there.
"""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Protocol, TypedDict, Unpack, runtime_checkable

from ...functions.requirements import both_rules, check_rules
from ...options import Option, above_zero, declared, read_options
from ..protocol import types
from .limits import check_rate, parse_rate


def _both_rates(earlier: str, later: str) -> str:
    """Return the rates that hold where two are given, with commas between them: the lowest one for each period."""
    lowest: dict[int, tuple[int, str]] = {}
    for rate in f"{earlier},{later}".split(","):
        if parsed := parse_rate(rate):
            most, seconds = parsed
            lowest[seconds] = min(lowest.get(seconds, (most, rate)), (most, rate))
    return ",".join(lowest[seconds][1] for seconds in sorted(lowest, reverse=True))


def as_patterns(given: str | Iterable[str] | None) -> list[str]:
    """Return the value of `redact` as a list. One string is one pattern."""
    return [given] if isinstance(given, str) else list(given or ())


def _all_patterns(earlier: Collection[str], later: Collection[str]) -> list[str]:
    return as_patterns(earlier) + as_patterns(later)


def _check_patterns(given: Collection[str]) -> str | None:
    for pattern in as_patterns(given):
        from ...redaction.patterns import problem_with

        if problem := problem_with(pattern) if isinstance(pattern, str) else "it is not text":
            return f"cannot use the pattern {pattern!r}: {problem}"
    return None


def strictest_approval(earlier: bool | str, later: bool | str) -> bool | str:
    """Return the value of `approve` under which both of these hold."""
    scopes = {scope for given in (earlier, later) if isinstance(given, str) for scope in given.split()}
    return " ".join(sorted(scopes)) or earlier or later


def _check_approval(approve: bool | str) -> str | None:
    return "must be true, false or a scope's name" if isinstance(approve, str) and not approve.strip() else None


class CallOptions(TypedDict, total=False):
    """The limits on calls. On a source or a server, `max_concurrency` and `rate_limit` count all its calls together.

    A prompt's or a resource's limits also hold for its completion and for `skills/get`. Completions are counted apart
    from calls, so that typing does not use those up.

    An answer for a mounted client goes on at once, even if `max_concurrency` has no place for it. No further call then
    starts until the count is below the limit again.
    """

    timeout: Annotated[
        float | None,
        Option(
            "Seconds after which a call is ended. The wait for a free place counts, and that for a person's answer"
            " does not. An entry's own replaces the server's.",
            check=above_zero,
            merge=min,
        ),
    ]
    max_concurrency: Annotated[
        int | None,
        Option(
            "How many calls run at once. The others wait, and users take turns. A call frees its place while it"
            " waits for an answer, and then waits for a place again.",
            check=above_zero,
            merge=min,
        ),
    ]
    rate_limit: Annotated[
        str | None,
        Option(
            "Each user's calls in a second, minute, hour or day of the clock, such as `10/minute` or `100/5 minutes`.",
            check=check_rate,
            merge=_both_rates,
        ),
    ]
    redact: Annotated[
        Collection[str],
        Option(
            "[Patterns](secrets.md#patterns), in RE2's syntax, to blank in all that a call sends back.",
            check=_check_patterns,
            merge=_all_patterns,
            guards=True,
        ),
    ]
    approve: Annotated[
        bool | str | None,
        Option(
            "Who has to [approve](approvals.md) each call: True for the caller, or someone else's scope.",
            check=_check_approval,
            merge=strictest_approval,
            guards=True,
        ),
    ]


class ToolSettings(CallOptions, total=False):
    """The options of one tool that go into `Entry.settings`, where policies read them."""

    pinned: Annotated[bool | None, Option("On a server with search, list it all the same.")]


def as_words(given: str | Iterable[str]) -> frozenset[str]:
    """Return scopes or tags as a set. One string is split at spaces."""
    return frozenset(given.split() if isinstance(given, str) else given)


def _all_words(earlier: Collection[str], later: Collection[str]) -> frozenset[str]:
    return as_words(earlier) | as_words(later)


def _all_keys(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    return {**earlier, **later}


class AccessOptions(TypedDict, total=False):
    """Who may see and use something."""

    scopes: Annotated[
        Collection[str],
        Option(
            "What a user must have to see and to use it. A caller who is no user has none.",
            merge=_all_words,
            guards=True,
        ),
    ]
    tags: Annotated[
        Collection[str],
        Option("Words for `visible`, search and selectors.", merge=_all_words),
    ]


def _check_body(body: Mapping[str, Any]) -> str | None:
    is_valid = body and all("/" in kind and isinstance(schema, dict) for kind, schema in body.items())
    return None if is_valid else 'must map a media type to a schema, such as {"application/json": {"type": "object"}}'


class OverrideOptions(ToolSettings, AccessOptions, total=False):
    """The keywords of `Override`. Scopes and tags are added to those that the tool has."""

    name: Annotated[str | None, Option("A new name. The source's prefix goes in front of it.")]
    title: Annotated[str | None, Option("A name for people to read.")]
    description: Annotated[str | None, Option("What a model is told about the tool.")]
    fixed: Annotated[
        Mapping[str, Any],
        Option(
            "Sets arguments. They are not listed, and a call that gives one is refused. A function of the `User`"
            " gives the caller's own value, as `${user.id}` and `${user.claims.NAME}` do in `app.yml`. A caller who"
            " has none is refused.",
            merge=_all_keys,
            guards=True,
        ),
    ]
    require: Annotated[
        Mapping[str, Any],
        Option(
            "Holds each argument that it names to a JSON Schema, and to the tool's own type. The argument becomes"
            " required, and cannot be null. The refusal states the rule. An unknown keyword is an error.",
            check=check_rules,
            merge=both_rules,
            guards=True,
        ),
    ]
    body: Annotated[
        Mapping[str, Any],
        Option("For an API, a media type and the schema of the body, in place of the document's.", check=_check_body),
    ]
    annotations: Annotated[types.ToolAnnotations | None, Option("Hints for clients, in place of the source's.")]
    meta: Annotated[Mapping[str, Any], Option("Keys to add to the `_meta` of its listing.", merge=_all_keys)]


class Override:
    """Changes the tools that a selector picks. What is left out stays as the source has it.

    `OverrideOptions` describes the keywords, and `options` has those that were given. Raises TypeError for an unknown
    one, and ValueError for an invalid limit.
    """

    def __init__(self, **options: Unpack[OverrideOptions]) -> None:
        self.options = read_options(OverrideOptions, options)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Override) and self.options == other.options

    def __repr__(self) -> str:
        return f"Override({', '.join(f'{name}={value!r}' for name, value in self.options.items())})"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in declared(OverrideOptions):
                raise AttributeError(name)
            return self.options.get(name)


class SourceOptions(CallOptions, AccessOptions, total=False):
    """The options that `Server.mount` and `Server.add_api` both take."""

    prefix: Annotated[
        str,
        Option("Tools and prompts are named `prefix_name`. A name past 64 characters is cut, and ends in a checksum."),
    ]
    name: Annotated[str, Option("Stands for the source in errors, logs, metrics and URIs. By default, the prefix.")]
    allow: Annotated[
        Collection[str] | None,
        Option(
            "What to serve: [selectors](selectors.md) of tools, `resource:URI` and `prompt:NAME`. By default all,"
            " and with `[]` no tool."
        ),
    ]
    deny: Annotated[Collection[str], Option("What to leave out. It wins over `allow`.")]
    tools: Annotated[
        Mapping[str, Override], Option("An [`Override`](selectors.md#overrides) for each selector of tools.")
    ]


class ConnectionOptions(TypedDict, total=False):
    """How a mounted server is reached for each user. A change to one of these needs new connections.

    Each function may be async, and may take the `Context` as a second argument. It returns None, or raises KeyError,
    for a user who has no credential.
    """

    headers: Annotated[
        Callable[..., Any] | None,
        Option("A function from a user to their own headers for the upstream."),
    ]
    env: Annotated[Callable[..., Any] | None, Option("Such a function for the variables of a child process.")]
    auth: Annotated[
        Callable[..., Any] | None,
        Option("Such a function for an `auth=` object, the same one for a user each time."),
    ]
    shared: Annotated[bool, Option("The upstream keeps no state for a user, so one session serves all.")]
    roots: Annotated[
        bool | None,
        Option("Whether callers' roots reach the upstream. By default, a child's session gets none over HTTP."),
    ]


class MountOptions(SourceOptions, ConnectionOptions, total=False):
    """The options of `Server.mount`."""


Secret = str | tuple[str, str] | None
Credential = Secret | Callable[..., Secret | Awaitable[Secret]]
"""A key, a token, or a name and a password. It may also be a function from the calling `User` to one of those."""

Credentials = Mapping[str, Credential] | Callable[..., Mapping[str, Secret] | Awaitable[object] | None]
"""Credentials or headers by name, or a function from the calling `User` to all of them."""


@runtime_checkable
class Auth(Protocol):
    """A login that gets its own tokens, such as `ClientCredentials`."""

    async def headers(self, url: str) -> Mapping[str, str]:
        """Return the headers of the next request."""


class ApiOptions(SourceOptions, total=False):
    """The options of `Server.add_api`."""

    base_url: Annotated[
        str | None,
        Option("Where the API is. It replaces every server of the document, and includes any base path such as `/v1`."),
    ]
    variables: Annotated[
        Mapping[str, str], Option("Values for the variables in the servers' URLs. The others keep their defaults.")
    ]
    headers: Annotated[Credentials, Option("Headers for every request.")]
    auth: Annotated[
        Credentials | Auth,
        Option(
            "Credentials by the name of their security scheme (`credentials` in `app.yml`), or else an OAuth login."
        ),
    ]
    lifespan: Annotated[bool, Option("False if your own code runs the lifespan of a FastAPI app.")]
