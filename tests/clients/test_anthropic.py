import anthropic
import pytest
from anthropic.types import Message

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0}


@pytest.fixture
def client(url):
    return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_messages_stream_what_they_return_whole(client, model):
    request = {"model": model, "messages": QUESTION, "max_tokens": 12, "extra_body": GREEDY}
    whole = client.messages.create(**request)
    assert (whole.content[0].text, whole.stop_reason) == ("The capital of France is Paris.", "end_turn")
    # The client skips validation, so a missing field would go unseen.
    Message.model_validate(whole.to_dict())

    with client.messages.stream(**request) as stream:
        text = "".join(stream.text_stream)
        final = stream.get_final_message()
    assert text == final.content[0].text == whole.content[0].text
    assert (final.stop_reason, final.usage.output_tokens) == (whole.stop_reason, whole.usage.output_tokens)
    assert prompt_tokens(final.usage) == prompt_tokens(whole.usage)
    assert final.usage.cache_read_input_tokens == (prompt_tokens(whole.usage) - 1) // 16 * 16


def test_a_final_assistant_message_is_continued_up_to_a_stop_sequence(client, model):
    messages = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    reply = client.messages.create(
        model=model, messages=messages, max_tokens=8, stop_sequences=["."], extra_body=GREEDY
    )
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" Paris", "stop_sequence", ".")


def test_counted_tokens_are_those_of_the_prompt(client, model):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    request = {"model": model, "system": system, "messages": QUESTION}
    reply = client.messages.create(**request, max_tokens=1, extra_body=GREEDY)
    assert reply.stop_reason == "max_tokens"
    assert client.messages.count_tokens(**request).input_tokens == prompt_tokens(reply.usage)


def test_errors_become_the_clients_exceptions(client, model):
    with pytest.raises(anthropic.NotFoundError, match="does not exist") as caught:
        client.messages.create(model="other", messages=QUESTION, max_tokens=1)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "not_found_error")
    with pytest.raises(anthropic.BadRequestError, match="max_tokens"):
        client.messages.create(model=model, messages=QUESTION, max_tokens=-1, stream=True)


def test_a_request_for_no_tokens_warms_the_cache(client, model):
    request = {"model": model, "messages": QUESTION, "extra_body": {"cache_salt": "warming"}}
    warming = client.messages.create(**request, max_tokens=0)
    assert (warming.content, warming.stop_reason, warming.usage.cache_read_input_tokens) == ([], "max_tokens", 0)
    assert client.messages.create(**request, max_tokens=1).usage.cache_read_input_tokens == 32
