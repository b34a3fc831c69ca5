"""The HTTP client that MCP, OAuth and APIs share. No other package imports the library behind it."""

from yarl import URL

from .client import Guard, HttpClient, Post
from .cookies import Cookies
from .errors import BodyTooLarge, HttpError, HttpTimeout
from .listener import answering_queries
from .proxies import proxy_for
from .response import Reply, Response

__all__ = [
    "URL",
    "BodyTooLarge",
    "Cookies",
    "Guard",
    "HttpClient",
    "HttpError",
    "HttpTimeout",
    "Post",
    "Reply",
    "Response",
    "answering_queries",
    "proxy_for",
]
