"""Judging again whether a user may keep their connection to an upstream."""

from ...protocol.errors import RpcError, ToolError
from ..core.exchange import CallState, Exchange
from ..core.identity import User
from ..core.rights import UserNow, Withdrawn
from ..core.session import NoChannel
from .connection import Connection
from .isolation import Isolation
from .source import MountedSource


async def review_connection(
    source: MountedSource, isolation: Isolation, user_now: UserNow, connection: Connection
) -> None:
    """Close a user's own connection if their right to it has ended. One that others share only forgets them."""
    if not await _may_keep(source, isolation, user_now, connection):
        connection.owner.forget()
        isolation.pool.drop(connection)


async def _may_keep(source: MountedSource, isolation: Isolation, user_now: UserNow, connection: Connection) -> bool:
    if (sender := connection.owner.sender) is None:
        return True
    before, request = sender
    try:
        user = await user_now(before, request)
    except Withdrawn as refusal:
        # A session that holds no credential waits for its user's next token. Their streams have ended meanwhile.
        is_in_use = connection.busy or sender is not connection.owner.sender
        return refusal.expired and (is_in_use or not connection.credentials)
    if sender is not connection.owner.sender:  # A later request has been admitted meanwhile.
        return True
    if not source.is_open_to(user, connection.offer):
        return False
    if user != before and connection.credentials:
        exchange = Exchange.on_behalf_of(CallState(None, "tools/list", NoChannel(None), user, request))
        try:
            if await isolation.credentials_of(exchange) != connection.credentials:
                return connection.busy and user is not None and before is not None and _is_renewal(before, user)
        except (ToolError, RpcError):
            return False
    return True


def _is_renewal(before: User, now: User) -> bool:
    """Tell whether a user only has a newer token, so that a running call may finish with the older credential."""
    return before.claims.get("exp") != now.claims.get("exp")
