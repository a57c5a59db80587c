"""Anthropic's routes, through its own client."""

import json

import anthropic
import jsonschema
import pytest
from serve.samples import FUNCTIONS, WEATHER

import lazulite

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [
    {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
    for f in FUNCTIONS
]


@pytest.fixture(params=["whole", "streamed"])
def create(request, anthropic_client):
    def message(model="tiny", messages=HELLO, max_tokens=200, **fields):
        fields |= {"model": model, "messages": messages, "max_tokens": max_tokens}
        if request.param == "whole":
            return anthropic_client.messages.create(**fields)
        with anthropic_client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return message


def prompt_length(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_message_is_the_librarys_reply(create, anthropic_client, loaded):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    message = create(system=system, max_tokens=8, metadata={"user_id": "me"})
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    assert message.content[0].text == lazulite.generate(*loaded, messages, max_tokens=8)
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 8)
    counted = anthropic_client.messages.count_tokens(model="tiny", system=system, messages=HELLO)
    length = len(loaded[1].apply_chat_template(messages))
    assert counted.input_tokens == prompt_length(message) == length


def test_a_last_message_of_the_assistant_is_continued(create, loaded):
    message = create(messages=[*HELLO, {"role": "assistant", "content": "Well"}], max_tokens=8)
    prompt = loaded[1].apply_chat_template(HELLO) + loaded[1].encode("Well", False)
    assert message.content[0].text == lazulite.generate(*loaded, prompt, max_tokens=8)


def test_thinking_comes_first_and_a_stop_sequence_is_named(create):
    message = create("thinker", stop_sequences=["never", " END"])
    thought, text = message.content
    assert (thought.thinking, text.text) == ("One END two three", "Yes")
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " END")
    assert create("thinker").stop_reason == "end_turn"


def test_a_model_that_does_not_reason_cannot_be_made_to(create):
    assert create("tiny", thinking={"type": "adaptive"}, output_config={"effort": "high"}).content
    for asked in (
        {"thinking": {"type": "enabled", "budget_tokens": 3}},
        {"output_config": {"effort": "low"}},
    ):
        with pytest.raises(anthropic.BadRequestError, match="tiny does not reason"):
            create("tiny", **asked)


def test_thinking_ends_at_its_budget(create):
    message = create("thinker", thinking={"type": "enabled", "budget_tokens": 3})
    thought, text = message.content
    # The script starts anew after tokens that are not its own.
    assert thought.thinking == "One END" and text.text.endswith("Yes END, no")
    assert message.stop_reason == "end_turn"


def test_calls_and_their_results(create, anthropic_client):
    message = create("agent", tools=TOOLS)
    thought, text, *calls = message.content
    assert (thought.thinking, text.text) == ("It may rain.", "Let me look.")
    assert [(c.name, c.input) for c in calls] == [
        ("weather", {"city": "Tromsø", "days": 2}),
        ("now", {}),
    ]
    assert message.stop_reason == "tool_use"

    def length_with(result):
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": result} for c in calls]
        turns = [
            {"role": "assistant", "content": message.content},
            {"role": "user", "content": results},
        ]
        return prompt_length(create("agent", [*HELLO, *turns], tools=TOOLS))

    assert length_with([{"type": "text", "text": "Wet"}]) == length_with("") + 2 * len("Wet")


def test_a_forced_call_and_a_format_fit_their_schemas(create):
    [call] = create(tools=TOOLS, tool_choice={"type": "tool", "name": "weather"}).content
    jsonschema.validate(call.input, WEATHER)
    schema = WEATHER | {"additionalProperties": False}
    [text] = create(output_config={"format": {"type": "json_schema", "schema": schema}}).content
    jsonschema.validate(json.loads(text.text), schema)


def test_errors_have_the_protocols_shape(create, anthropic_client):
    picture = {"type": "image", "source": {"type": "file", "file_id": "1"}}
    for fields, cause in (
        ({"messages": [{"role": "user", "content": [picture]}]}, "'image' is not supported"),
        ({"messages": [{"role": "user", "content": "a" * 3000}]}, "3019 tokens > 2047 maximum"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, r"tools\[0\]"),
        ({"container": "c"}, "container is not supported"),
    ):
        with pytest.raises(anthropic.BadRequestError, match=cause) as caught:
            create(**fields)
        assert caught.value.body["type"] == "error"
        assert caught.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        anthropic_client.models.retrieve("other")
    assert next(iter(anthropic_client.models.list())).id == "tiny"
