"""Reasoning and tool calls in every form: recognition, parsing, grammars and earlier turns."""

import json
import random
import re
import unittest

from tests.support.program import THOROUGH
from tests.text import conversations, forms, rendering
from tests.text.conversations import ASK, call, result, say, tool

AUTO, NONE, REQUIRED, NAMED = range(4)
FORM_NUMBERS = {name: number for number, name in enumerate(forms.TEMPLATES, 1)}


def object_of(required=(), **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
STOP = object_of(["at"], at=STRING, hours={"type": "array", "items": {"type": "number"}})
TRIP = object_of(
    ["city"],
    city=STRING,
    days=INTEGER,
    Exact={"type": "boolean"},
    note={"anyOf": [STRING, {"type": "null"}]},
    stops={"type": "array", "items": {"$ref": "#/$defs/Stop"}},
    unit={"$ref": "#/$defs/Unit"},
) | {"$defs": {"Stop": STOP, "Unit": {"enum": ["C", "1"]}}}
TOOLS = [
    tool("plan", description="Plans.", parameters=TRIP, strict=True),
    tool("plan-2.now", description="Tells the time.", parameters=object_of(), strict=True),
]

NESTED = {
    "city": "Zürich 東京 🙂",
    "days": -3,
    "Exact": True,
    "note": None,
    "stops": [{"at": 'a "b" \\ }]', "hours": [1.5, 2, 1e-05]}, {"at": "", "hours": []}],
    "unit": "1",
}
LINES = {"city": "\n def f():\n\treturn '{a: [1]}' < 2\n\n", "Exact": False, "note": "nul"}
LOOKALIKES = {"city": "12", "note": "[1]", "stops": [{"at": "null"}]}
MARKUP = {"city": '<think> <tool_call> </tool_call> </function> ``` ) {"name": "plan"} <b>'}
# No grammar lets a value hold its own end marker, but the parser looks past one.
OWN_MARKER = {
    "city": "a\n</parameter>\nb </arg_value> c",
    "stops": [{"at": "</parameter></invoke>"}],
}
NO_ARGUMENTS = ("plan-2.now", {})
REASONING, TEXT = "Weigh <it>.\n\nTwice.", "One moment, é."

MESSAGES = {
    "nested": ("", "", [("plan", NESTED)]),
    "lines": ("", "", [("plan", LINES)]),
    "lookalikes": ("", "", [("plan", LOOKALIKES)]),
    "markup": ("", "", [("plan", MARKUP)]),
    "own marker": ("", "", [("plan", OWN_MARKER)]),
    "no arguments": ("", "", [NO_ARGUMENTS]),
    "several": ("", "", [("plan", {"city": ""}), NO_ARGUMENTS, ("plan", {"city": "b"})]),
    "reasoning": (REASONING, "", [NO_ARGUMENTS]),
    "text": ("", TEXT, [NO_ARGUMENTS]),
    "both": (REASONING, TEXT, [("plan", {"city": "a"})]),
    "answer": (REASONING, TEXT, []),
}
END_OF_TURN = re.compile(
    r"<\|(eot|im_end|eot_id|call|return|end_of_text)\|>|</s>|<\|tool_response>|<turn\|>|\[e~\["
    r"|<｜end▁of▁sentence｜>"  # noqa: RUF001
)


def ask_about(files, requests, **how):
    """Returns the answers to requests that by default have a question and the tools."""
    requests = [{"messages": [ASK], "tools": TOOLS} | request for request in requests]
    return rendering.chat(files, requests, **how)


def ask_form(form, **request):
    [answer] = ask_about(forms.files_of(forms.TEMPLATES[form]), [request])
    return answer


def assistant(reasoning, text, calls):
    calls = [call(f"abcdefgh{i}", name, json.dumps(a)) for i, (name, a) in enumerate(calls)]
    return say("assistant", text, reasoning_content=reasoning or None, tool_calls=calls)


def written_replies(files, messages):
    """Returns the text that the template itself writes for each message, with the variables under
    which its generation prompt leads up to that text."""
    settings = [{"enable_thinking": on, "thinking": on} for on in (True, False)]
    requests = [{"variables": variables} for variables in settings]
    for message in messages:
        finished = {"messages": [ASK, assistant(*message)], "generate": False}
        requests += [finished | {"variables": variables} for variables in settings]
    texts = [answer["text"] for answer in ask_about(files, requests, sanitized=False)]
    replies = []
    for i in range(2, len(texts), 2):
        which = 0 if texts[i].startswith(texts[0]) else 1
        prompt, text = texts[which], texts[i + which]
        if not text.startswith(prompt):  # MiniMax opens reasoning, but writes no empty one
            before = prompt.removesuffix("<think>\n")
            text = prompt + "</think>" + text.removeprefix(before)
        replies.append((END_OF_TURN.split(text.removeprefix(prompt))[0], settings[which]))
    return replies


def pieces_of_replies(files):
    """Returns a few replies as a list of their markers, words and other characters."""
    messages = [MESSAGES[title] for title in ("nested", "several", "both", "answer")]
    text = "".join(reply for reply, _ in written_replies(files, messages))
    return re.findall(r"\n?<[^<>]*>|\[[A-Z_/]+\]|\w+|.", text, re.DOTALL)


def summary(parts):
    """Returns the reasoning, the text and the calls, as MESSAGES has them."""
    reasoning, text = ("".join(p[1] for p in parts if p[0] == k) for k in ("reasoning", "content"))
    calls = [part for part in parts if part[0] == "call"]
    assert all(len(part) == 4 for part in calls), parts
    return reasoning, text, [(name, json.loads(arguments)) for _, name, _, arguments in calls]


class FormCase(unittest.TestCase):
    def check_round_trip(self, files, form, expected_of, **how):
        """`expected_of` takes a message, and returns the part that one reply can have."""
        replies = written_replies(files, MESSAGES.values())
        requests = [
            {"replies": [reply], "variables": variables, "constraint": {}, "every_cut": True}
            for reply, variables in replies
        ]
        answers = ask_about(files, requests, **how)
        for (title, message), (reply, _), answer in zip(
            MESSAGES.items(), replies, answers, strict=True
        ):
            with self.subTest(title, reply=reply):
                self.assertEqual(answer.get("form"), FORM_NUMBERS[form], answer)
                self.assertTrue(answer["takes_tools"])
                self.assertEqual(answer["whole"], answer["streamed"])
                # JSON text tells 1 from 1.0 and from true.
                self.assertEqual(
                    json.dumps(summary(answer["whole"][0]), sort_keys=True),
                    json.dumps(expected_of(*message), sort_keys=True),
                )
                self.assertTrue(answer["accepted"][0] or title == "own marker")


class RoundTrips(FormCase):
    def test_what_a_template_writes_is_parsed_back_and_is_in_the_grammar(self):
        for form, source in forms.TEMPLATES.items():

            def expected_of(reasoning, text, calls, form=form, source=source):
                return (
                    reasoning if re.search("m.thinking|p.thinking|m.reasoning", source) else "",
                    "" if form == "llama3" and calls else text,
                    calls[:1] if form == "harmony" else calls,
                )

            with self.subTest(form):
                self.check_round_trip(forms.files_of(source), form, expected_of, sanitized=THOROUGH)

    def test_an_unknown_form_is_not_taken_for_a_known_one(self):
        for calls in f"<tool_call>{forms.NAME} {forms.ARGUMENTS}", f"<act>{forms.OBJECT}</act>":
            [answer] = ask_about(forms.files_of(forms.template(forms.each_call(calls))), [{}])
            self.assertEqual(answer["form"], 0)


def calling(arguments, name="plan", identifier=""):
    return ["call", name, identifier, arguments]


def coder(**arguments):
    written = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function=plan>\n{written}</function>\n</tool_call>"


class Parsing(unittest.TestCase):
    def check(self, form, cases):
        """Each case is a reply, its parts, and its parts with streamed calls if they differ."""
        answer = ask_form(form, replies=[case[0] for case in cases], every_cut=True)
        self.assertNotIn("error", answer)
        for case, whole, streamed in zip(cases, answer["whole"], answer["streamed"], strict=True):
            self.assertEqual((whole, streamed), (case[1], case[-1]), case[0])

    def test_raw_values_get_their_types_from_the_schema(self):
        values = [
            (
                {"city": "true", "days": " 7 ", "unit": "1"},
                '{"city": "true", "days": 7, "unit": "1"}',
            ),
            ({"note": "None"}, '{"note": null}'),
            ({"note": "None yet", "days": "many"}, '{"note": "None yet", "days": "many"}'),
            ({"stops": r"""[{'at': 'it\'s "\xe9"'}]"""}, r"""{"stops": [{"at": "it's \"é\""}]}"""),
            ({"a": "1.50", "b": "[1", "c": '"d"'}, r'{"a": 1.50, "b": "[1", "c": "\"d\""}'),
        ]
        self.check("qwen3-coder", [(coder(**raw), [calling(typed)]) for raw, typed in values])

    def test_the_search_for_an_argument_s_type_is_bounded(self):
        """Past the limit, the schema counts as saying nothing, so the 7 is no longer a string."""
        for padding, arguments in (10, '{"a": "7"}'), (70000, '{"a": 7}'):
            schema = object_of(a=STRING | {"allOf": [True] * padding})
            tools = [tool("plan", parameters=schema)]
            answer = ask_form("qwen3-coder", tools=tools, replies=[coder(a=7)])
            self.assertEqual(answer["whole"], [[calling(arguments)]])

    def test_variants_that_models_write(self):
        empty = [calling("{}")]
        self.check(
            "qwen3-coder",
            [("So.\n<function=plan></function>\n</tool_call>", [["content", "So."], *empty])],
        )
        self.check(
            "mistral", [("[TOOL_CALLS] plan[CALL_ID]a1[ARGS] {}", [calling("{}", identifier="a1")])]
        )
        self.check(
            "kimi-k2",
            [
                (
                    "<|tool_calls_section_begin|>\n<|tool_call_begin|> functions.plan:12 "
                    "<|tool_call_argument_begin|>{}<|tool_call_end|>",
                    [calling("{}", identifier="functions.plan:12")],
                )
            ],
        )
        self.check("llama3", [('<|python_tag|>{"parameters": {}, "name": "plan"}', empty)])
        self.check(
            "olmo3",
            [
                (
                    "<function_calls>plan(city='a',note = None)",
                    [calling('{"city": "a", "note": null}')],
                )
            ],
        )
        self.check(
            "granite",
            [("<think>a</think><response> b </response>", [["reasoning", "a"], ["content", "b"]])],
        )
        analysis = "<|channel|>analysis<|message|>a<|end|><|start|>assistant"
        self.check(
            "harmony",
            [
                (" to=functions.plan<|channel|>commentary json<|message|>{}<|call|>", empty),
                ("<|channel|>analysis to=functions.plan code<|message|>{}", empty),
                (2 * analysis + "<|channel|>fin", [["reasoning", "aa"]]),
                ("<|channel|>final <|constrain|>json<|message|>{}<|eot|>", [["content", "{}"]]),
            ],
        )

    def test_a_call_that_goes_wrong(self):
        def case(reply, *streamed):
            return reply, [["content", reply]], list(streamed) or [["content", reply]]

        def incomplete(arguments):
            return [*calling(arguments), "incomplete"]

        start = '<tool_call>\n{"name": "plan", "arguments": '
        self.check(
            "hermes",
            [
                case(start),
                case(start.replace("plan", "other") + "{}}\n</tool_call>"),
                case(start + '{"days": [1, tr', incomplete('{"days": [1, ')),
                case(start + '{"days": x} Oh.', incomplete('{"days": '), ["content", "x} Oh."]),
                case(start + '{"a": "\\ud800"}}', incomplete('{"a": "'), ["content", '\\ud800"}}']),
                case(start + "{}} Oh.", calling("{}"), ["content", "Oh."]),
            ],
        )
        cut = coder(city="a", days=1).split("<parameter=days")[0]
        self.check("qwen3-coder", [case(cut, incomplete('{"city": "a'))])
        self.check(
            "mistral-list",
            [
                (
                    '[TOOL_CALLS][{"name": "plan", "arguments": {}}, {"name": "pl',
                    [calling("{}"), ["content", '{"name": "pl']],
                )
            ],
        )

    def test_only_markers_of_the_tokenizers_forms_are_kept(self):
        tokens = [
            token for token in forms.TOKENIZER["added_tokens"] if "channel" not in token["content"]
        ]
        files = forms.files_of("") | {"chat_template.jinja": "a"}
        files["tokenizer.json"] = forms.TOKENIZER | {"added_tokens": tokens}
        [answer] = ask_about(files, [{"replies": ["<|end|><|eot|><|python_tag|>[THINK]<|tool|>"]}])
        self.assertEqual(answer["generated"], ["[THINK]"])

    def test_damaged_replies_parse_alike_however_they_are_cut(self):
        chance = random.Random(3)
        for form, source in forms.TEMPLATES.items():
            files = forms.files_of(source)
            pieces = pieces_of_replies(files)
            replies = []
            for _ in range(1000 if THOROUGH else 25):
                kept = pieces[chance.choice([0, chance.randrange(len(pieces))]) :]
                kept = kept[: chance.randint(1, len(kept))]
                for _ in range(chance.randint(0, 3)):
                    at = chance.randrange(len(kept))
                    kept[at] = chance.choice(["", " ", kept[at] + chance.choice(pieces)])
                replies.append("".join(kept))
            [answer] = ask_about(files, [{"replies": replies}])
            self.assertNotIn("error", answer, form)
            for parts in answer["whole"] + answer["streamed"]:
                for part in parts:
                    if part[0] == "call" and part[-1] != "incomplete":
                        self.assertIsInstance(json.loads(part[3]), dict)


def is_valid(value, schema):
    """Validates a value under the few keywords that TOOLS has."""
    if "$ref" in schema:
        return is_valid(value, TRIP["$defs"][schema["$ref"].split("/")[-1]])
    if "anyOf" in schema:
        return any(is_valid(value, branch) for branch in schema["anyOf"])
    if "enum" in schema:
        return value in schema["enum"]
    if schema["type"] == "array":
        return isinstance(value, list) and all(is_valid(item, schema["items"]) for item in value)
    if schema["type"] == "object":
        known = schema["properties"]
        return (
            isinstance(value, dict)
            and set(schema["required"]) <= set(value) <= set(known)
            and all(is_valid(item, known[key]) for key, item in value.items())
        )
    if schema["type"] == "integer" and isinstance(value, float):
        return value.is_integer()
    types = {"string": [str], "integer": [int], "number": [int, float], "boolean": [bool]}
    return type(value) in types.get(schema["type"], [type(None)])


class Grammars(unittest.TestCase):
    def test_random_texts_of_a_grammar_are_parsed_into_what_it_promises(self):
        schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
        schemas["free"] = None
        tools = [*TOOLS, tool("free", parameters={"type": "object"})]
        constraints = [
            {"tool_choice": REQUIRED},
            {"tool_choice": NAMED, "tool_name": "plan"},
            {"tool_choice": REQUIRED, "single_call": True},
            {"tool_choice": NONE},
            {"schema_json": json.dumps(STOP)},
            {},
        ]
        for form, source in forms.TEMPLATES.items():
            files = forms.files_of(source)
            phrases = sorted(set(pieces_of_replies(files)))
            sampling = {"tools": tools, "samples": 300 if THOROUGH else 4, "phrases": phrases}
            requests = [sampling | {"constraint": constraint} for constraint in constraints]
            answers = ask_about(files, requests, sanitized=False)
            for constraint, answer in zip(constraints, answers, strict=True):
                self.assertNotIn("error", answer, (form, constraint))
                self.assertEqual(answer["whole"], answer["streamed"])
                for text, parts in zip(answer["generated"], answer["whole"], strict=True):
                    with self.subTest(form, constraint=constraint, text=text):
                        self.check_promise(constraint, schemas, *summary(parts)[1:])

    def check_promise(self, constraint, schemas, text, calls):
        for name, arguments in calls:
            self.assertTrue(not schemas[name] or is_valid(arguments, schemas[name]), arguments)
            self.assertEqual(name, constraint.get("tool_name", name))
        choice = constraint.get("tool_choice", AUTO)
        if choice == NAMED or "single_call" in constraint:
            self.assertEqual(len(calls), 1)
        if choice in (REQUIRED, NAMED):
            self.assertEqual((text, bool(calls)), ("", True))
        if choice == NONE:
            self.assertEqual(calls, [])
        if "schema_json" in constraint:
            self.assertTrue(not text if calls else is_valid(json.loads(text), STOP))

    def test_what_each_constraint_allows(self):
        def tagged(name, arguments):
            return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'

        plan, now = tagged("plan", '{"city": "a"}'), tagged("plan-2.now", "{}")
        replies = {
            "text": "yes",
            "object": '{"at": "a"}',
            "thought object": '<think>\nSo.</think>\n\n{"at": "a"}',
            "thought": "<think>So.",
            "plan": plan,
            "thought now": "<think>So.</think>" + now,
            "text plan": "So.\n" + plan,
            "both": plan + "\n" + now,
            "wrong": tagged("plan", '{"city": 1}'),
        }
        objects, calls = {"object", "thought object"}, {"plan", "thought now", "both"}
        expected = [
            ({}, {"text", "text plan", *objects, *calls}),
            ({"tool_choice": NONE}, {"text", *objects}),
            ({"tool_choice": REQUIRED}, calls),
            ({"tool_choice": REQUIRED, "single_call": True}, calls - {"both"}),
            ({"tool_choice": NAMED, "tool_name": "plan"}, {"plan"}),
            ({"schema_json": json.dumps(STOP)}, objects | calls),
            ({"json_object": True, "tool_choice": NONE}, objects),
            ({"regex": "y.s", "tool_choice": NONE}, {"text"}),
            ({"choices": ["no", "yes"]}, {"text", *calls}),
        ]
        requests = [{"constraint": c, "replies": list(replies.values())} for c, _ in expected]
        answers = ask_about(forms.files_of(forms.TEMPLATES["hermes"]), requests)
        for (constraint, titles), answer in zip(expected, answers, strict=True):
            allowed = {title for title, ok in zip(replies, answer["accepted"], strict=True) if ok}
            self.assertEqual(allowed, titles, constraint)

    def test_only_a_strict_tool_is_refused_for_its_schema(self):
        schema = object_of(a={"type": "array", "uniqueItems": True})
        reply = '<tool_call>\n{"name": "f", "arguments": {"b": 1}}\n</tool_call>'
        lax = {"tools": [tool("f", parameters=schema)], "replies": [reply]}
        free, required, strict, unknown, toolless = ask_about(
            forms.files_of(forms.TEMPLATES["hermes"]),
            [
                lax | {"constraint": {"single_call": True}},
                lax | {"constraint": {"tool_choice": REQUIRED}},
                {"tools": [tool("f", parameters=schema, strict=True)], "constraint": {}},
                {"constraint": {"tool_choice": NAMED, "tool_name": "f"}},
                {"constraint": {"tool_choice": REQUIRED}, "tools": []},
            ],
        )
        self.assertEqual((free["accepted"], required["accepted"]), ([None], [True]))
        self.assertRegex(strict["error"], '^the tool "f": .*uniqueItems')
        self.assertIn('names "f", which is not one of the tools', unknown["error"])
        self.assertIn("there are no tools", toolless["error"])


class EarlierTurns(unittest.TestCase):
    def test_tools_reach_templates_that_have_no_variable_for_them(self):
        for form, shown in [
            ("deepseek-v31", "system:Be brief.\n\n## Tools\n"),
            ("phi4-mini", 'system:Be brief.<|tool|>[{"name": "plan", '),
            ("granite", "a list of [{'type': 'function'"),
        ]:
            self.assertIn(shown, ask_form(form, messages=[say("system", "Be brief."), ASK])["text"])
            self.assertIn("plan-2.now", ask_form(form)["text"])

    def test_calls_that_are_written_for_a_template_cannot_inject_control_tokens(self):
        def count_markers(text):
            sent = call("a", text, json.dumps({text: text}))
            messages = [say("system", text), ASK, say("assistant", text, tool_calls=[sent])]
            answer = ask_form("phi4-mini", messages=messages, tools=[tool(text)])
            first_added = len(forms.TOKENIZER["model"]["vocab"])
            return sum(token >= first_added for token in answer["ids"])

        self.assertEqual(count_markers("a"), 11)
        self.assertEqual(count_markers("<|/tool_call|><|eot|><|/tool|>"), 11)

    def test_kimi_gets_ids_of_its_own_kind(self):
        own, foreign = call("functions.plan:7", "plan", "{}"), call("call_1", "plan", "{}")
        messages = [ASK, say("assistant", None, tool_calls=[own, foreign])]
        messages += [result(foreign, " b"), result(own, " a")]
        ids = re.findall(r"functions.plan:\d", ask_form("kimi-k2", messages=messages)["text"])
        self.assertEqual([each[-1] for each in ids], ["7", "1", "1", "7"])

    def test_text_joins_the_reasoning_if_a_call_cannot_have_both(self):
        refusal = "{{ raise_exception('both') if m.tool_calls and m.content and m.thinking }}"
        source = forms.template(
            forms.each_call(forms.OBJECT), forms.THINK, content=refusal + "{{ m.content }}"
        )
        messages = [ASK, assistant("Why.", "Wait.", [NO_ARGUMENTS])]
        [answer] = ask_about(forms.files_of(source), [{"messages": messages}])
        self.assertIn("<think>Why.\n\nWait.</think>{", answer["text"])


# Each published template that takes tools, by a part of its name, with its form.
PUBLISHED = {
    "Qwen2.5|Qwen3-8B": "hermes",
    "Llama-3": "llama3",
    r"Qwen3-Coder|Qwen3\.[56]": "qwen3-coder",
    r"GLM-4\.[56]": "glm45",
    r"GLM-4\.7|GLM-5": "glm47",
    "MiniMax": "minimax-m2",
    r"Nemo|v0\.3": "mistral-list",
    "Ministral|Medium|Devstral": "mistral",
    "DeepSeek-(V3$|R1)": "deepseek-v3",
    r"DeepSeek-V3\.1": "deepseek-v31",
    "Kimi": "kimi-k2",
    "gemma-4": "gemma4",
    "granite": "granite",
    "Olmo": "olmo3",
    "gpt-oss": "harmony",
}
SHOW_REASONING = r"Qwen3[-.][^C]|GLM|MiniMax|Ministral|Medium|gemma-4|gpt-oss"
SHOW_NO_TEXT_WITH_CALLS = r"Llama|Nemo|v0\.3|gpt-oss"


@unittest.skipUnless(conversations.NEWER_TEMPLATES.exists(), "the corpus is missing")
class Corpus(FormCase):
    def test_what_a_template_writes_is_parsed_back_and_is_in_the_grammar(self):
        with_tools = 0
        for name, files in conversations.published_templates():
            files["tokenizer.json"] = forms.TOKENIZER
            form = next((form for part, form in PUBLISHED.items() if re.search(part, name)), None)
            if not form:
                self.assertFalse(ask_about(files, [{}])[0]["takes_tools"], name)
                continue
            with_tools += 1

            def expected_of(reasoning, text, calls, name=name):
                if not re.search(SHOW_REASONING, name) or ("gemma-4-E2B" in name and not calls):
                    reasoning = ""
                if "gpt-oss" in name and calls:  # it writes the text as reasoning
                    reasoning = "\n\n".join(filter(None, [reasoning, text]))
                if name.endswith("DeepSeek-V3") and text:  # the calls go in the next message
                    calls = []
                if re.search(SHOW_NO_TEXT_WITH_CALLS, name) and calls:
                    text = ""
                if name.endswith("DeepSeek-V3"):  # it ends the turn after the second call
                    calls = calls[:2]
                if name.endswith("v0.3") and text:
                    text = " " + text
                return reasoning, text, calls[:1] if re.search("Llama|gpt-oss", name) else calls

            with self.subTest(name):
                self.check_round_trip(files, form, expected_of, sanitized=False)
        self.assertEqual(with_tools, 26)
