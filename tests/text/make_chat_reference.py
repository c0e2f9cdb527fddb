"""Writes chat_reference.json and language.json. Needs the corpus and `pip install transformers`.

Run from the repository's root: python -m tests.text.make_chat_reference
"""

import copy
import datetime
import json
import re
import tempfile
from unittest import mock

import jinja2
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

from tests.text import conversations, forms, language, rendering, small
from tests.text.reference import digest

NOW = datetime.datetime(2026, 3, 15, 12)  # as in render.c
FAILURES = (
    jinja2.TemplateError,
    ArithmeticError,
    AttributeError,
    LookupError,
    SyntaxError,
    TypeError,
    ValueError,
)

# The quirks that a user of transformers must know for each family. Lockstep finds them by probing.
KNOW_DEVELOPER = ("gpt-oss", "gemma-4")
TAKE_TEXT_ARGUMENTS = ("deepseek",)
TAKE_EITHER_ARGUMENTS = ("qwen3(-8b|$)", "ministral", "medium", "devstral")
TAKE_TEXT_OR_CALLS = ("deepseek-v3$",)  # also needs None as missing content
TAKE_SINGLE_CALLS = ("llama-3", "gpt-oss")
TAKE_SHORT_IDS = ("nemo", "v0.3")
TAKE_NAMED_IDS = ("kimi",)
TAKE_THINKING_PARTS = ("ministral",)
TAKE_CALLS_IN_CONTENT = ("granite",)
TAKE_TOOLS_IN_SYSTEM_TEXT = ("deepseek",)
NEED_CONTENT = ("qwen3", "devstral", "r1-0528")
NEED_DESCRIPTIONS = ("gpt-oss",)

DEEPSEEK_CALLS = {
    False: "function<｜tool▁sep｜>tool_name\n```json\n{...}\n```",  # noqa: RUF001
    True: "tool_name<｜tool▁sep｜>{...}",  # noqa: RUF001
}


def describe_tools(messages, tools, is_v31):
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": ""})
    text = "\n\n" * bool(messages[0]["content"]) + "## Tools\nYou can call these tools:\n"
    for function in (tool["function"] for tool in tools):
        text += f"\n### {function['name']}\n"
        if "description" in function:
            text += f"Description: {function['description']}\n"
        if "parameters" in function:
            text += f"\nParameters: {json.dumps(function['parameters'], ensure_ascii=False)}\n"
    text += "\nWrite a call exactly like this, with the tool's name and with arguments in JSON "
    text += "that match its parameters:\n"
    call = forms.DEEPSEEK.format(forms.DEEPSEEK_CALL.format(DEEPSEEK_CALLS[is_v31]))
    messages[0]["content"] += text + call


def move_into_content(message, is_among):
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    if reasoning and is_among(TAKE_THINKING_PARTS):
        text = [{"type": "text", "text": message["content"]}] * bool(message["content"])
        message["content"] = [{"type": "thinking", "thinking": reasoning}, *text]
    if message.get("tool_calls") and is_among(TAKE_CALLS_IN_CONTENT):
        calls = json.dumps([c["function"] for c in message.pop("tool_calls")], ensure_ascii=False)
        message["content"] = f"{message['content'] or ''}<|tool_call|>{calls}"


def adapt_calls(message, is_among):
    for call in message.get("tool_calls") or []:
        arguments = call["function"]["arguments"]
        if is_among(TAKE_TEXT_ARGUMENTS) and not isinstance(arguments, str):
            call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
        elif isinstance(arguments, str) and not is_among(
            TAKE_TEXT_ARGUMENTS + TAKE_EITHER_ARGUMENTS
        ):
            call["function"]["arguments"] = json.loads(arguments)


def adapt(name, conversation):
    """Returns the messages and tools in the shape that the named model's template needs."""

    def is_among(families):
        return any(re.search(family, name.lower()) for family in families)

    text = json.dumps(conversation)
    if is_among(TAKE_SHORT_IDS):
        text = text.replace(conversations.CLOCK["id"], conversations.SHORT_CLOCK_ID)
    if is_among(TAKE_NAMED_IDS):
        text = text.replace(conversations.WEATHER["id"], "functions.weather:0")
        text = text.replace(conversations.CLOCK["id"], "functions.clock:1")
    conversation = json.loads(text)
    pending, messages = conversation["messages"], []
    while pending:
        message = pending.pop(0)
        calls = message.get("tool_calls") or []
        if isinstance(message["content"], list):
            message["content"] = "\n".join(part["text"] for part in message["content"])
        if message["role"] == "developer" and not is_among(KNOW_DEVELOPER):
            message["role"] = "system"
        if is_among(NEED_CONTENT):
            message["content"] = message["content"] or ""
        adapt_calls(message, is_among)
        move_into_content(message, is_among)
        if calls and is_among(TAKE_TEXT_OR_CALLS):
            messages += [{**message, "tool_calls": None}] * bool(message["content"])
            message["content"] = None
        if len(calls) > 1 and is_among(TAKE_SINGLE_CALLS):
            results = {result["tool_call_id"]: result for result in pending}
            pending.clear()
            for call in calls:
                messages += [{**message, "tool_calls": [call]}, results[call["id"]]]
                message = {"role": "assistant"}
        else:
            messages.append(message)
    for tool in conversation.get("tools", []) * is_among(NEED_DESCRIPTIONS):
        tool["function"].setdefault("description", "")
    if conversation.get("tools") and is_among(TAKE_TOOLS_IN_SYSTEM_TEXT):
        describe_tools(messages, conversation["tools"], "V3.1" in name)
    return messages, conversation.get("tools")


def keep_null_content(messages):
    """Keeps a null content, which transformers drops but DeepSeek-V3's template needs."""
    return [{k: v for k, v in m.items() if v is not None or k == "content"} for m in messages]


def prompt(name, tokenizer, conversation):
    """Returns transformers' prompt, or None if it fails or would leave the tool calls out."""
    messages, tools = adapt(name, conversation)
    has_calls = any(message.get("tool_calls") for message in messages)
    if has_calls and "tool_calls" not in tokenizer.get_chat_template(tools=tools):
        return None
    dropping = "transformers.tokenization_utils_base._normalize_chat_messages"
    usual = chat_template_utils._normalize_chat_messages
    with mock.patch(dropping, keep_null_content if "deepseek" in name else usual):
        try:
            return tokenizer.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=conversation.get("generate", True),
                continue_final_message=conversation.get("continue", False),
                **conversation.get("variables", {}),
            )
        except FAILURES:
            return None


def load(files):
    """The tokenizers library is the reference for ids, so transformers gets a small tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        rendering.write_files(
            folder, files | {"tokenizer.json": small.piece_tokenizer(added_tokens=[])}
        )
        return PreTrainedTokenizerFast.from_pretrained(folder)


def digests(name, files):
    """Digests each conversation's ids, or its text if the files have no tokenizer."""
    tokenizer = load(files)
    results = [prompt(name, tokenizer, each) for each in conversations.CONVERSATIONS.values()]
    if "tokenizer.json" in files:
        encode = Tokenizer.from_buffer(files["tokenizer.json"]).encode
        results = [
            None if text is None else encode(text, add_special_tokens=False).ids for text in results
        ]
    return " ".join("-" if result is None else digest(result) for result in results)


def rendered(template, variables):
    try:
        compiled = chat_template_utils._compile_jinja_template(template)
        return compiled.render(copy.deepcopy(variables))
    except FAILURES:
        return None


def fix_date():
    mock.patch.object(chat_template_utils, "datetime", **{"now.return_value": NOW}).start()


def main():
    fix_date()
    models = dict(conversations.published_templates()) | conversations.published_tokenizers()
    rows = {name: digests(name, files) for name, files in models.items()}
    conversations.EXPECTED.write_text(json.dumps(rows, indent=0) + "\n")
    texts = [rendered(template, language.VARIABLES) for template in language.TEMPLATES]
    language.EXPECTED.write_text(json.dumps(texts, indent=0) + "\n")


if __name__ == "__main__":
    main()
