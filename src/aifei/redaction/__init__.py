"""Keeping secrets out of text and JSON: which values are credentials, and how they and users' patterns are blanked."""

from .blanking import BLANK, Blanker
from .credentials import (
    SHORTEST,
    FilledText,
    credentials_among,
    credentials_filled_into,
    credentials_in_command,
    credentials_in_own_header,
    credentials_of_user_in,
    is_credential_name,
    looked_up,
    note_file,
    note_lookup,
)
from .links import without_link_secrets
from .secrets import Secrets

__all__ = [
    "BLANK",
    "SHORTEST",
    "Blanker",
    "FilledText",
    "Secrets",
    "credentials_among",
    "credentials_filled_into",
    "credentials_in_command",
    "credentials_in_own_header",
    "credentials_of_user_in",
    "is_credential_name",
    "looked_up",
    "note_file",
    "note_lookup",
    "without_link_secrets",
]
