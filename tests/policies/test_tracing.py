"""Spans of OpenTelemetry."""

import json

from tests.client.test_blocking import python


def test_spans_join_up_across_the_wire():
    code = """
        import json, threading
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from aifei.mcp import Context, Server, SyncClient
        from tests.support import free_port, wait_for_port

        server, port = Server(), free_port()
        @server.tool
        def meta(ctx: Context):
            with trace.get_tracer("app").start_as_current_span("work"):
                return "traceparent" in ctx.meta
        threading.Thread(target=server.run_http, kwargs={"port": port}, daemon=True).start()
        wait_for_port(port)
        with SyncClient.http(f"http://127.0.0.1:{port}/mcp") as client:
            before = client.call_tool("meta").text
            provider, exporter = TracerProvider(), InMemorySpanExporter()
            provider.add_span_processor(SimpleSpanProcessor(exporter))
            trace.set_tracer_provider(provider)
            with trace.get_tracer("app").start_as_current_span("outer"):
                after = client.call_tool("meta").text
        spans = exporter.get_finished_spans()
        joined = [a.parent.span_id == b.context.span_id for a, b in zip(spans, spans[1:])]
        print(json.dumps([before, after, [[span.name, span.kind.name] for span in spans], joined]))
    """
    with python(code) as process:
        before, after, spans, joined = json.loads(process.communicate(timeout=60)[0])
    assert (before, after, joined) == ("false", "true", [True] * 3)
    assert spans == [
        ["work", "INTERNAL"],
        ["tools/call meta", "SERVER"],
        ["tools/call meta", "CLIENT"],
        ["outer", "INTERNAL"],
    ]
