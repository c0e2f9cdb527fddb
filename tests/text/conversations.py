"""Conversations as OpenAI's clients send them, and the published templates that render them."""

import json
import tarfile
from pathlib import Path

from tests.support.program import CORPUS
from tests.text.reference import ARCHIVE
from tests.text.rendering import SPECIAL_TOKENS

EXPECTED = Path(__file__).with_name("chat_reference.json")
TEMPLATES = CORPUS / "templates"
NEWER_TEMPLATES = CORPUS / "newer" / "templates"


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(identifier, name, arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": identifier, "type": "function", "function": function}


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def result(of, content):
    return say("tool", content, tool_call_id=of["id"])


PROPERTIES = {
    "city": {"type": "string", "description": 'A city, "Zürich" or 東京'},
    "unit": {"type": "string", "enum": ["C", "F"], "default": "C"},
    "days": {"type": "array", "items": {"type": "integer"}, "nullable": True},
    "Where": {"type": "object", "properties": {"lat": {"type": "number", "default": 1e-05}}},
    "either": {"oneOf": [{"type": "string"}, {"type": "boolean", "default": False}]},
    "rows": {"type": "array", "items": {"type": "object", "required": ["a"], "title": None}},
}
TOOLS = [
    tool(
        "weather",
        description="Tells the weather.\nIt's <b>fast</b> & free.",
        parameters={"type": "object", "properties": PROPERTIES, "required": ["city"]},
    ),
    tool("clock", description="Tells the time.", parameters={"type": "object", "properties": {}}),
]
ARGUMENTS = {"city": "Zürich", "days": [1, 2.5], "exact": True, "Where": {"lat": 47.0}}
WEATHER = call("weather01", "weather", json.dumps(ARGUMENTS, separators=(",", ":")))
CLOCK = call("call_0123456789abcdef", "clock", '{"zone":"Lisbon"}')
SHORT_CLOCK_ID = "FK1MitjKW"  # its hash, for templates that want nine letters and digits

SYSTEM = say("system", "  Be brief.\n")
ASK = say("user", "What is the weather in Zürich?")
TURNS = [ASK, say("assistant", " Sunny. \n"), say("user", "\u00a0Why?\t")]
ROUND_TRIP = [ASK, say("assistant", None, tool_calls=[WEATHER]), result(WEATHER, '{"C": 21}')]
FOREIGN = "東京 🙂 e\u0301 Ω\u2028\0 \\n 'a' \"b\" {{ c }} <b>▁"

CONVERSATIONS = {
    "one question": {"messages": [ASK]},
    "system": {"messages": [SYSTEM, ASK]},
    "turns": {"messages": TURNS},
    "system and turns": {"messages": [SYSTEM, *TURNS]},
    "late system": {"messages": [*TURNS[:2], SYSTEM, ASK]},
    "only system": {"messages": [SYSTEM], "tools": TOOLS},
    "developer": {"messages": [say("developer", "Be brief."), ASK]},
    "twice the user": {"messages": [ASK, ASK]},
    "finished": {"messages": TURNS[:2], "generate": False},
    "continued": {"messages": TURNS[:2], "generate": False, "continue": True},
    "empty": {"messages": [say("user", ""), say("assistant", ""), say("user", " ")]},
    "foreign": {"messages": [say(role, FOREIGN) for role in ("user", "assistant", "user")]},
    "parts": {"messages": [say("user", [{"type": "text", "text": text} for text in "ab"])]},
    "echoed": {"messages": [ASK, say("assistant", "Sun.", tool_calls=None, refusal=None), ASK]},
    "tools": {"messages": [ASK], "tools": TOOLS},
    "system and tools": {"messages": [SYSTEM, *TURNS], "tools": TOOLS},
    "undescribed tool": {"messages": [ASK], "tools": [tool("clock")]},
    "round trip": {"messages": ROUND_TRIP, "tools": TOOLS},
    "after a round trip": {"messages": [SYSTEM, *ROUND_TRIP, *TURNS[1:]], "tools": TOOLS},
    "object arguments": {
        "messages": [
            ASK,
            say("assistant", "", tool_calls=[call("weather01", "weather", ARGUMENTS)]),
            result(WEATHER, "warm"),
        ],
        "tools": TOOLS,
    },
    "two calls": {
        "messages": [
            ASK,
            say("assistant", "Let me see.", tool_calls=[WEATHER, CLOCK]),
            result(CLOCK, "noon"),
            result(WEATHER, "warm"),
        ],
        "tools": TOOLS,
    },
    "reasoned call": {
        "messages": [ASK, {**ROUND_TRIP[1], "reasoning": "\nLook.\n"}, ROUND_TRIP[2]],
        "tools": TOOLS,
    },
    "reasoning": {
        "messages": [ASK, say("assistant", "Sun.", reasoning_content="Hm.")],
        "generate": False,
    },
    "reasoning in the text": {
        "messages": [ASK, say("assistant", "<think>\nHm.\n</think>\n\nSun."), ASK]
    },
    "no thinking": {"messages": TURNS, "variables": {"enable_thinking": False}},
    "variables": {
        "messages": [SYSTEM, ASK],
        "tools": TOOLS,
        "variables": {
            "enable_thinking": True,
            "reasoning_effort": "high",
            "date_string": "1 May 2026",
            "tools_in_user_message": False,
            "builtin_tools": ["browser", "python", "code_interpreter"],
        },
    },
}


def published_templates():
    """Yields each published template's name, with the files of a model that has it."""
    for path in [*sorted(TEMPLATES.glob("*.jinja")), *sorted(NEWER_TEMPLATES.glob("*.jinja"))]:
        files = {"chat_template.jinja": path.read_bytes(), "tokenizer_config.json": SPECIAL_TOKENS}
        yield path.stem, files


def published_tokenizers():
    """Returns each published tokenizer's files by name. The template is in their config."""
    models = {}
    with tarfile.open(ARCHIVE, "r|xz") as archive:
        for member in archive:
            path = Path(member.name)
            if member.isfile():
                files = models.setdefault(path.parent.name, {})
                files[path.name] = archive.extractfile(member).read()
    for name in "llama-2", "starcoder":  # these have no template
        models[name]["chat_template.jinja"] = (
            "{% for m in messages %}{{ bos_token + m.role }}: {{ m.content }} "
            "{{ eos_token }}{% endfor %}"
        )
    return dict(sorted(models.items()))
