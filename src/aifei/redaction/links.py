"""Keeping the secret parts of links out of logs and status pages."""

import re


def without_link_secrets(text: str) -> str:
    """Return text whose URLs lack their password, query and fragment. Those may hold a key, or log somebody in."""
    return re.sub(r"://(?:[^\s/?#]*@)?([^\s?#]*)(?:[?#]\S*)?", r"://\1", text)
