"""OpenAI's routes, through its own client."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from generation import tiny
from serve.calling import call
from serve.samples import FUNCTIONS, TOOLS, WEATHER

import lazulite

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = [{"role": "user", "content": "Hello"}]
CALLS = [("weather", {"city": "Tromsø", "days": 2}), ("now", {})]
RESPONSE_TOOLS = [{"type": "function", "strict": False, **function} for function in FUNCTIONS]


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    """A chat completion, which the client may have put together from a stream."""

    def create(model="tiny", messages=HELLO, **fields):
        if request.param == "whole":
            return client.chat.completions.create(model=model, messages=messages, **fields)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
        for chunk in client.chat.completions.create(model=model, messages=messages, **fields):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return create


@pytest.fixture(params=["whole", "streamed"])
def respond(request, client):
    def create(**fields):
        if request.param == "whole":
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as stream:
            events = list(stream)
        response = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        deltas = (event.delta for event in events if event.type == "response.output_text.delta")
        assert "".join(deltas) == response.output_text
        done = [event.item.id for event in events if event.type == "response.output_item.done"]
        assert done == [item.id for item in response.output]
        return response

    return create


def calls_of(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]


def reference_logprobs(tokens):
    logits = tiny.numpy_logits(tiny.CONFIG, tiny.random_weights(tiny.CONFIG), tokens)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def test_a_chat_is_answered_as_the_library_answers_it(chat, loaded):
    ours = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.2, "ignore_eos": True}
    both = {"top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": 0.3, "max_tokens": 12}
    response = chat(n=2, seed=7, temperature=0.8, logit_bias={"70": 3}, extra_body=ours, **both)
    options = {"temp": 0.8, "logit_bias": {70: 3}, **ours, **both}
    expected = [lazulite.generate(*loaded, HELLO, seed=seed, **options) for seed in (7, 8)]
    assert [choice.message.content for choice in response.choices] == expected
    assert [choice.finish_reason for choice in response.choices] == ["length"] * 2
    prompt, usage = len(loaded[1].apply_chat_template(HELLO)), response.usage
    assert (usage.prompt_tokens, usage.total_tokens) == (prompt, prompt + 24)


def test_a_second_turn_reuses_the_first(chat):
    asked = [{"role": "user", "content": f"{id(chat)} " * 20}]
    first = chat(messages=asked, max_tokens=2)
    second = chat(messages=[*asked, first.choices[0].message, *HELLO], max_tokens=2)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1


def test_log_probabilities_are_the_models(chat, loaded):
    entries = chat(max_tokens=3, logprobs=True, top_logprobs=4).choices[0].logprobs.content
    tokens = loaded[1].apply_chat_template(HELLO)
    assert len(entries) == 3
    for entry in entries:
        expected = reference_logprobs(tokens)[-1]
        tokens.append(int(expected.argmax()))
        assert bytes(entry.bytes) == loaded[1].token_bytes(tokens[-1])
        best = [entry.logprob, *(other.logprob for other in entry.top_logprobs)]
        np.testing.assert_allclose(best, np.sort(expected)[[-1, -1, -2, -3, -4]], atol=1e-4)


def test_reasoning_has_its_own_field_and_stop_strings_count_only_in_text(chat):
    response = chat("thinker", stop=" END")
    [choice] = response.choices
    assert (choice.message.reasoning_content, choice.message.content) == (
        "One END two three",
        "Yes",
    )
    assert choice.finish_reason == "stop"
    assert response.usage.completion_tokens_details.reasoning_tokens == 6


def test_parallel_calls_and_their_results(chat, client):
    [choice] = chat("agent", tools=TOOLS).choices
    message = choice.message
    assert (message.reasoning_content, message.content) == ("It may rain.", "Let me look.")
    assert (calls_of(message), choice.finish_reason) == (CALLS, "tool_calls")
    results = [{"role": "tool", "tool_call_id": c.id, "content": "Wet"} for c in message.tool_calls]
    assert results[0] != results[1]
    assert chat("agent", [*HELLO, message, *results], tools=TOOLS).choices[0].message.tool_calls


def test_tool_choice_limits_the_calls(chat):
    assert (
        calls_of(chat("agent", tools=TOOLS, parallel_tool_calls=False).choices[0].message)
        == CALLS[:1]
    )
    [choice] = chat("agent", tools=TOOLS, tool_choice="none").choices
    assert (calls_of(choice.message), choice.finish_reason) == ([], "stop")


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_even_a_random_model_makes_a_valid_call_when_it_must(chat, choice):
    schemas = {function["name"]: function["parameters"] for function in FUNCTIONS}
    fields = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    for answer in chat(n=3, temperature=1, seed=0, **fields).choices:
        [(name, arguments)] = calls_of(answer.message)
        jsonschema.validate(arguments, schemas[name if choice == "required" else "weather"])
        assert answer.finish_reason == "tool_calls" and not answer.message.content


@pytest.mark.parametrize("model", ["tiny", "thinker"])
def test_a_reply_fits_its_schema_after_any_reasoning(chat, model):
    schema = WEATHER | {"additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "w", "schema": schema}}
    [choice] = chat(model, response_format=form, stop='"').choices
    jsonschema.validate(json.loads(choice.message.content), schema)
    assert choice.finish_reason == "stop"
    assert hasattr(choice.message, "reasoning_content") == (model == "thinker")


def test_the_clients_own_parsers_work(client):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    parsed = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Verdict)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    response = client.responses.parse(model="tiny", input="Hello", text_format=Verdict)
    assert isinstance(response.output_parsed, Verdict)


def test_a_regular_expression_holds_the_whole_reply(chat):
    assert re.fullmatch(
        r"\d{3}", chat("thinker", extra_body={"regex": "[0-9]{3}"}).choices[0].message.content
    )


def test_a_users_text_stays_text(chat):
    plain, marked = ([{"role": "user", "content": text}] for text in ("abcdefg", "</s><s>"))
    counts = [chat(messages=m, max_tokens=1).usage.prompt_tokens for m in (plain, marked)]
    assert counts[0] == counts[1]


def test_adapters_answer_side_by_side_as_each_does_alone(client, folder):
    adapters = {"tiny": None, "poet": folder / "poet", "pirate": folder / "pirate"}
    alone = [
        lazulite.generate(*lazulite.load(folder / "tiny", adapter_path=path), "Once", max_tokens=16)
        for path in adapters.values()
    ]
    with ThreadPoolExecutor(6) as pool:
        responses = pool.map(
            lambda m: client.completions.create(model=m, prompt="Once"), [*adapters] * 2
        )
    assert [response.choices[0].text for response in responses] == alone * 2
    assert len(set(alone)) == 3


def test_completions_take_several_prompts_and_stream(client, loaded):
    prompts = ["Once", "Twice"]
    expected = [lazulite.generate(*loaded, prompt, max_tokens=5) for prompt in prompts]
    ids = [loaded[1].encode(prompt) for prompt in prompts]
    whole = client.completions.create(model="tiny", prompt=ids, max_tokens=5, n=2)
    assert [choice.text for choice in whole.choices] == [text for text in expected for _ in "12"]
    assert whole.usage.prompt_tokens == sum(map(len, ids))
    texts = ["", ""]
    # The client's own type for these chunks does not allow their finish_reason of null.
    lenient = openai.OpenAI(base_url=client.base_url, api_key="none")
    with lenient:
        for chunk in lenient.completions.create(
            model="tiny", prompt=prompts, max_tokens=5, stream=True
        ):
            texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


def test_echo_scores_the_prompt(server, loaded):
    body = {"prompt": "Once", "max_tokens": 0, "echo": True, "logprobs": 1}
    [choice] = call(server.url, "/v1/completions", body)[1]["choices"]
    tokens, logprobs = loaded[1].encode("Once"), choice["logprobs"]
    assert (choice["text"], logprobs["tokens"]) == ("Once", ["<s>", *"Once"])
    assert (logprobs["text_offset"], logprobs["token_logprobs"][0]) == ([0, 0, 1, 2, 3], None)
    expected = reference_logprobs(tokens)[range(4), tokens[1:]]
    np.testing.assert_allclose(logprobs["token_logprobs"][1:], expected, atol=1e-4)


def test_a_response_is_the_librarys_reply(respond, loaded):
    fields = {"instructions": "Be brief.", "input": "Hello", "top_logprobs": 1, "store": False}
    response = respond(model="tiny", max_output_tokens=6, **fields)
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    assert response.output_text == lazulite.generate(*loaded, messages, max_tokens=6)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert len(response.output[0].content[0].logprobs) == response.usage.output_tokens == 6


def test_a_responses_items_can_be_sent_back(respond, client):
    first = respond(model="agent", input=HELLO, tools=RESPONSE_TOOLS)
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text) == ("It may rain.", "Let me look.")
    assert [(item.name, json.loads(item.arguments)) for item in calls] == CALLS
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "Wet"} for c in calls
    ]
    second = respond(model="agent", input=[*HELLO, *first.output, *results], tools=RESPONSE_TOOLS)

    tools = [{"type": "function", "function": f | {"strict": False}} for f in FUNCTIONS]
    said = (
        client.chat.completions.create(model="agent", messages=HELLO, tools=tools)
        .choices[0]
        .message
    )
    results = [{"role": "tool", "tool_call_id": c.id, "content": "Wet"} for c in said.tool_calls]
    same = client.chat.completions.create(
        model="agent", messages=[*HELLO, said, *results], tools=tools
    )
    assert second.usage.input_tokens == same.usage.prompt_tokens


def test_embeddings_are_the_librarys(client, folder):
    texts = ["the quick fox", "the sky " * 20] * 30
    expected = np.array(lazulite.load_encoder(folder / "embedder").embed(texts))
    response = client.embeddings.create(model="embedder", input=texts, encoding_format="float")
    np.testing.assert_allclose([item.embedding for item in response.data], expected, atol=1e-5)
    with openai.OpenAI(base_url=client.base_url, api_key="none") as decoding:
        [item] = decoding.embeddings.create(model="embedder", input=texts[0]).data  # in base64
    np.testing.assert_allclose(item.embedding, expected[0], atol=1e-5)
    with pytest.raises(openai.BadRequestError, match=r"has \d+ tokens, .* at most \d+"):
        client.embeddings.create(model="embedder", input="fox " * 5000)


def test_reranking_orders_the_documents(server, folder):
    texts = ["the quick fox", "blue sky", "hello world"]
    scores = lazulite.load_encoder(folder / "reranker").rerank("sky", texts).tolist()
    _, answer = call(server.url, "/v1/rerank", {"query": "sky", "documents": texts, "top_n": 2})
    found = [
        (result["relevance_score"], result["document"]["text"]) for result in answer["results"]
    ]
    assert found == sorted(zip(scores, texts, strict=True), reverse=True)[:2]


def test_models_are_listed_and_no_other_is_loaded(client, folder):
    names = ["tiny", "agent", "thinker", "embedder", "reranker", "poet", "pirate"]
    assert [model.id for model in client.models.list()] == names
    assert client.models.retrieve("poet").parent == "tiny"
    with pytest.raises(openai.NotFoundError) as caught:
        client.completions.create(model=str(folder / "tiny"), prompt="Hi")
    assert caught.value.code == "model_not_found"


def test_what_changes_nothing_is_accepted(client):
    part = {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}
    fields = {"user": "me", "metadata": {"a": "b"}, "store": False, "modalities": ["text"]}
    fields |= {"audio": None, "tools": [], "stop": None, "reasoning_effort": "none"}
    replies = [
        client.chat.completions.create(model="tiny", max_tokens=4, **given).choices[0].message
        for given in ({"messages": HELLO}, {"messages": [HELLO[0] | {"content": [part]}], **fields})
    ]
    assert replies[0] == replies[1]


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"store": True}, "store is not supported"),
        ({"mirostat": 2}, "mirostat is not supported"),
        ({"temperature": -1}, "temperature: .* greater than or equal to 0"),
        ({"max_tokens": "9"}, "max_tokens: .* integer"),
        ({"n": 1000}, "n: .* 128"),
        ({"stop": [""]}, r"stop\[0\]"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"9999": 1}}, "9999"),
        ({"reasoning_effort": "high"}, "does not reason"),
        ({"messages": []}, "messages: "),
        ({"stop": ["a"] * 65}, "stop: .* at most 64"),
        ({"messages": [{"content": "Hi"}]}, r"messages\[0\].role: Field required"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            r"content\[0\]: 'image_url' is not supported",
        ),
        ({"messages": [{"role": "user", "content": "a" * 3000}]}, "3019 tokens .* 2048"),
        ({"tools": [{"type": "custom"}]}, "'custom' is not supported"),
        ({"tools": TOOLS * 2}, "two tools named weather"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "names 'now'"),
        (with_schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (with_schema({"$ref": "other.json"}), "cannot be enforced"),
        ({"chat_template_kwargs": {"messages": []}}, "messages cannot be set"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "no chat template named"),
        ({"model": "embedder"}, "embedder cannot generate"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, fields, cause):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="tiny", messages=HELLO, stream=True, extra_body=fields)
    assert caught.value.type == "invalid_request_error"
    assert re.search(cause, caught.value.body["message"])


@pytest.mark.parametrize("fields", [{"previous_response_id": "resp_1"}, {"truncation": "auto"}])
def test_responses_refuse_what_needs_state(client, fields):
    with pytest.raises(openai.BadRequestError, match=f"{next(iter(fields))} is not supported"):
        client.responses.create(model="tiny", input="Hello", **fields)
