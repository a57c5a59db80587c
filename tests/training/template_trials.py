"""Check the training of chat rows against transformers, on a folder of chat templates.

    python tests/training/template_trials.py FOLDER [--verbose]

Each .jinja file gets every conversation below. A trial passes if each reply follows exactly the
tokens of transformers' prompt, holds each of its own texts once and nothing of the other messages,
stops at an end token, and is transformers' own text wherever that continues the prompt. A row may
be refused only for a text that transformers' output lacks as well, or for reasoning where the
prompt has already closed it.
"""

import argparse
import collections
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import transformers

from lazulite.formats import read_tokenizer
from lazulite.text import Tokenizer
from lazulite.train.language.data import TARGET, TOKEN, Tokenization
from lazulite.train.language.documents import Documents

# A template comes without its tokenizer, so the usual names of end tokens are recognised.
END = re.compile(
    r"<\|(?:(?:ifm\|)?im_end|eo[tm](?:_id)?|end|end_of_text|end_of_msg|END_OF_TURN_TOKEN|return"
    r"|call|calls|role_end|message_sep|assistant_end|tools_suffix|content_model_end_sampling"
    r"|observation|tool_response)\|?>|<.end▁of▁sentence.>|<end_of_(?:turn|sentence)>|<turn\|>"
    r"|<seed:eos>|<SPECIAL_12>|<sep>|</assistant>|\[e~\["
)
CLOSED = re.compile(r"(</think[^>]*>|<channel\|>|<\|END_THINKING\|>)\s*$")
WORD = re.compile(r"zq\w+?qz")
PARAMETERS = {"city": {"type": "string", "description": "Its name."}}
FUNCTION = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {"type": "object", "properties": PARAMETERS, "required": ["city"]},
}
WITH_TOOLS = {"tools": [{"type": "function", "function": FUNCTION}]}
THINKING_ON = {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}


def said(role, word, **more):
    return {"role": role, "content": f"Say zq{word}qz.", **more}


def thinking(word):
    return {"role": "assistant", "content": f"<think>So zq{word}whyqz</think>Say zq{word}qz."}


def reasoning(word):
    return said("assistant", word, reasoning_content=f"So zq{word}whyqz")


def calling(*cities, **more):
    functions = [{"name": "weather", "arguments": {"city": f"zq{city}qz"}} for city in cities]
    calls = [
        {"id": f"abcdefgh{n}", "type": "function", "function": f} for n, f in enumerate(functions)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls, **more}


SYSTEM, FIRST, SECOND = said("system", "rules"), said("user", "first"), said("user", "second")
ONE, TWO = said("assistant", "one"), said("assistant", "two")
RESULT = said("tool", "result", tool_call_id="abcdefgh0", name="weather")
CONVERSATIONS = {
    "plain": ([FIRST, ONE], {}),
    "system": ([SYSTEM, FIRST, ONE], {}),
    "turns": ([SYSTEM, FIRST, ONE, SECOND, TWO], {}),
    "weight": ([FIRST, ONE | {"weight": 0}, SECOND, TWO], {}),
    "inline": ([FIRST, thinking("one")], {}),
    "inline turns": ([SYSTEM, FIRST, thinking("one"), SECOND, thinking("two")], {}),
    "field": ([FIRST, reasoning("one")], {}),
    "thinking on": ([FIRST, reasoning("one")], THINKING_ON),
    "field turns": ([SYSTEM, FIRST, reasoning("one"), SECOND, reasoning("two")], {}),
    "tools": ([SYSTEM, FIRST, ONE | {"tool_calls": None}], WITH_TOOLS),
    "call": ([FIRST, calling("oslo")], WITH_TOOLS),
    "null content": ([FIRST, calling("oslo", content=None)], WITH_TOOLS),
    "two calls": ([FIRST, calling("oslo", "lima")], WITH_TOOLS),
    "reasoned call": ([FIRST, calling("oslo", reasoning_content="So zqwhyqz")], WITH_TOOLS),
    "tool turns": ([SYSTEM, FIRST, calling("oslo"), RESULT, ONE, SECOND, TWO], WITH_TOOLS),
}


def open_tokenizers(source, folder):
    """Ours and transformers', with a token for each byte and each end token."""
    ends = sorted({"</s>", *END.findall(source)})
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(letters)}, []))
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    model.add_special_tokens(["<s>", *ends])
    model.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": source}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    ours = Tokenizer(read_tokenizer(folder))
    ours.eos_token_ids |= set(map(model.token_to_id, ends))
    return ours, transformers.PreTrainedTokenizerFast(tokenizer_object=model, **config)


def trained_replies(tokenizer, row, folder):
    """For each run of targets, the tokens before it and its own."""
    (folder / "row.jsonl").write_text(json.dumps(row))
    with tempfile.TemporaryDirectory() as cache:
        tokenization = Tokenization(tokenizer, "", 999, 10**6, True, Path(cache))
        examples = tokenization.examples(Documents(folder / "row.jsonl"))
        for words in (examples.example(index, None) for index in range(len(examples))):
            tokens = (words & TOKEN).tolist()
            edges = np.flatnonzero(np.diff(words >= TARGET, prepend=False, append=False))
            yield from ((tokens[:a], tokens[a:b]) for a, b in edges.reshape(-1, 2))


def trial(ours, theirs, messages, fields, folder):
    """The outcome, and what explains it."""
    places = [n for n, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1)]

    def text(count, prompting):
        options = {"add_generation_prompt": prompting, "tokenize": False}
        options |= fields.get("chat_template_kwargs", fields)
        return theirs.apply_chat_template(messages[:count], **options)

    try:
        texts = [(text(place, True), text(place + 1, False)) for place in places]
    except Exception as error:
        return "not taken by transformers", str(error)
    try:
        replies = list(trained_replies(ours, {"messages": messages, **fields}, folder))
    except ValueError as error:
        shown = WORD.findall("".join(prompt + history for prompt, history in texts))
        lacks = set(WORD.findall(json.dumps(messages))) - set(shown)
        shut = "reasoning" in str(error) and any(CLOSED.search(prompt) for prompt, _ in texts)
        return "refused" if lacks or shut else "failed", str(error).partition(": ")[2]
    if len(replies) != len(places):
        return "failed", f"{len(replies)} replies are trained"
    for place, (prompt, history), (before, reply) in zip(places, texts, replies, strict=True):
        written, words = theirs.decode(reply), sorted(WORD.findall(json.dumps(messages[place])))
        rest = history.removeprefix(prompt)
        continues = rest != history and sorted(WORD.findall(rest)) == words
        reopened = prompt.rstrip().endswith("<think>") and "<think>" in written
        if before != theirs.encode(prompt, add_special_tokens=False):
            return "failed", f"another prompt: {theirs.decode(before)[-60:]!r}"
        if sorted(WORD.findall(written)) != words or reopened or written.count("</think>") > 1:
            return "failed", f"another reply: {written!r}"
        if reply[-1] not in ours.eos_token_ids:
            return "failed", f"no end token: {written!r}"
        after_its_text = written.rpartition("qz")[2]
        if len(END.findall(after_its_text)) + after_its_text.count("</s>") > 1:
            return "failed", f"it goes on after its end: {written!r}"
        is_theirs = rest.startswith(written) or written.startswith(rest)
        if continues and not is_theirs and "<think>" not in (messages[place]["content"] or ""):
            return "failed", f"{written!r} is not {rest!r}"
    return "passed", repr([theirs.decode(reply) for _, reply in replies])


def trials(source, folder):
    """The name, the outcome and the explanation of each trial of one template."""
    ours, theirs = open_tokenizers(source, folder)
    for name, (messages, fields) in CONVERSATIONS.items():
        yield name, *trial(ours, theirs, messages, fields, folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--verbose", action="store_true", help="show every trial")
    arguments = parser.parse_args()
    paths, outcomes = sorted(arguments.folder.glob("*.jinja")), collections.Counter()
    for path in paths:
        with tempfile.TemporaryDirectory() as folder:
            for name, outcome, detail in trials(path.read_text("utf-8"), Path(folder)):
                outcomes[outcome] += 1
                if arguments.verbose or outcome == "failed":
                    print(f"{path.stem} | {name} | {outcome} | {detail}")
    print(f"{len(paths)} templates:", ", ".join(f"{n} {o}" for o, n in outcomes.most_common()))
    return bool(outcomes["failed"])


if __name__ == "__main__":
    sys.exit(main())
