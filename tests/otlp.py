"""An OTLP receiver, over HTTP and gRPC, that decodes with OpenTelemetry's own message definitions."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from programs import eventually

# Spans leave at once, and not every five seconds.
EAGER = {"OTEL_BSP_SCHEDULE_DELAY": "50"}
CLIENT_SPAN = "00f067aa0ba902b7"


def traceparent(trace: str, is_sampled: bool = True) -> dict[str, str]:
    return {"traceparent": f"00-{trace}-{CLIENT_SPAN}-0{int(is_sampled)}"}


@dataclass
class Span:
    trace: str
    id: str
    parent: str
    service: str
    name: str
    start: int
    end: int
    is_error: bool
    attributes: dict[str, str | int]


class Receiver(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.spans: list[Span] = []
        self.received = b""
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        export = {"Export": grpc.unary_unary_rpc_method_handler(lambda message, _: self.take(message))}
        service = grpc.method_handlers_generic_handler("opentelemetry.proto.collector.trace.v1.TraceService", export)
        self.grpc = grpc.server(ThreadPoolExecutor(1), [service])
        self.http_address = f"127.0.0.1:{self.server_port}"
        self.grpc_address = f"127.0.0.1:{self.grpc.add_insecure_port('127.0.0.1:0')}"
        self.grpc.start()

    def take(self, message: bytes) -> bytes:
        self.received += message
        for batch in ExportTraceServiceRequest.FromString(message).resource_spans:
            [service] = [pair.value.string_value for pair in batch.resource.attributes if pair.key == "service.name"]
            # These definitions come with Envoy's, and have the older name of `scope_spans`. The wire is the same.
            for span in (span for scope in batch.instrumentation_library_spans for span in scope.spans):
                ids = (span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex())
                times = (span.start_time_unix_nano, span.end_time_unix_nano)
                attributes = {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes}
                self.spans.append(Span(*ids, service, span.name, *times, span.status.code == 2, attributes))
        return b""

    def trace(self, trace: str, count: int) -> dict[str, Span]:
        """Waits for `count` spans. Each is listed under the names that lead to it from the client's span."""
        eventually(lambda: sum(span.trace == trace for span in self.spans) >= count)
        spans = {span.id: span for span in self.spans if span.trace == trace}

        def path(span: Span) -> str:
            return span.name if span.parent in ("", CLIENT_SPAN) else f"{path(spans[span.parent])} > {span.name}"

        return {path(span): span for span in spans.values()}

    def __exit__(self, *_: object) -> None:
        self.grpc.stop(None)
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    server: Receiver

    def do_POST(self) -> None:
        assert (self.path, self.headers["content-type"]) == ("/v1/traces", "application/x-protobuf")
        self.server.take(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass
