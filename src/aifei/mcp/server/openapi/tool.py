"""One operation as an entry of the catalog."""

import asyncio
import re

import msgspec

from ....functions import ArgumentError
from ....redaction import credentials_among
from ...protocol import types
from ...protocol.errors import ToolError
from ...protocol.reasons import CallError, Reason, reason_of
from ..catalog.entry import Entry
from ..catalog.results import tool_result
from ..context import Context
from ..core.exchange import Exchange, Result
from .answers import to_result
from .arguments import Arguments, Draft
from .bodies import is_json
from .credentials import Requirements, Signer
from .document import as_text, is_true
from .nulls import notes_on
from .operations import Operation
from .outages import Outages, as_shown_to
from .schemas import shortened
from .sending import SAFE_METHODS, Sender, follow
from .styles import TOKEN, escape

LONGEST_DESCRIPTION = 2000
LONGEST_WAIT = 300  # The seconds after which a call ends, unless a `timeout` applies to it.

_READS = types.ToolAnnotations(read_only_hint=True)
_REPLACES = types.ToolAnnotations(read_only_hint=False, destructive_hint=True, idempotent_hint=True)
# A POST may cancel an order as well as create one, so nothing is promised of it.
_WRITES = types.ToolAnnotations(read_only_hint=False)
_HINTS = dict.fromkeys(SAFE_METHODS, _READS) | {"PUT": _REPLACES, "DELETE": _REPLACES}


def _words(operation: Operation) -> str:
    summary, details = as_text(operation.fields.get("summary")), as_text(operation.fields.get("description"))
    text = details if details.lower().startswith(summary.lower()) else f"{summary}\n\n{details}".strip()
    deprecated = "Deprecated. " if is_true(operation.fields.get("deprecated")) else ""
    return shortened(deprecated + (text or operation.label), LONGEST_DESCRIPTION)


def _accept(operation: Operation) -> str:
    """Ask for JSON where the operation has it. Strict APIs compare the header with one type, so it is no list."""
    kinds = [kind for kind in operation.answer_types() if is_json(kind) and re.fullmatch("[ -~]+", kind)]
    return "application/json" if "application/json" in kinds else next(iter(kinds), "*/*")


class OperationTool(Entry):
    """Calls one operation, under `base_url`. It has no output schema, because APIs depart from their documents."""

    listing = types.TOOLS
    sends_body = True
    mirrors = {}  # Its schema never has `x-mcp-header`, so there is no need to search it.

    def __init__(
        self,
        operation: Operation,
        arguments: Arguments,
        base_url: str | None,
        requirements: Requirements,
        signer: Signer,
        sender: Sender,
        outages: Outages,
    ) -> None:
        self.name, self.tags, self._method = operation.name, operation.tags, operation.method
        self._arguments, self._base_url, self._accept = arguments, base_url, _accept(operation)
        self._requirements, self.signer, self._sender = requirements, signer, sender
        self._outages = outages
        self.takes_context = signer.takes_context
        summary = as_text(operation.fields.get("summary"))
        self.description = types.Tool(
            name=self.name,
            title=summary if 0 < len(summary) <= 80 and "\n" not in summary else None,
            description=_words(operation),
            input_schema=arguments.schema,
            annotations=_HINTS.get(self._method, _WRITES),
        )

    def _draft(self, exchange: Exchange) -> Draft:
        draft = self._arguments.draft(msgspec.json.decode(exchange.params.arguments))
        template = self._arguments.template
        if draft.ends_empty and self._sender.has_other(template, draft.path):
            raise ArgumentError(f"The last value of {template} cannot be empty, since that is another path.")
        if "{" in template and not self._sender.reaches(self._method, template, draft.path):
            raise ArgumentError(f"These values would lead to another path than {template}.")
        return draft

    async def run(self, exchange: Exchange, ctx: Context | None) -> Result:
        """Build the request, send it once, and return the answer. Raises `ToolError` if there is none."""
        method, sender = self._method, self._sender
        try:
            draft = self._draft(exchange)
        except (ArgumentError, msgspec.DecodeError) as error:
            raise CallError(f"Invalid arguments for {exchange.params.name}: {error}", Reason.BAD_ARGUMENTS) from None
        if self._base_url is None:
            raise ToolError("The API's document names no server. Whoever runs this server has to give `base_url`.")
        headers = draft.headers
        headers["accept"] = self._accept
        try:
            secrets = await self.signer.sign(draft, self._requirements, exchange.user, ctx)
        except ArgumentError as error:
            raise ToolError(f"The server's credential cannot be used. {error}") from None
        if draft.cookies:
            cookies = [f"{name if TOKEN.fullmatch(name) else escape(name)}={text}" for name, text in draft.cookies]
            headers["cookie"] = "; ".join(filter(None, [headers.get("cookie"), *cookies]))
        address = self._base_url + draft.path
        url = f"{address}?{'&'.join(draft.query)}" if draft.query else address
        limit = asyncio.timeout(None if exchange.deadlines else LONGEST_WAIT)
        if self.signer.login:
            from .logins import LoggedIn

            sender = LoggedIn(sender, self.signer.login, self._base_url, ctx, secrets, limit)
        done = ""  # A caller who is told only of a later failure would send the write again.
        try:
            async with limit:
                answer = await sender.send(method, url, headers, draft.body, exchange.request)
                if answer.status == 303 and method not in SAFE_METHODS:
                    done = f"The {method} was carried out, but its result could not be fetched.\n"
                if 300 < answer.status < 309:
                    answer = await follow(sender, answer, method, url, headers, exchange.request)
        except TimeoutError:
            text = f"The API did not answer in {LONGEST_WAIT} s. It may have acted all the same."
            raise self._outages.failed(text, Reason.UPSTREAM_TIMEOUT) from None
        except ToolError as error:
            reason = self._outages.failed(f"{done}{error}", reason_of(error)).reason
            raise CallError(done + as_shown_to(exchange.user, error), reason) from None
        reason = self._outages.answered(answer.status)
        result = to_result(answer, method, address, [*secrets, *credentials_among([("", self._base_url)])])
        result.content += notes_on(draft.left_out)
        if result.is_error:
            exchange.record.reason = reason
            if done:
                raise ToolError(done + result.text)
        return tool_result(result, exchange.version)
