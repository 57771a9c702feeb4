"""Plays Envoy's part, with gRPC's own client and Envoy's own message definitions."""

import contextlib
import json
import queue

import pytest
import yaml
from envoy.service.ext_proc.v3 import external_processor_pb2 as messages
from envoy.service.ext_proc.v3.external_processor_pb2_grpc import ExternalProcessorStub
from google.protobuf.json_format import MessageToDict
from programs import PATIENCE, Picker, open_channel
from stand_in import IDLE, StandIn


def listed(headers):
    return {"headers": [{"key": key, "raw_value": value.encode()} for key, value in headers.items()]}


class Exchange:
    def __init__(self, channel):
        self.outbox = queue.SimpleQueue()
        self.replies = ExternalProcessorStub(channel).Process(iter(self.outbox.get, None), timeout=PATIENCE)

    def send(self, metadata=None, **event):
        message = messages.ProcessingRequest(**event)
        for namespace, fields in (metadata or {}).items():
            message.metadata_context.filter_metadata[namespace].update(fields)
        self.outbox.put(message)
        return self

    def ask(self, body, path="/v1/completions", headers=None, metadata=None, trailers=False):
        """A `body` of None is a request that has none."""
        head = listed({":path": path, **(headers or {})})
        self.send(metadata, request_headers={"headers": head, "end_of_stream": body is None})
        if body is not None:
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send(request_body={"body": body[:7]})
            self.send(request_body={"body": body[7:], "end_of_stream": not trailers})
        return self.send(request_trailers={}) if trailers else self

    def verdict(self):
        """Reads where the request goes, or why it does not."""
        reply = next(self.replies)
        refusal = reply.immediate_response
        self.status, self.error = refusal.status.code or 200, refusal.body.decode()
        self.common, self.metadata = reply.request_headers.response, MessageToDict(reply.dynamic_metadata)
        self.headers = self.set_by(refusal.headers) | self.set_by(self.common.header_mutation)
        self.destination = self.headers.get("x-gateway-destination-endpoint")
        return self

    def chunks(self, side, size=None):
        """Up to the end of the stream, or to `size` bytes."""
        chunks = []
        while not chunks or not (chunks[-1].end_of_stream or sum(len(chunk.body) for chunk in chunks) == size):
            reply = next(self.replies)
            assert reply.WhichOneof("response") == side
            chunks.append(getattr(reply, side).response.body_mutation.streamed_response)
        return chunks

    def body(self, side):
        return b"".join(chunk.body for chunk in self.chunks(side))

    def respond(self, metadata=None, **headers):
        """Returns the headers that the picker adds."""
        self.send(metadata, response_headers={"headers": listed({":status": "200", **headers})})
        return self.set_by(next(self.replies).response_headers.response.header_mutation)

    @staticmethod
    def set_by(mutation):
        return {option.header.key: option.header.raw_value.decode() for option in mutation.set_headers}


class Rig:
    """A picker, its stand-in workers, and the file that lists them."""

    def __init__(self, stack, binary, folder, config, roles, flags):
        self.workers, self.file, self.exchanges = (
            [stack.enter_context(StandIn(metrics=IDLE)) for _ in roles],
            folder / "pods",
            [],
        )
        self.addresses = [worker.address for worker in self.workers]
        self.list(dict(enumerate(roles)))
        flags = [f"--endpoints-file={self.file}", "--secure-serving=false", *flags]
        if config:
            flags.append(f"--config-text=apiVersion: llm-d.ai/v1\nkind: EndpointPickerConfig\n{config}")
        self.replica = lambda: Picker(binary, *flags)
        self.picker = stack.enter_context(self.replica())
        self.channel = stack.enter_context(open_channel(self.picker.address))
        stack.callback(lambda: [exchange.outbox.put(None) for exchange in self.exchanges])

    def list(self, roles):
        def entry(number, role):
            port, labels = str(self.workers[number].server_port), {"llm-d.ai/role": role}
            return {"name": f"pod-{number}", "address": "127.0.0.1", "port": port, "labels": labels}

        self.file.write_text(yaml.safe_dump({"endpoints": [entry(*pair) for pair in roles.items()]}))

    def ask(self, *arguments, channel=None, **options):
        self.exchanges.append(Exchange(channel or self.channel))
        return self.exchanges[-1].ask(*arguments, **options)

    def start(self):
        """A request whose body is still to come."""
        self.exchanges.append(Exchange(self.channel))
        return self.exchanges[-1].send(request_headers={"headers": listed({":path": "/v1/completions"})})

    def route(self, *arguments, **options):
        """The verdict on a request that ends at once."""
        exchange = self.ask(*arguments, **options).verdict()
        exchange.outbox.put(None)
        list(exchange.replies)
        return exchange


@pytest.fixture
def rig(binary, tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda config=None, roles=("decode",), flags=(): Rig(stack, binary, tmp_path, config, roles, flags)
