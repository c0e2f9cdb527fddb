"""The request fields that constrain or trim what is generated."""

import contextlib
import json
import random
import re

from tests.serve.server import END, PHRASES, Server, ServerCase, raw_request, read_reply, saying
from tests.support.program import answer

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "tide": {"enum": ["ebb", "flow"]},
        "hour": {"type": "integer", "minimum": 0, "maximum": 23},
    },
    "required": ["tide", "hour"],
    "additionalProperties": False,
}
UNENFORCEABLE = {"type": "array", "uniqueItems": True}


def tools_of(schema=SCHEMA, **more):
    functions = ({"name": name, "parameters": schema, **more} for name in ("add", "sub"))
    return [{"type": "function", "function": function} for function in functions]


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def matches_schema(text):
    value = json.loads(text)
    return (
        list(value) == ["tide", "hour"]
        and value["tide"] in ("ebb", "flow")
        and value["hour"] in range(24)
    )


# Each way to constrain the content, with a test of the text.
CONSTRAINTS = [
    (as_format(SCHEMA), matches_schema),
    ({"guided_json": SCHEMA}, matches_schema),
    ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, matches_schema),
    ({"guided_regex": "[a-c]{3}"}, re.compile("[a-c]{3}").fullmatch),
    ({"structured_outputs": {"regex": "[d-f]{2}"}}, re.compile("[d-f]{2}").fullmatch),
    ({"guided_choice": ["ab", "c"]}, re.compile("ab|c").fullmatch),
    ({"structured_outputs": {"choice": ["a", "bc"]}}, re.compile("a|bc").fullmatch),
    *(
        (field | {"logit_bias": dict.fromkeys(b"{}", 100)}, lambda text: json.loads(text) == {})
        for field in (
            {"response_format": {"type": "json_object"}},
            {"structured_outputs": {"json_object": True}},
        )
    ),
]
NO_REASONING = {"chat_template_kwargs": {"enable_thinking": False}}


class Constraints(ServerCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.share(ranks=2)

    def text_of(self, **fields):
        return self.server.complete(**{"prompt": "x"} | fields)["choices"][0]["text"]

    def test_content_over_http_and_in_files(self):
        common = {"n": 2, "seed": 1, "max_tokens": 200}
        inputs = {"prompt": "x"}, {"messages": HELLO, **NO_REASONING}
        cases = [
            (given | fields | common, test) for given in inputs for fields, test in CONSTRAINTS
        ]
        lines = answer("generate", self.model, [request for request, _ in cases])
        for (request, test), line in zip(cases, lines, strict=True):
            reply = (self.server.complete if "prompt" in request else self.server.chat)(**request)
            for choice in line["choices"] + reply["choices"]:
                text = choice["message"]["content"] if "message" in choice else choice["text"]
                self.assertEqual(choice["finish_reason"], "stop", request)
                self.assertTrue(test(text), (request, text))

    def test_a_cached_grammar_is_not_used_for_another_state_of_reasoning(self):
        fields = {"messages": HELLO, "guided_choice": ["yes"], **saying(PHRASES[0])}
        for variables, reasoning in ({}, "Hm"), (NO_REASONING, None), ({}, "Hm"):
            message = self.server.chat(**fields, **variables)["choices"][0]["message"]
            self.assertEqual(message.get("reasoning"), reasoning)

    def test_a_required_named_or_strict_call(self):
        opening = {"logit_bias": {ord("<"): 100}}
        named = {"type": "function", "function": {"name": "sub"}}
        for fields, names in (
            ({"tools": tools_of(), "tool_choice": "required"}, ("add", "sub")),
            ({"tools": tools_of(), "tool_choice": named}, ("sub",)),
            ({"tools": tools_of(strict=True), **as_format(SCHEMA), **opening}, ("add", "sub")),
        ):
            (choice,) = self.server.chat(
                messages=HELLO, parallel_tool_calls=False, seed=2, **NO_REASONING, **fields
            )["choices"]
            (call,) = choice["message"]["tool_calls"]
            self.assertEqual(choice["finish_reason"], "tool_calls")
            self.assertIn(call["function"]["name"], names)
            self.assertTrue(matches_schema(call["function"]["arguments"]), call)

    def test_a_call_that_is_cut_off_has_been_streamed_so_far(self):
        named = {"type": "function", "function": {"name": "sub"}}
        long = {"type": "object", "properties": {"a": {"const": "x" * 500}}, "required": ["a"]}
        chunks = self.server.chat(
            messages=HELLO,
            tools=tools_of(long),
            tool_choice=named,
            max_tokens=200,
            stream=True,
            **NO_REASONING,
        )
        first, *rest = [c for k in chunks for c in k["choices"][0]["delta"].get("tool_calls", [])]
        self.assertEqual((first["index"], first["function"]["name"]), (0, "sub"))
        self.assertTrue(all(set(piece) == {"index", "function"} for piece in rest))
        arguments = "".join(piece["function"]["arguments"] for piece in [first, *rest])
        self.assertRegex(arguments, r'^\{\s*"a":\s*"x{50,}$')
        self.assertEqual(chunks[-1]["choices"][0]["finish_reason"], "length")

    def test_a_call_in_a_namespace_gets_its_two_names_back(self):
        function = {"type": "function", "name": "f", "parameters": SCHEMA}
        request = {
            "input": "Hello",
            "tools": [{"type": "namespace", "name": "n", "tools": [function]}],
            "tool_choice": "required",
            "parallel_tool_calls": False,
        }
        (call,) = self.server.post("/v1/responses", request | NO_REASONING)["output"]
        self.assertEqual((call["namespace"], call["name"]), ("n", "f"))

    def test_fields_that_trim_or_ban(self):
        for fields, text in (
            (saying("a", "b", "c") | {"stop": "b", "include_stop_str_in_output": True}, "ab"),
            (saying("a", END - 1, "b") | {"skip_special_tokens": False}, "a<|im_start|>b"),
            (saying(END, "a", "b") | {"min_tokens": 1}, "a"),
            (saying("a", "b", "c") | {"bad_words": ["ab"]}, "acb"),
            (saying("a") | {"prompt": "wxyz", "truncate_prompt_tokens": 2, "echo": True}, "yza"),
        ):
            with self.subTest(fields):
                self.assertEqual(self.text_of(**fields), text)
        fitted = self.server.complete(
            prompt="x" * 20,
            max_tokens=65530,
            stop_token_ids=[97],
            logit_bias={97: 100},
            truncate_prompt_tokens=-1,
        )
        self.assertEqual(fitted["usage"]["prompt_tokens"], 6)

    def test_a_request_goes_first_only_if_the_server_lets_it(self):
        self.assertEqual(self.text_of(priority=5, **saying("a")), "a")
        urgent = {"prompt": "x", "priority": -1, **saying("a")}
        self.assert_refusal(self.server.call("/v1/completions", urgent), 400, "--scheduling-policy")
        self.assertEqual(answer("generate", self.model, [urgent])[0]["text"], "a")
        with Server(self.model, "--scheduling-policy", "priority") as server:
            self.assertEqual(server.complete(**urgent)["choices"][0]["text"], "a")

    def test_grammars_and_tools_have_memory_limits_and_a_tenant_s_copies_count_once(self):
        words = "|".join(random.Random(i).randbytes(8).hex() for i in range(900))
        endless = {"prompt": "x", "max_tokens": 60000, "stream": True, "logit_bias": {97: 100}}
        large = endless | {"guided_regex": f"({words})a*"}
        counters = "|".join(f".{{{1000 + i}}}{i}" for i in range(300))  # each "a" starts them all
        growing = endless | {"guided_regex": f".*a({counters})", "max_tokens": 99, "stream": False}
        options = "--max-body", "16KiB", "--threads", 1
        with Server(self.model, *options) as server, contextlib.ExitStack() as clients:

            def start(body, path="/v1/completions"):
                link = clients.enter_context(server.connect(raw_request(path, body)))
                return clients.enter_context(read_reply(link)).status

            self.assertEqual([start(large) for _ in range(5)], [200] * 5)
            self.assertIn(429, (start(large | {"cache_salt": str(i)}) for i in range(4)))
            self.assertEqual(start(endless | {"guided_regex": "a*"}), 200)
            self.assert_refusal(server.call("/v1/completions", growing), 429, "grammars")
            chat = endless | {"prompt": None, "messages": HELLO, "truncate_prompt_tokens": 1}
            tools = chat | {"tools": tools_of({"default": [{}] * 2000})}  # 1 MiB once parsed
            self.assertEqual([start(tools, "/v1/chat/completions") for _ in range(2)], [200, 429])
            clients.close()
            server.wait_until_empty()
            self.assertEqual(start(large | {"cache_salt": "new"}), 200)
            self.assertEqual(start(tools, "/v1/chat/completions"), 200)

    def test_usage_counts_drafts(self):
        request = {"prompt": "x", "guided_choice": ["a text that the grammar forces"]}
        usage = self.server.complete(max_tokens=99, **request)["usage"]
        self.assertGreater(usage["completion_tokens_details"]["accepted_prediction_tokens"], 9)
        for options, has_counts in ([], False), (["--draft", "ngram"], True):
            (line,) = answer("generate", self.model, [request], *options)
            self.assertEqual("completion_tokens_details" in line["usage"], has_counts)

    def test_refusals_name_the_field(self):
        unknown = {"type": "function", "function": {"name": "mul"}}
        for fields, *words in (
            (as_format(UNENFORCEABLE), "response_format.json_schema.schema: ", "uniqueItems"),
            ({"guided_json": "{"}, "guided_json: "),
            ({"guided_regex": "("}, "guided_regex: "),
            ({"guided_choice": []}, "guided_choice must"),
            ({"guided_regex": "a", **as_format(SCHEMA)}, "guided_regex", "response_format"),
            ({"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar is not"),
            ({"guided_whitespace_pattern": " "}, "guided_whitespace_pattern"),
            ({"response_format": {"type": "json_schema"}}, "response_format.json_schema is"),
            ({"tools": tools_of(), "tool_choice": unknown}, "tool_choice", "mul"),
            ({"tools": tools_of({"properties": {"a": UNENFORCEABLE}}, strict=True)}, '"add"'),
            ({"guided_regex": "a", "beam_width": 2}, "beam"),
            ({"guided_regex": "a", "bad_words": ["a"], **NO_REASONING}, "forbidden, by bad_words"),
            ({"bad_words": [" "]}, "bad_words[0]"),
            ({"min_tokens": 3, "max_tokens": 2}, "min_tokens"),
            ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ):
            with self.subTest(words):
                reply = self.server.call("/v1/chat/completions", {"messages": HELLO, **fields})
                self.assert_refusal(reply, 400, *words)
