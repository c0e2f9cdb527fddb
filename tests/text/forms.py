# ruff: noqa: RUF001
"""A small chat template for each form of reasoning and tool calls, and a tokenizer for them all."""

import re

from tests.text import small

ARGUMENTS = "{{ c.function.arguments | tojson }}"
NAME = "{{ c.function.name }}"
OBJECT = '{"name": "' + NAME + '", "arguments": ' + ARGUMENTS + "}"
RAW_OR_JSON = "{{ v if v is string else v | tojson }}"
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
THINK = "<think>", "</think>"
NEWLINE = "{{ '\\n' }}"


def each_call(text, between=""):
    between = "{% if not loop.first %}" + between + "{% endif %}"
    return "{% for c in m.tool_calls %}" + between + text + "{% endfor %}"


def each_argument(text):
    return "{% for k, v in c.function.arguments | items %}" + text + "{% endfor %}"


def template(calls=None, reasoning=None, opens="", head=TOOLS, content="{{ m.content or '' }}"):
    """Every line feed is kept. `opens` ends the generation prompt."""
    text = head + "{% for m in messages %}<|turn|>{{ m.role }}:"
    if reasoning:
        text += "{% if m.thinking %}" + "{{ m.thinking }}".join(reasoning) + "{% endif %}"
    text += content
    if calls:
        text += "{% if m.tool_calls %}" + calls + "{% endif %}"
    text += "<|eot|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:" + opens
    return (text + "{% endif %}").replace("\n", NEWLINE)


GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}'
    "{{ '{' }}{% for k, x in v | dictsort %}{{ ',' * (not loop.first) }}{{ k }}:{{ value(x) }}"
    "{% endfor %}}{% elif v is sequence %}[{% for x in v %}{{ ',' * (not loop.first) }}"
    "{{ value(x) }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
MISTRAL_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content or [] %}"
    "{{ p.text or '[THINK]' + p.thinking + '[/THINK]' }}{% endfor %}{% endif %}"
)
THINKING = "{{ '<think>' if enable_thinking }}"
DEEPSEEK = "<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>"
DEEPSEEK_CALL = "<｜tool▁call▁begin｜>{}<｜tool▁call▁end｜>"
CHANNEL = "<|channel|>{}<|message|>"

# In the order of ls_tool_call_format, from 1 on.
TEMPLATES = {
    "hermes": template(each_call(f"<tool_call>\n{OBJECT}\n</tool_call>", "\n"), THINK),
    "llama3": template(
        each_call(OBJECT.replace('"arguments"', '"parameters"'), "; "),
        head="{# ipython #}" + TOOLS,
        content="{{ m.content if not m.tool_calls }}",
    ),
    "qwen3-coder": template(
        each_call(
            f"<tool_call>\n<function={NAME}>\n"
            + each_argument(
                "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}"
                "\n</parameter>\n"
            )
            + "</function>\n</tool_call>",
            "\n",
        ),
        ("<think>", "\n</think>\n\n"),
        opens=THINKING,
    ),
    "glm45": template(
        each_call(
            f"<tool_call>{NAME}\n"
            + each_argument(
                "<arg_key>{{ k }}</arg_key>\n<arg_value>" + RAW_OR_JSON + "</arg_value>\n"
            )
            + "</tool_call>",
            "\n",
        ),
        ("\n<think>", "</think>\n"),
    ),
    "glm47": template(
        each_call(
            f"<tool_call>{NAME}"
            + each_argument("<arg_key>{{ k }}</arg_key><arg_value>" + RAW_OR_JSON + "</arg_value>")
            + "</tool_call>"
        ),
        THINK,
        opens=THINKING,
    ),
    "minimax-m2": template(
        "\n<minimax:tool_call>\n"
        + each_call(
            f'<invoke name="{NAME}">\n'
            + each_argument('<parameter name="{{ k }}">' + RAW_OR_JSON + "</parameter>\n")
            + "</invoke>\n"
        )
        + "</minimax:tool_call>",
        THINK,
    ),
    "mistral-list": template(
        "[TOOL_CALLS] [" + each_call(OBJECT[:-1] + ', "id": "{{ c.id }}"}', ", ") + "]"
    ),
    "mistral": template(each_call(f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}"), content=MISTRAL_PARTS),
    "deepseek-v3": template(
        DEEPSEEK.format(
            each_call(
                DEEPSEEK_CALL.format(f"function<｜tool▁sep｜>{NAME}\n```json\n{ARGUMENTS}\n```"),
                "\n",
            )
        ),
        THINK,
        head="",
    ),
    "deepseek-v31": template(
        DEEPSEEK.format(each_call(DEEPSEEK_CALL.format(f"{NAME}<｜tool▁sep｜>{ARGUMENTS}"))),
        head="",
    ),
    "kimi-k2": template(
        "<|tool_calls_section_begin|>"
        + each_call(
            "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
            + ARGUMENTS
            + "<|tool_call_end|>"
        )
        + "<|tool_calls_section_end|>",
        content="{{ m.tool_call_id }}{{ m.content or '' }}",
    ),
    "gemma4": template(
        each_call("<|tool_call>call:" + NAME + "{{ value(c.function.arguments) }}<tool_call|>"),
        ("<|channel>thought\n", "\n<channel|>"),
        head=GEMMA_VALUE + TOOLS,
    ).replace("m.thinking", "m.reasoning"),
    "granite": template(
        head="{% if available_tools %}Answer <|tool_call|> and a list of {{ available_tools }}"
        "{% endif %}{# <think></think><response></response> #}"
    ),
    "phi4-mini": template(
        head="", content="{{ m.content }}{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"
    ),
    "olmo3": template(
        "<function_calls>"
        + each_call(
            NAME
            + "("
            + each_argument("{{ ', ' * (not loop.first) }}{{ k }}={{ v | tojson }}")
            + ")",
            "\n",
        )
        + "</function_calls>"
    ),
    "harmony": template(
        "{% set c = m.tool_calls[0] %}"
        + CHANNEL.format(f"commentary to=functions.{NAME} <|constrain|>json")
        + ARGUMENTS
        + "<|call|>",
        (CHANNEL.format("analysis"), "<|end|><|start|>assistant"),
        content="{% if m.role != 'assistant' %}{{ m.content }}{% elif m.content %}"
        + CHANNEL.format("{{ 'commentary' if m.tool_calls else 'final' }}")
        + "{{ m.content }}{{ '<|end|><|start|>assistant' if m.tool_calls }}{% endif %}",
    ),
}

# As in the published tokenizers, some markers are special tokens, some are other added tokens, and
# the rest are plain text.
SPECIAL = sorted(
    {
        *re.findall(r'<\|[a-z_/"]+\|?>|<[a-z_]+\|>|\[/?[A-Z_]+\]', "".join(TEMPLATES.values())),
        *("<|/tool_call|>", "<|python_tag|>", "[CALL_ID]"),
    }
)
ADDED = [*THINK, "<tool_call>", "</tool_call>", "<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>"]
TOKENIZER = small.byte_tokenizer(
    pre_tokenizer=small.byte_level(),
    added_tokens=[*(small.added(t, "special") for t in SPECIAL), *map(small.added, ADDED)],
)


def files_of(source):
    return {"tokenizer.json": TOKENIZER, "chat_template.jinja": source}
