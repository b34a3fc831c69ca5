"""The OpenTelemetry tracer. Nothing is imported unless the application has set a tracer provider."""

import sys
from typing import Any

from .version import __version__

TRACE_API = "opentelemetry.trace"
"""While this module has not been imported, there is no tracer."""

_tracer: Any = None


def tracer() -> Any:
    """Return our tracer, or None while the application has set no provider."""
    global _tracer
    if _tracer is None and (trace := sys.modules.get(TRACE_API)) and hasattr(trace, "get_tracer_provider"):
        provider = trace.get_tracer_provider()
        # Libraries import the API without setting it up. A provider can be set only once, so the tracer is kept.
        if type(provider) not in (trace.ProxyTracerProvider, trace.NoOpTracerProvider):
            _tracer = provider.get_tracer("aifei", __version__)
    return _tracer
