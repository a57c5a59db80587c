"""A sample of each way to write calls, and tiny models and adapters to serve."""

import json
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import tokenizers
from generation import tiny

from lazulite.formats import read_checkpoint
from lazulite.text.loading import open_tokenizer

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city"],
}
FUNCTIONS = [
    {"name": "weather", "description": "The forecast.", "parameters": WEATHER},
    {"name": "now", "description": "The time.", "parameters": {"type": "object", "properties": {}}},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CALLS = [("weather", {"city": 'O"s}lo', "days": 2}), ("now", {})]
ARGUMENTS = json.dumps(CALLS[0][1])

# It shows tools, calls, results and reasoning, and can be told not to think.
TEMPLATE = (
    "{% if tools %}<s>tools {{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}<s>{{ m.role }} "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}</s>{% endfor %}"
    "<s>assistant:{% if enable_thinking is false %}<think></think>{% endif %}"
)


class Sample(NamedTuple):
    """What a template holds, the markers among its tokens, and a reply with the `CALLS`."""

    signs: str
    markers: tuple[str, ...]
    reply: str
    count: int = 2


def _objects(key="arguments", extra=""):
    return (
        f'{{"name": "weather", "{key}": {ARGUMENTS}{extra}}}',
        f'{{"name": "now", "{key}": {{}}{extra}}}',
    )


_WIDE = tuple(
    f"<\uff5ctool▁{name}\uff5c>"
    for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
_ALL, _ONE, _SEP, _END_ONE, _END_ALL = _WIDE
SAMPLES = {
    "Hermes, Qwen 3, Granite 4, SmolLM3": Sample(
        '<tool_call> "arguments"',
        ("<tool_call>", "</tool_call>"),
        "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _objects()),
    ),
    "Qwen 3.5": Sample(
        "<tool_call> <function= <parameter=",
        ("<tool_call>", "</tool_call>"),
        '<tool_call>\n<function=weather>\n<parameter=city>\nO"s}lo\n</parameter>\n'
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "Llama 3": Sample('ipython "parameters": ', (), "; ".join(_objects("parameters"))),
    "Mistral Nemo": Sample(
        "[TOOL_CALLS]", ("[TOOL_CALLS]",), f"[TOOL_CALLS][{', '.join(_objects())}]"
    ),
    "Mistral Small": Sample(
        "[TOOL_CALLS] [CALL_ID] [ARGS]",
        ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}"
        "[TOOL_CALLS]now[CALL_ID]f5g6h7i8j[ARGS]{}",
    ),
    "Ministral": Sample(
        "[TOOL_CALLS] [ARGS]",
        ("[TOOL_CALLS]", "[ARGS]"),
        f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}",
    ),
    "Granite 3": Sample(
        "<|tool_call|> JSON list", ("<|tool_call|>",), f"<|tool_call|>[{', '.join(_objects())}]"
    ),
    "Phi-4": Sample(
        "<|tool|> <|/tool|>",
        ("<|tool_call|>", "<|/tool_call|>"),
        f"<|tool_call|>[{', '.join(_objects())}]<|/tool_call|>",
    ),
    "OLMo 3": Sample(
        "<functions> <function_calls>",
        ("<function_calls>", "</function_calls>"),
        '<function_calls>weather(city="O\\"s}lo", days=2)\nnow()</function_calls>',
    ),
    "LFM2": Sample(
        "<|tool_list_start|>",
        ("<|tool_call_start|>", "<|tool_call_end|>"),
        '<|tool_call_start|>[weather(city="O\\"s}lo", days=2), now()]<|tool_call_end|>',
    ),
    "DeepSeek R1": Sample(
        f"{_ALL} ```json",
        _WIDE,
        f"{_ALL}{_ONE}function{_SEP}weather\n```json\n{ARGUMENTS}\n```{_END_ONE}\n"
        f"{_ONE}function{_SEP}now\n```json\n{{}}\n```{_END_ONE}{_END_ALL}",
    ),
    "DeepSeek V3.1": Sample(
        _ALL,
        _WIDE,
        f"{_ALL}{_ONE}weather{_SEP}{ARGUMENTS}{_END_ONE}{_ONE}now{_SEP}{{}}{_END_ONE}{_END_ALL}",
    ),
    "Gemma 4": Sample(
        "<|tool_call>call:",
        ("<|tool_call>", "<tool_call|>", '<|"|>'),
        '<|tool_call>call:weather{city:<|"|>O"s}lo<|"|>,days:2}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|>",
    ),
    "gpt-oss": Sample(
        "<|channel|>analysis <|call|>",
        ("<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>"),
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
        count=1,
    ),
}


def tokenizer_with(folder, template, markers=(), special=True):
    """A tokenizer of bytes, with these markers as tokens."""
    tiny.write_model(folder, num_hidden_layers=1)
    library = tiny.byte_level_tokenizer()
    library.add_tokens([tokenizers.AddedToken(name, special=special) for name in markers])
    library.save(str(folder / "tokenizer.json"))
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=template)
    return open_tokenizer(read_checkpoint(folder))


def write_scripted(folder, steps, template=TEMPLATE):
    """A model that answers with these distinct tokens, and then ends."""
    tiny.write_scripted_model(folder, [*(step.encode() for step in steps), tiny.EOS])
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


def write_adapter(folder, seed, dims=tiny.CONFIG["hidden_size"]):
    """A LoRA adapter that changes the tiny model's replies."""
    random = np.random.default_rng(seed)
    shapes = {"lora_a": (dims, 4), "lora_b": (4, dims)}
    folder.mkdir()
    tensors = {
        f"model.layers.{layer}.self_attn.o_proj.{name}": random.normal(0, 0.3, shape).astype("f")
        for layer in range(2)
        for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(tensors, folder / "adapters.safetensors")
    settings = {"fine_tune_type": "lora", "lora_parameters": {"rank": 4, "scale": 1.0}}
    tiny.write_json(folder / "adapter_config.json", settings)
    return folder
