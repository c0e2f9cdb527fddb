"""OpenAI's Responses API and Anthropic's Messages API, on the wire."""

import itertools
import json

from tests.serve.server import (
    END,
    PHRASES,
    TEMPLATE,
    ServerCase,
    bearer,
    named_events_of,
    saying,
    write_model,
)

RESPONSES, MESSAGES, CHAT = "/v1/responses", "/v1/messages", "/v1/chat/completions"
KEY = {"x-api-key": "one"}
CONTEXT = 1024
HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "number"}}}
CACHED = {"cache_control": {"type": "ephemeral"}}

# Reasoning, a text and two calls. The first call's arguments come in two pieces.
SCRIPT = saying(*PHRASES[:4], 0) | {"stop_token_ids": [0]}
RESPONSES_SCRIPT = {"max_output_tokens" if k == "max_tokens" else k: v for k, v in SCRIPT.items()}
RESPONSES_TOOLS = [{"type": "function", "name": n, "parameters": SCHEMA} for n in ("add", "sub")]
MESSAGES_TOOLS = [{"name": name, "input_schema": SCHEMA} for name in ("add", "sub")]

# This template shows all of a conversation, and then refuses it, so that the error has the text.
SHOWING_TEMPLATE = (
    "{% if show %}{{ raise_exception({'messages': messages, 'tools': tools, 'variables': "
    "[enable_thinking, thinking_budget, reasoning_effort] | select('defined') | list} | tojson) }}"
    "{% endif %}" + TEMPLATE
)


def kinds_of(events):
    """Returns the events' types, with each run of one type once."""
    names = (event["type"].removeprefix("response.") for event in events)
    return " ".join(name for name, _ in itertools.groupby(names))


def without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]


def call_of(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class Translations(ServerCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.model = write_model(cls.folder / "showing", SHOWING_TEMPLATE)
        keys = "--api-key", "one", "--api-key", "two"
        cls.share(*keys, "--max-context", CONTEXT, "--max-response", "64KiB", "--max-body", "1MiB")

    def post(self, path, **body):
        return self.server.post(path, body, KEY)

    def error_of(self, path, body, status=400, headers=KEY):
        reply = self.server.call(path, body, headers)
        self.assertEqual(reply.status, status, reply.text)
        return json.loads(reply.text)["error"]

    def shown(self, path, **body):
        """Returns what the chat template gets of a request."""
        message = self.error_of(path, body | {"chat_template_kwargs": {"show": True}})["message"]
        return json.JSONDecoder().raw_decode(message, message.index("{"))[0]

    def test_a_request_like_codex_s_becomes_a_chat(self):
        def message(role, kind, text):
            return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

        function = {"type": "function", "name": "f", "strict": False, "parameters": {}}
        thought = [{"type": "reasoning_text", "text": "Hm"}]
        call = {"type": "function_call", "name": "f", "arguments": "{}"}
        shown = self.shown(
            RESPONSES,
            instructions="A",
            input=[
                message("developer", "input_text", "B"),
                message("user", "input_text", "C"),
                {"role": "user", "content": "D"},
                {"type": "reasoning", "summary": [], "content": thought, "encrypted_content": None},
                message("assistant", "output_text", "E"),
                call | {"call_id": "1"},
                call | {"call_id": "2", "namespace": "n"},
                {"type": "function_call_output", "call_id": "1", "output": "F"},
                {"type": "function_call_output", "call_id": "2", "output": []},
                message("developer", "input_text", "G"),
            ],
            tools=[
                function,
                {"type": "namespace", "name": "n", "description": "N", "tools": [function]},
            ],
            tool_choice="auto",
            parallel_tool_calls=False,
            reasoning={"effort": "low", "summary": "auto"},
            store=False,
            include=["reasoning.encrypted_content"],
            prompt_cache_key="thread",
            client_metadata={"a": "b"},
        )
        chat = [
            {"role": "system", "content": "A\n\nB"},
            {"role": "user", "content": "C\n\nD"},
            {
                "role": "assistant",
                "content": "E",
                "reasoning_content": "Hm",
                "tool_calls": [call_of("1", "f", "{}"), call_of("2", "n__f", "{}")],
            },
            {"role": "tool", "tool_call_id": "1", "content": "F"},
            {"role": "tool", "tool_call_id": "2", "content": ""},
            {"role": "user", "content": "G"},
        ]
        functions = [{"name": "f"}, {"name": "n__f", "description": "N\n\n"}]
        tools = [{"type": "function", "function": f | {"parameters": {}}} for f in functions]
        expected = self.shown(CHAT, messages=chat, tools=tools, reasoning_effort="low")
        self.assertEqual(shown, expected)

    def test_a_request_like_claude_code_s_becomes_a_chat(self):
        def text(words):
            return {"type": "text", "text": words, **CACHED}

        result = {"type": "tool_result", "tool_use_id": "1", "is_error": True}
        request = {
            "system": [text("x-anthropic-billing-header: cch=1;"), text("A"), text("B")],
            "messages": [
                {"role": "user", "content": [text("C"), text("D")]},
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "Hm", "signature": "any"},
                        {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}},
                    ],
                },
                {"role": "user", "content": [result | {"content": [text("E")]}, text("F")]},
            ],
            "tools": [{"name": "f", "description": "G", "input_schema": {}, **CACHED}],
            "metadata": {"user_id": "u"},
            "thinking": {"type": "enabled", "budget_tokens": 31999},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
        }
        function = {"name": "f", "description": "G", "parameters": {}}
        chat = {
            "messages": [
                {"role": "system", "content": "A\n\nB"},
                {"role": "user", "content": "C\n\nD"},
                {
                    "role": "assistant",
                    "reasoning_content": "Hm",
                    "tool_calls": [call_of("1", "f", {"a": 1})],
                },
                {"role": "tool", "tool_call_id": "1", "content": "Error:\n\nE"},
                {"role": "user", "content": "F"},
            ],
            "tools": [{"type": "function", "function": function}],
        }
        self.assertEqual(
            self.shown(MESSAGES + "?beta=true", max_tokens=32000, **request),
            self.shown(CHAT, **chat) | {"variables": [True, 31999, "high"]},
        )
        self.assertEqual(self.shown(MESSAGES, messages=HELLO)["variables"], [False])
        count = self.post(MESSAGES + "/count_tokens", **request)["input_tokens"]
        usage = self.post(MESSAGES, max_tokens=1, **request)["usage"]
        self.assertEqual(usage["input_tokens"] + usage["cache_read_input_tokens"], count)

    def test_a_final_assistant_message_is_continued(self):
        messages = [*HELLO, {"role": "assistant", "content": "Well"}]
        self.assertEqual(
            self.post(MESSAGES + "/count_tokens", messages=messages)["input_tokens"],
            self.post("/tokenize", messages=messages, continue_final_message=True)["count"],
        )

    def test_a_response_whole_and_streamed(self):
        request = {"input": "Hello", "tools": RESPONSES_TOOLS, **RESPONSES_SCRIPT}
        whole, events = (
            self.post(RESPONSES, **request),
            self.post(RESPONSES, stream=True, **request),
        )
        thought, message, *calls = whole["output"]
        self.assertEqual(thought["content"], [{"type": "reasoning_text", "text": "Hm."}])
        self.assertEqual(message["content"][0]["text"], "One moment.")
        self.assertEqual(
            [(call["name"], json.loads(call["arguments"])) for call in calls],
            [("add", {"a": 1.5}), ("sub", {})],
        )
        self.assertEqual((whole["status"], whole["tools"]), ("completed", RESPONSES_TOOLS))
        self.assertEqual(whole["usage"]["output_tokens"], 5)
        self.assertIn(whole["usage"]["output_tokens_details"]["reasoning_tokens"], (2, 3))

        text = "output_item.added content_part.added {0}.delta {0}.done content_part.done "
        call = "output_item.added {0}.delta {0}.done ".format("function_call_arguments")
        items = [text.format("reasoning_text"), text.format("output_text"), call, call]
        self.assertEqual(
            kinds_of(events),
            f"created in_progress {''.join(i + 'output_item.done ' for i in items)}completed",
        )
        self.assertEqual([e["sequence_number"] for e in events], list(range(len(events))))
        output = events[-1]["response"]["output"]
        self.assertEqual(without_ids(output), without_ids(whole["output"]))
        self.assertEqual([e["item"] for e in events if e["type"].endswith("item.done")], output)
        for item in output:
            pieces = [e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"]]
            self.assertEqual("".join(pieces), item.get("arguments") or item["content"][0]["text"])

        *_, last = self.post(RESPONSES, stream=True, **request | {"max_output_tokens": 1})
        self.assertEqual(last["type"], "response.incomplete")
        self.assertEqual(last["response"]["incomplete_details"], {"reason": "max_output_tokens"})
        self.assertEqual(last["response"]["output"][0]["status"], "incomplete")

    def test_a_message_whole_and_streamed(self):
        request = {"messages": HELLO, "tools": MESSAGES_TOOLS, "thinking": {"type": "adaptive"}}
        whole = self.post(MESSAGES, **request, **SCRIPT)
        expected = [
            {"type": "thinking", "thinking": "Hm.", "signature": "lockstep:"},
            {"type": "text", "text": "One moment."},
            {"type": "tool_use", "name": "add", "input": {"a": 1.5}},
            {"type": "tool_use", "name": "sub", "input": {}},
        ]
        self.assertEqual(without_ids(whole["content"]), expected)
        events = self.post(MESSAGES, stream=True, **request, **SCRIPT)
        block = "content_block_start content_block_delta content_block_stop "
        self.assertEqual(kinds_of(events), f"message_start {block * 4}message_delta message_stop")
        self.assertEqual(events[-2]["delta"], {"stop_reason": "tool_use", "stop_sequence": None})
        self.assertEqual(events[-2]["usage"]["output_tokens"], 5)
        for index, block in enumerate(expected):
            deltas = [e["delta"] for e in events if e.get("index") == index and "delta" in e]
            for key in set(block) - {"type", "name"}:
                joined = "".join(
                    d.get("partial_json" if key == "input" else key, "") for d in deltas
                )
                self.assertEqual(json.loads(joined) if key == "input" else joined, block[key])

        request["thinking"]["display"] = "omitted"
        hidden = self.post(MESSAGES, **request, **SCRIPT)["content"][:2]
        self.assertEqual(hidden[0]["thinking"], "")
        again = self.shown(MESSAGES, messages=[*HELLO, {"role": "assistant", "content": hidden}])
        self.assertEqual(again["messages"][1]["reasoning_content"], "Hm.")

    def test_stop_reasons(self):
        long = [{"role": "user", "content": "x" * (CONTEXT - 40)}]
        for fields, reason, sequence in (
            (saying("a", 0) | {"stop_token_ids": [0]}, "end_turn", None),
            (saying("a", "b"), "max_tokens", None),
            (saying("a", "b", "c") | {"stop_sequences": ["x", "b"]}, "stop_sequence", "b"),
            (
                {"messages": long, "max_tokens": 32000, "ignore_eos": True},
                "model_context_window_exceeded",
                None,
            ),
        ):
            reply = self.post(MESSAGES, **{"messages": HELLO} | fields)
            self.assertEqual((reply["stop_reason"], reply["stop_sequence"]), (reason, sequence))

    def test_errors_name_the_client_s_fields(self):
        image = [{"role": "user", "content": [{"type": "image"}]}]
        call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "["}
        unenforceable = {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}
        responses = [
            ({"previous_response_id": "r"}, "previous_response_id is not supported"),
            ({"conversation": "c"}, "conversation is not supported"),
            ({"background": True}, "background must be false"),
            ({"tools": [{"type": "web_search"}]}, 'tools[0].type must be "function" or'),
            ({"tools": [{"type": "function"}]}, "tools[0].name is missing"),
            ({"tool_choice": {"type": "mcp"}}, "tool_choice.type must"),
            ({"input": image}, "input[0].content[0].type must"),
            ({"input": [*HELLO, *HELLO, call]}, "`input[2]` must hold a JSON object"),
            ({"input": [{"type": "item_reference"}]}, "input[0].type must"),
            ({"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "input[0].encrypted"),
            ({"input": "x" * CONTEXT}, "in the input"),
            ({"max_output_tokens": -1}, "max_output_tokens must"),
            ({"max_tokens": 1}, "max_tokens is not supported"),
            ({"include": ["message.output_text.logprobs"]}, "include cannot"),
            ({"truncation": "auto"}, "truncation must"),
            ({"text": {"verbosity": "low"}}, "text.verbosity must"),
            ({"text": {"format": unenforceable}}, "text.format.schema: "),
            ({"reasoning": {"effort": 1}}, "reasoning.effort must"),
        ]
        messages = [
            ({"messages": []}, "messages must"),
            ({"messages": image}, "messages[0].content[0].type must"),
            ({"system": 1}, "system must"),
            ({"stop_sequences": [""]}, "stop_sequences must"),
            ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type must"),
            ({"tools": [{"name": "f"}]}, "tools[0].input_schema is missing"),
            ({"tool_choice": {"type": "any"}}, "tool_choice asks for a call"),
            ({"mcp_servers": []}, "mcp_servers is not supported"),
            ({"context_management": {"edits": [{"type": "compact"}]}}, "management.edits[0].type"),
            ({"output_config": {"format": unenforceable}}, "output_config.format.schema: "),
            ({"system": "x" * CONTEXT}, "prompt is too long: "),
        ]
        for path, base, cases in (
            (RESPONSES, {"input": "Hello"}, responses),
            (MESSAGES, {"messages": HELLO, "max_tokens": 1}, messages),
        ):
            for fields, words in cases:
                with self.subTest(words):
                    self.assertIn(words, self.error_of(path, base | fields)["message"])

    def test_the_guards_hold_in_anthropic_s_shape(self):
        body = {"messages": HELLO, "max_tokens": 1}
        for sent, headers, status, kind in (
            (body, {"x-api-key": "none"}, 401, "authentication_error"),
            (None, {}, 401, "authentication_error"),
            (body | {"model": "other"}, KEY, 404, "not_found_error"),
            (b" " * (1 << 20) + b"{}", KEY, 413, "request_too_large"),
            (b"{", KEY, 400, "invalid_request_error"),
        ):
            reply = self.server.call(MESSAGES, sent, headers)
            error = json.loads(reply.text)
            self.assertEqual(
                (reply.status, error["type"], error["error"]["type"]), (status, "error", kind)
            )
            self.assertEqual(reply.getheader("Request-Id"), reply.getheader("X-Request-Id"))

    def test_each_key_has_its_own_prefixes_by_either_header(self):
        body = {"messages": [{"role": "user", "content": "private " * 9}], "max_tokens": 1}
        usages = [
            self.server.post(MESSAGES, body, key)["usage"]
            for key in (KEY, {"x-api-key": "two"}, bearer("one"))
        ]
        self.assertEqual([u["cache_read_input_tokens"] > 0 for u in usages], [False, False, True])

    def test_what_a_stream_keeps_counts_against_the_limit(self):
        endless = {"stream": True, "logit_bias": {END + 4: 100}}  # a token of 90 bytes
        for path, body in (RESPONSES, {"input": "a"}), (MESSAGES, {"messages": HELLO}):
            events = named_events_of(self.server.call(path, body | endless, KEY).text)
            self.assertIn("--max-response", events[-1]["error"]["message"])
            if path == RESPONSES:
                self.assertEqual(events[-1]["sequence_number"], len(events) - 1)
        self.assertIn(
            "--max-response",
            self.error_of(RESPONSES, {"input": "a", "metadata": {"a": "x" * 70000}})["message"],
        )
