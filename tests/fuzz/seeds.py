"""Seed inputs for the fuzz targets, including past findings.

`python3 -m tests.fuzz.seeds TARGET FOLDER` writes them, and a dictionary of their words beside it.
"""

import itertools
import json
import re
import sys
from pathlib import Path

from tests.text import conversations, language, schema_cases, small, texts


def join(*parts):
    """Joins parts into one input. Each is bytes, a string, or a value to encode as JSON."""

    def encode(part):
        if not isinstance(part, str | bytes):
            part = json.dumps(part, ensure_ascii=False, separators=(",", ":"))
        return part.encode() if isinstance(part, str) else part

    return b"\n--\n".join(map(encode, parts))


def tokenizer():
    samples = itertools.cycle(texts.WRITTEN.values())
    # A small vocabulary loads many times as fast.
    tiny = small.bpe([*"abĠ▁", "<unk>", "<0x0A>"], ["aa", ("aa", "b"), "▁a"], unk_token="<unk>")
    for file in small.tokenizers().values():
        text = next(samples) + texts.WRITTEN["small added"]
        yield join(file, text, "word")
        yield join({**file, "model": tiny}, text + " aab", "ab")


def template():
    variables = language.VARIABLES | {"csv": "§,<s>,,c"}
    for text in language.TEMPLATES:
        yield join(text, {"messages": [{"role": "user", "content": "§"}], "variables": variables})
    chat = (
        "{{ bos_token }}{% for t in tools or [] %}{{ '' + t.function.description }}{% endfor %}"
        "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}{% if m.tool_calls %}"
        "{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}{% endfor %}"
    )
    for conversation in conversations.CONVERSATIONS.values():
        yield join(chat, conversation)


def safetensors():
    def entry(dtype, shape, *offsets):
        return {"dtype": dtype, "shape": shape, "data_offsets": offsets}

    first = {"__metadata__": {"format": "pt"}, "w": entry("BF16", [2, 4], 0, 16)}
    first |= {"h": entry("F16", [8], 16, 32), "w_scale": entry("F32", [], 32, 36)}
    second = {"q": entry("F8_E4M3", [2, 4], 0, 8), "i": entry("I64", [1, 0, 2], 8, 8)}
    header = join(first)
    yield join(first | second)
    yield len(header).to_bytes(8, "little") + header + bytes(36)
    yield join({"weight_map": dict.fromkeys(first, "a") | {"q": "b"}}, first, second)
    yield b"version 1"


def request():
    call = {"name": "f", "arguments": '{"x": [1.5, "é"]}'}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "<s>a"}]},
        {"role": "user", "content": "x y", "name": "b"},
        {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "c", "content": "1"},
        {"role": "assistant", "content": "aa", "reasoning_content": "b"},
    ]
    prompts = [
        {"prompt": "a <s>é", "echo": True, "add_special_tokens": False},
        {"prompt": [258, 195, 0], "echo": True, "detokenize": True},
        {"prompt": ["a", [1, 2]]},
        {"messages": messages, "continue_final_message": True, "reasoning_effort": "low"},
        {"messages": messages, "tools": [tool], "tool_choice": "auto", "parallel_tool_calls": True},
        {"messages": messages[:2], "chat_template_kwargs": {"think": True}},
    ]
    settings = [
        {"temperature": 0.5, "top_k": 4, "top_p": 0.9, "min_p": 0.1, "seed": 1, "n": 2},
        {"repetition_penalty": 1.1, "frequency_penalty": 1, "presence_penalty": -1},
        {"logit_bias": {"1": 5, "258": -0.5}, "stop": ["a", "é"], "stop_token_ids": [2]},
        {"logprobs": True, "top_logprobs": 2, "prompt_logprobs": 1, "return_token_ids": True},
        {"stream": True, "stream_options": {"include_usage": True}, "cache_salt": "a", "stop": "b"},
        {"beam_width": 2, "length_penalty": 0.5, "max_tokens": 3, "ignore_eos": True, "n": 2},
        {"max_completion_tokens": 3, "response_format": {"type": "text"}, "best_of": 1},
    ]
    bare = '{"name": "f", "parameters": {"x": [1e2, "\\"é"]}}'
    replies = [
        f"<think>a</think> b <tool_call>{json.dumps(call)}</tool_call>\n<tool_call>{bare}",
        f"<|python_tag|>{bare}; {bare}",
        bare,
        "<tool_call>\n<function=f>\n<parameter=x>\n[True]\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>é</arg_value>\n</tool_call>",
        '<minimax:tool_call>\n<invoke name="f">\n<parameter name="x">1</parameter>\n</invoke>',
        f"[THINK]a[/THINK][TOOL_CALLS][{json.dumps(call)}][TOOL_CALLS]f[ARGS]{bare}",
        '<|channel>thought\na<channel|><|tool_call>call:f{x:[<|"|>é<|"|>,None]}<tool_call|>',
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{bare}",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{}<｜tool▁call▁end｜>",
        "<function_calls>f(x='é', y=[1, {'z': False}])\nf()</function_calls>",
    ]
    bodies = (prompt | more for prompt in prompts for more in settings)
    text, schema = {"type": "text", "text": "a"}, {"type": "object", "required": ["x"]}
    function = {"type": "function", "name": "f", "parameters": schema}
    responses = {
        "instructions": "a",
        "input": [
            {"role": "user", "content": [text]},
            {"type": "reasoning", "summary": [], "content": [text]},
            {"type": "function_call", "call_id": "c", "namespace": "n", **call},
            {"type": "function_call_output", "call_id": "c", "output": "1"},
        ],
        "tools": [function, {"type": "namespace", "name": "n", "tools": [function]}],
        "text": {"format": {"type": "json_schema", "schema": schema}},
        "reasoning": {"effort": "low"},
    }
    use = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [text], "is_error": True}
    anthropic = {
        "system": [text],
        "messages": [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, text, use]},
            {"role": "user", "content": [result]},
        ],
        "tools": [{"name": "f", "input_schema": schema, "input_examples": [{}], "strict": True}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 9, "display": "omitted"},
    }
    constrained = {"prompt": "abc", "guided_choice": ["a", "b"], "bad_words": ["x"]}
    short = {"truncate_prompt_tokens": 9}
    others = (
        body | short | {"stream": streams}
        for body in (responses, anthropic, constrained)
        for streams in (False, True, True)
    )
    yield from map(join, itertools.chain(bodies, others), itertools.cycle(replies))


def regex():
    yield join(r"^(?!\.)(?=.{3,9}$)[\w.+-]*@(?:[a-z]+\.)+[^\W\d]{2,}$", "a.b@c.de")
    yield join(r"(?<year>\d{4})-(0[1-9]|1[0-2])|\p{Lu}\P{L}*?\u00e9\x41\u{1F600}", "2024-12")
    yield join(r"(?i:yes|no)(?s:.){0,70}[^\s\]é-語]?\n$|^$", "Yes é😀")
    yield join(r"(a|ab|b*)*(c{2,}|[]|[^]){3}", "abccd")


def schema():
    for value, allowed, refused in schema_cases.CASES.values():
        yield join(value, json.dumps(allowed[-1]))
        yield join(value, json.dumps(refused)[1:6])
    for value, _ in schema_cases.ERRORS:
        yield join(value, "[]")


def write(target, folder):
    """Writes the target's seeds into the folder, and returns their paths."""
    paths = []
    for number, seed in enumerate(globals()[target]()):
        paths.append(Path(folder, f"seed-{number}"))
        paths[-1].write_bytes(seed)
    return paths


if __name__ == "__main__":
    target, folder = sys.argv[1:]
    contents = b" ".join(path.read_bytes() for path in write(target, folder))
    words = set(
        re.findall(rb"<[!-~]{1,16}?>|\\\\p\{\w+\}|\(\?[<=!:>i]+|[A-Za-z_]\w{2,30}", contents)
    )
    lines = ('"' + "".join(f"\\x{byte:02x}" for byte in word) + '"\n' for word in sorted(words))
    Path(f"{folder}.dictionary").write_text("".join(lines))
