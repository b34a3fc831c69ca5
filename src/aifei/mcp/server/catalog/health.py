"""Whether an upstream answers, as one worker has last seen it."""

import datetime
from collections.abc import Iterable

_LONGEST_ERROR = 1000


class Health:
    """The state of one upstream. It counts as up until a request to it has failed."""

    def __init__(self) -> None:
        self.is_up = True
        self.last_error: str | None = None  # It stays after a recovery. It is for operators, and not for callers.
        self.last_error_at: datetime.datetime | None = None

    def note_error(self, error: object) -> None:
        """Keep an error that does not show that the upstream is down, such as one slow call."""
        from ....redaction import without_link_secrets

        self.last_error = without_link_secrets(str(error))[:_LONGEST_ERROR]
        self.last_error_at = datetime.datetime.now(datetime.UTC)

    def failed(self, error: object) -> bool:
        """Take note that the upstream cannot be reached. Return whether this begins an outage."""
        self.note_error(error)
        was_up, self.is_up = self.is_up, False
        return was_up

    def answered(self) -> bool:
        """Take note that the upstream has answered. Return whether this ends an outage."""
        was_up, self.is_up = self.is_up, True
        return not was_up


def health_by_name(upstreams: Iterable[tuple[str | None, Health]]) -> dict[str, Health]:
    """Return one health for each name but None. Mounts may share a name, which is then down if any of them is."""
    found: dict[str, Health] = {}
    for name, health in upstreams:
        if name is not None and (name not in found or not health.is_up):
            found[name] = health
    return found
