"""HTTP requests of one caller to one server: credentials, cookies, redirects, and failures as our own errors."""

import contextlib
from collections.abc import AsyncGenerator, Mapping
from urllib.parse import urljoin, urlsplit

from .... import wire
from ....concurrency.room import wait_for_room
from ....redaction import Secrets, credentials_among, credentials_in_own_header
from ....web import BodyTooLarge, Cookies, HttpClient, HttpError, Post, Response
from ...protocol import messages
from ...protocol.errors import RpcError, TransportError, explained
from ...protocol.framing import EventReader, too_large
from ..address import Address, Credentials, Pairs, lasting, lowered
from ..call import Call, CredentialsChanged
from . import lenience

_MOST_REDIRECTS = 5
_MOST_PREPARED = 256


class HttpPeer:
    """One HTTP server as one caller sees it. Once `bound` is set, nothing is sent under another identity."""

    def __init__(
        self, address: Address, credentials: Credentials, http: HttpClient, limit: int, secrets: Secrets | None
    ) -> None:
        self.address, self.credentials, self.limit = address, credentials, limit
        self.secrets = secrets  # For a gateway, this gets each credential that is sent.
        self.url = address.url
        self.bound = self.closed = False
        # For each tool, the POST that repeats its last call, if that had only the client's fixed headers.
        self.prepared: dict[str | None, Post] = {}
        self._http, self._cookies = http, Cookies()
        given = lasting(credentials.given) if address.has_function else credentials.given
        self._lasting = given, lasting(credentials.own)  # These go with a request that brings none itself.

    async def send(
        self,
        method: str,
        headers: dict[str, str],
        data: bytes | None,
        call: Call | None,
        url: str | None = None,
        *,
        prepare: str | None = None,
    ) -> Response:
        """Make a request. It follows redirects within the origin, and answers a challenge with `auth`.

        If the request needed neither, `prepare` names the tool for which it is kept in `prepared`.
        """
        address, target, challenges, redirects, permanent = self.address, url or self.url, 0, 0, url is None
        caller = call and call.credentials
        given, own = (caller.given, caller.own) if caller else self._lasting
        auth = None if "authorization" in own else address.auth
        awaited = call is not None and not call.background
        while True:
            signed = proof = await self._prove(awaited, challenges > 0) if auth else {}
            if auth:
                signed = lowered(sign(method, target, proof) if (sign := getattr(auth, "sign", None)) else proof)
                if self.secrets is not None:  # What a login gives is a credential under any name.
                    self.secrets.add(it for header in proof.items() for it in credentials_in_own_header(*header, ()))
            sent = {**given, **signed, **own, **headers} if given or signed or own else headers
            self._before_sending(data, sent, (*given.items(), *signed.items(), *own.items()))
            try:
                response = await self._http.send(
                    method, target, sent, data, cookies=self._cookies, new_connection=bool(call and call.turned_away)
                )
            except HttpError as error:
                raise transport_error(error) from None
            if auth and (observe := getattr(auth, "observe", None)):
                observe(target, response.headers)
            if (status := response.status) < 300:
                if prepare and not (auth or redirects or self.closed) and len(self.prepared) < _MOST_PREPARED:
                    self.prepared[prepare] = self._http.prepare_post(target, sent, cookies=self._cookies)
                return response
            location = response.headers.get("location") if status in (307, 308) else None
            if location and redirects < _MOST_REDIRECTS and (moved := own_url(target, location)):
                response.close()
                target, redirects, permanent = moved, redirects + 1, permanent and status == 308
                self.url = moved if permanent else self.url
                self.prepared.clear()
            elif status in (401, 403) and auth and call and awaited:  # A login needs a caller who is waiting.
                challenge, refusal = response.header("www-authenticate"), await self.refusal(response)
                with call.paused():
                    if not await auth.challenged(address.url, status, challenge, proof, challenges):
                        raise refusal
                challenges += 1
            else:
                return response

    def _before_sending(self, data: bytes | None, sent: Mapping[str, str], callers: Pairs) -> None:
        """Note and trace a request. `callers` are those of its headers that do not come from the protocol."""
        if self.closed:
            raise TransportError("The connection was closed.")
        if self.secrets is not None and callers:
            self.secrets.add(credentials_among(callers))
        if data and wire.enabled():
            wire.trace("sent", self.address, data, sent)

    def close(self) -> None:
        """Refuse further requests."""
        self.closed = True
        self.prepared.clear()

    async def _prove(self, awaited: bool, challenged: bool) -> Mapping[str, str]:
        """Return the newest headers of `auth` that belong to this caller."""
        known = self.credentials
        try:
            proof, identity = await self.address.prove(known.own)
        except Exception:
            if awaited:
                raise
            return known.proof  # In the background, an `auth` that looks for the current user finds none.
        if identity != known.key.identity:
            if self.bound and challenged:
                raise CredentialsChanged(f"The login for {self.address} keeps changing.", status=401)
            if self.bound:
                return known.proof
            self._cookies = Cookies()
        elif proof == known.proof:
            return proof
        self.credentials = known._replace(key=known.key._replace(identity=identity), proof=proof)
        return proof

    async def body(self, response: Response) -> bytes:
        """Read a whole response, up to the limit."""
        try:
            return await response.read(self.limit)
        except BodyTooLarge:
            raise too_large(self.limit) from None
        except HttpError as error:
            raise transport_error(error) from None

    async def events(self, response: Response, reader: EventReader) -> AsyncGenerator[list[tuple[bytes, bytes]]]:
        """Yield the events of each chunk."""
        unfinished = 0
        try:
            while chunk := await response.chunk():
                yield (events := reader.feed(chunk))
                unfinished = 0 if events else unfinished + len(chunk)
                await wait_for_room(unfinished)
        except HttpError as error:
            raise transport_error(error) from None

    async def refusal(self, response: Response, body: bytes | None = None) -> TransportError:
        """Return the error for a response that is not what the protocol has there."""
        status = response.status
        if body is None:
            body = b""
            with response, contextlib.suppress(HttpError):
                body = await response.chunk()
        if self.secrets:
            body = self.secrets.in_text(body.decode(errors="replace")).encode()
        text = " ".join("".join(c if c.isprintable() else " " for c in _reason_in(body)).split())
        if "location" in response.headers:
            text = f"it redirects to {response.headers['location'].partition('?')[0]!r}, which is not followed"
        kind = f" with {response.media_type or 'no content type'}" if status < 300 else ""
        via = f" through the proxy {response.proxy}" if response.proxy else ""
        message = f"{self.address} answered HTTP {status}{kind}{via}: {text or response.reason}"
        return TransportError(message, maybe_executed=not 300 <= status < 500, status=status)


def own_url(base: str, reference: str) -> str | None:
    """Resolve a URL that the server named. Return None if it is on another origin, where no credentials may go."""
    try:
        ours, named = urlsplit(base), urlsplit(urljoin(base, reference.strip()))
        usual = 443 if ours.scheme == "https" else 80
        # A server behind a proxy that ends TLS often calls itself http://. The request then stays on https://.
        same_scheme = named.scheme == ours.scheme or (ours.scheme, named.scheme) == ("https", "http")
        if not same_scheme or (named.hostname, named.port or usual) != (ours.hostname, ours.port or usual):
            return None
    except ValueError:
        return None
    return named._replace(scheme=ours.scheme, netloc=ours.netloc).geturl()


def _reason_in(body: bytes) -> str:
    """Return the message and the data of a JSON-RPC error, or else the start of the body."""
    with contextlib.suppress(messages.BadMessage):
        if (decoded := lenience.decode(body)) and (error := decoded[0].error) and error.message:
            return explained(RpcError(error.code, error.message[:300], error.data))
    return body[:300].decode(errors="replace")


def transport_error(error: HttpError) -> TransportError:
    """Return a failure of HTTP as the client's own error."""
    return TransportError(str(error), maybe_executed=error.sent)
