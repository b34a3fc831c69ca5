"""The call that the present code runs for, where calls are recorded or traced."""

import contextvars

# The list has the call's id until the call ends, because a task that it has started may outlive it.
running: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("call", default=None)


def running_call_id() -> str | None:
    """Return the id of the call that this code runs for, if calls are being recorded or traced."""
    return next(iter(running.get() or ()), None)


def with_call_id(text: str, call_id: str) -> str:
    """Return a message that names a call."""
    return f"{text} (call id {call_id})"
