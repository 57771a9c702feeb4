"""A tool loop and a parsed reply through each official client. The test model calls a tool only if forced."""

from typing import Literal

import anthropic
import openai
import pydantic
import pytest

ASK = {"role": "user", "content": "What is the weather in Paris?"}
RESULT = "It is foggy in Paris."
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_capital: bool


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def test_chat(client, model):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}]
    common = {"model": model, "tools": tools, "temperature": 0, "parallel_tool_calls": False}
    with client.chat.completions.stream(messages=[ASK], tool_choice="required", **common) as stream:
        choice = stream.get_final_completion().choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments) == ("tool_calls", {"city": "Paris"})

    turns = [ASK, choice.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    answer = client.chat.completions.create(messages=turns, max_tokens=16, **common)
    assert answer.choices[0].message.content and answer.usage.prompt_tokens_details.cached_tokens > 64


def test_responses(client, model):
    tool = {"type": "function", "name": "weather"}
    common = {"model": model, "tools": [tool | {"parameters": SCHEMA, "strict": True}], "temperature": 0}
    with client.responses.stream(input=[ASK], tool_choice=tool, **common) as stream:
        [call] = stream.get_final_response().output
    assert (call.name, call.parsed_arguments) == ("weather", {"city": "Paris"})

    turns = [ASK, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    assert client.responses.create(input=turns, max_output_tokens=16, **common).output_text


def test_messages(url, model):
    client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
    common = {"model": model, "tools": [{"name": "weather", "input_schema": SCHEMA}], "extra_body": {"temperature": 0}}
    choice = {"type": "tool", "name": "weather"}
    with client.messages.stream(messages=[ASK], tool_choice=choice, max_tokens=64, **common) as stream:
        message = stream.get_final_message()
    [call] = message.content
    assert (message.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Paris"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [ASK, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    assert client.messages.create(messages=turns, max_tokens=16, **common).content[0].text


def test_a_reply_parses_into_its_class(client, model):
    chat = client.chat.completions.parse(model=model, messages=[ASK], response_format=Place, temperature=0)
    response = client.responses.parse(model=model, input=[ASK], text_format=Place, temperature=0)
    assert isinstance(response.output_parsed, Place) and chat.choices[0].message.parsed == response.output_parsed
