"""The stage that runs the user's middleware."""

from collections.abc import Awaitable, Callable

from ...protocol import messages
from ...protocol.errors import ToolError
from ..context import Context, Contexts
from ..core.errors import failure_result
from ..core.exchange import Exchange, Result, replace
from ..core.methods import Handler, Method
from ..core.params import NO_META

CallNext = Callable[[Context], Awaitable[Result]]
"""The second argument of a middleware. It runs the rest of the request, and returns the result in its wire form."""

Middleware = Callable[[Context, CallNext], Awaitable[Result]]


class MiddlewareStage:
    """Runs `functions` around every request, the first one outermost. They share one context."""

    def __init__(self, contexts: Contexts) -> None:
        self.functions: list[Middleware] = []
        self._contexts = contexts

    def __call__(self, method: Method, rest: Handler) -> Handler:
        """Wrap the rest of a method's pipeline."""
        linked: list[Middleware] = []

        async def innermost(ctx: Context) -> Result:
            exchange = ctx._exchange
            if raw := ctx._back.changed_params():
                params = exchange.record.changed_params = method.decode(raw)
                exchange = replace(exchange, raw=raw, params=params, meta=params.meta or NO_META, mirrored=False)
            result: Result = messages.plain(await rest(exchange))
            exchange.record.ran = True
            return result

        chain: CallNext = innermost

        async def run(exchange: Exchange) -> Result:
            nonlocal linked, chain
            if linked != self.functions:
                linked, chain = list(self.functions), innermost
                for function in reversed(linked):
                    chain = _link(function, chain)
            back, context = self._contexts.open(exchange)
            with back:
                return dict(await chain(context))

        return run


def _link(function: Middleware, call_next: CallNext) -> CallNext:
    async def run(ctx: Context) -> Result:
        try:
            return await function(ctx, call_next)
        except ToolError as error:  # Outer middleware sees this just as it would see a tool's own failure.
            result: Result = messages.plain(failure_result(error, ctx._exchange))
            return result

    return run
