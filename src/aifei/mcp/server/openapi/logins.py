"""Requests to an API with the tokens of an OAuth login: the server's own, or the caller's."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...oauth.errors import OAuthError
from ...protocol.errors import URL_ELICITATION_REQUIRED, RpcError, ToolError
from ..context import Context
from ..core.identity import Request
from ..user_login import UserLogin
from .answers import ApiAnswer
from .sending import SAFE_METHODS, Sender


class LoggedIn:
    """A `Sender` for one call, which adds a token. After a 401, or a 403 that asks for a scope, it tries a newer one.

    `secrets` gets each token that was sent, so that none is shown to the caller. `limit` is the time that the API has,
    which stands still while a person logs in.
    """

    def __init__(
        self, sender: Sender, login: Any, base_url: str, ctx: Context | None, secrets: list[str], limit: asyncio.Timeout
    ) -> None:
        self._sender, self._login, self._url, self._ctx, self._secrets = sender, login, base_url, ctx, secrets
        self._auth, self._limit, self._has_written = login, limit, False
        self.fetch_elsewhere, self.reaches = sender.fetch_elsewhere, sender.reaches
        self.has_other, self.close = sender.has_other, sender.close

    async def send(
        self, method: str, url: str, headers: dict[str, str], body: bytes | None, caller: Request | None
    ) -> ApiAnswer:
        """Send a request. Raises `ToolError`, also if no token can be had."""
        if isinstance(self._auth, UserLogin) and self._ctx:
            with self._paused():
                self._auth = await self._auth.find(self._ctx, True)
            self._url = self._auth.url
        try:
            if not await self._auth.headers(self._url):
                await self._renew(401, "", {})
            unanswered = {401, 403}
            while True:
                sent = await self._auth.headers(self._url)
                self._secrets += [value.rpartition(" ")[2] for value in sent.values()]
                signed = {name.lower(): value for name, value in self._auth.sign(method, url, sent).items()}
                answer = await self._sender.send(method, url, headers | signed, body, caller)
                challenge = answer.headers.get("www-authenticate", "")
                if not (answer.status in unanswered and await self._renew(answer.status, challenge, sent)):
                    break
                unanswered.remove(answer.status)
        except OAuthError as error:
            raise ToolError(f"The API was not called, because its login failed. {error}") from None
        self._has_written |= method not in SAFE_METHODS
        return answer

    async def _renew(self, status: int, challenge: str, sent: Any) -> bool:
        try:
            return bool(await self._auth.challenged(self._url, status, challenge, sent, 0))
        except RpcError as error:
            if error.code != URL_ELICITATION_REQUIRED:
                raise
            # Asking a person may make a stateless caller repeat the whole call, and with it the write.
            return not self._has_written and await self._ask_person(error)

    async def _ask_person(self, error: RpcError) -> bool:
        """Wait for the login that an error asks for. Raises `ToolError` if the person does not log in."""
        if not (isinstance(self._login, UserLogin) and self._login.renew and self._ctx):
            raise error
        with self._paused():
            return await self._login.renew(self._ctx, error)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        clock, deadline = asyncio.get_running_loop().time, self._limit.when()
        began = clock()
        self._limit.reschedule(None)
        try:
            yield
        finally:
            self._limit.reschedule(deadline and deadline + clock() - began)
