import openai
import pytest
from openai.types.responses import Response

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def test_models(client, model):
    assert [entry.id for entry in client.models.list()] == [model]


def test_chat_streams_what_it_returns_whole(client, model):
    request = {"model": model, "messages": QUESTION, "temperature": 0, "max_completion_tokens": 10}
    whole = client.chat.completions.create(**request)
    assert "Paris" in whole.choices[0].message.content

    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == (whole.usage.prompt_tokens - 1) // 16 * 16


def test_chat_samples_repeat_with_a_seed(client, model):
    request = {"model": model, "messages": QUESTION, "n": 4, "seed": 7, "max_tokens": 4, "temperature": 1.5}
    first, second = (client.chat.completions.create(**request, logprobs=True, top_logprobs=3) for _ in range(2))
    assert first.choices == second.choices
    assert [choice.index for choice in first.choices] == [0, 1, 2, 3]
    assert len(first.choices[0].logprobs.content[0].top_logprobs) == 3


def test_completions_take_a_batch_and_stop_strings(client, model):
    prompts = ["1, 2, 3, 4,", "The capital of France is"]
    reply = client.completions.create(model=model, prompt=prompts, temperature=0, max_tokens=8, stop=[",", "."])
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [(" 5", "stop"), (" Paris", "stop")]

    stream = client.completions.create(model=model, prompt=prompts[1], temperature=0, stop=".", stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == " Paris"


def test_responses_stream_what_they_return_whole(client, model):
    request = {"model": model, "input": QUESTION, "temperature": 0, "max_output_tokens": 12}
    whole = client.responses.create(**request)
    assert (whole.status, whole.output_text) == ("completed", "The capital of France is Paris.")
    # The client skips validation, so a missing field would go unseen.
    Response.model_validate(whole.to_dict())

    with client.responses.stream(**request) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        final = stream.get_final_response()
    assert "".join(deltas) == final.output_text == whole.output_text
    assert final.usage.total_tokens == whole.usage.total_tokens
    assert final.usage.input_tokens_details.cached_tokens == (whole.usage.input_tokens - 1) // 16 * 16


def test_a_response_is_incomplete_at_its_limit(client, model):
    request = {"model": model, "input": "Hi", "instructions": "Be brief.", "max_output_tokens": 2}
    events = list(client.responses.create(**request, stream=True, extra_body={"ignore_eos": True}))
    for event in events:
        type(event).model_validate(event.to_dict())
    response = events[-1].response
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.usage.output_tokens == 2


def test_a_responses_output_is_input_to_the_next(client, model):
    first = client.responses.create(model=model, input=QUESTION, temperature=0, max_output_tokens=12)
    follow_up = {"role": "user", "content": "And of Spain?"}
    turns = [*QUESTION, *first.output, follow_up]
    second = client.responses.create(model=model, input=turns, temperature=0, max_output_tokens=12)
    assert "Madrid" in second.output_text


def test_a_stored_response_is_followed_read_and_deleted(client, model):
    common = {"model": model, "temperature": 0, "max_output_tokens": 12}
    first = client.responses.create(input=QUESTION, **common)
    second = client.responses.create(input="And of Italy?", previous_response_id=first.id, **common)
    assert second.output_text == "The capital of Italy is Rome."
    assert client.responses.retrieve(first.id).output == first.output
    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first.id)


def test_a_custom_tools_call_streams_in_its_namespace(client, model):
    tools = [{"type": "namespace", "name": "desk", "description": "", "tools": [{"type": "custom", "name": "note"}]}]
    request = {"tools": [*tools, {"type": "web_search"}], "tool_choice": {"type": "custom", "name": "note"}}
    # The bias keeps the string from closing, so the call is cut off after many pieces.
    request |= {"temperature": 0, "max_output_tokens": 40, "extra_body": {"logit_bias": {"504": 100}}}
    with client.responses.stream(model=model, input=QUESTION, **request) as stream:
        deltas = [event.delta for event in stream if event.type == "response.custom_tool_call_input.delta"]
        [call] = stream.get_final_response().output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "desk", "note", "".join(deltas))
    assert len(deltas) > 1 and call.status == "incomplete"


def test_errors_become_the_clients_exceptions(client, model):
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        client.chat.completions.create(model="other", messages=QUESTION)
    with pytest.raises(openai.BadRequestError, match="temperature"):
        client.chat.completions.create(model=model, messages=QUESTION, temperature=-1, stream=True)
    with pytest.raises(openai.NotFoundError, match="previous_response_id"):
        client.responses.create(model=model, input="Hi", previous_response_id="resp_1")
