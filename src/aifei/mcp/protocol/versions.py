"""The protocol's revisions. Their names are dates, so they compare as text."""

from collections.abc import Sequence

SUPPORTED_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28")
LATEST_VERSION = SUPPORTED_VERSIONS[-1]
FIRST_STATELESS = "2026-07-28"
HANDSHAKE_VERSIONS = tuple(version for version in SUPPORTED_VERSIONS if version < FIRST_STATELESS)
HANDSHAKE_HEADERS = frozenset(version.encode() for version in HANDSHAKE_VERSIONS)  # As HTTP headers have them.
BATCH_VERSION = "2025-03-26"  # the one revision with batches, and the one that HTTP assumes without a header


def negotiate(requested: str | None, supported: Sequence[str] = SUPPORTED_VERSIONS) -> str:
    """The revision to answer with: the one asked for if it is supported, else the newest that is."""
    return requested if requested is not None and requested in supported else max(supported)
