"""The old libraries' loggers."""

import logging

_ROOT = "fastmcp"  # Programs configure it by this name.


def get_logger(name: str) -> logging.Logger:
    """Return a logger that writes to standard error from the level INFO, unless it has been configured."""
    if not logging.getLogger(_ROOT).handlers:
        configure_logging(logging.getLogger(_ROOT).level or "INFO")
    return logging.getLogger(name if name.startswith(f"{_ROOT}.") else f"{_ROOT}.{name}")


def configure_logging(level: str | int = "INFO", logger: logging.Logger | None = None, **appearance: object) -> None:
    """Have `logger`, or else those of `get_logger`, write to standard error from this level."""
    logger = logger or logging.getLogger(_ROOT)
    logger.setLevel(level)
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
