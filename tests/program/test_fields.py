"""Request fields that other servers' clients send, and the tools that a model may call."""

from tests.program.scratch import ScratchCase
from tests.serve.server import END, PHRASES, saying, write_model
from tests.support.program import answer

HELLO = [{"role": "user", "content": "Hello"}]
WITHOUT_EFFECT = {
    "store": True,
    "request_id": "r1",
    "prompt_cache_retention": "24h",
    "keep_alive": -1,
    "cache_prompt": True,
    "chat_id": "c1",
    "verbosity": "medium",
    "bad_words": [],
    "reasoning_effort": "high",
    "typical_p": 1.0,
}
LLAMA_TEMPLATE = 'ipython "parameters" {{ tools | tojson }}{{ messages[0].content }}'


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


class Fields(ScratchCase):
    def chat(self, *requests, status=0, **model):
        folder = write_model(self.folder / "model", **model)
        base = {"messages": HELLO, "temperature": 0, "max_tokens": 4}
        requests = [base | request for request in requests]
        return answer("generate", folder, requests, status=status, back_end="cpu")

    def test_fields_that_change_nothing_are_accepted(self):
        plain, *others = self.chat({}, *({key: value} for key, value in WITHOUT_EFFECT.items()))
        self.assertEqual([line["token_ids"] for line in others], [plain["token_ids"]] * len(others))

    def test_values_that_would_change_the_answer_are_refused(self):
        requests = [{"verbosity": "low"}, {"best_of": 2}, {"typical_p": 0.5}]
        for request, line in zip(requests, self.chat(*requests, status=1), strict=True):
            self.assertIn(next(iter(request)), line["error"])

    def test_no_reasoning_effort_turns_thinking_off(self):
        off, on = ({"chat_template_kwargs": {"enable_thinking": flag}} for flag in (False, True))
        none = {"reasoning_effort": "none"}
        lengths = [line["usage"]["prompt_tokens"] for line in self.chat(none, off, none | on, {})]
        self.assertEqual(lengths[0::2], lengths[1::2])
        self.assertGreater(lengths[0], lengths[2])

    def test_only_a_strict_tool_needs_a_schema_that_can_be_enforced(self):
        schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
        strict = [tool(name, strict=name == "sub", parameters=schema) for name in ("add", "sub")]
        refused, lax, unused = self.chat(
            {"tools": strict},
            {"tools": strict[:1], "tool_choice": "required"},
            {"tools": strict, "tool_choice": "none"},
            status=1,
        )
        self.assertRegex(refused["error"], '"sub".*uniqueItems')
        self.assertFalse("error" in lax or "error" in unused)

    def test_a_call_to_a_tool_that_was_not_offered_stays_text(self):
        calls_add_and_sub = {"stop_token_ids": [0], **saying(*PHRASES[:4], 0)}
        one, neither = self.chat(
            {"tools": [tool("sub"), tool("ad")], **calls_add_and_sub},
            {"tools": [tool("adder")], **calls_add_and_sub},
        )
        self.assertEqual([call["function"]["name"] for call in one["tool_calls"]], ["sub"])
        self.assertIn('{"name": "add", "arguments": {"a": 1.50}}', one["text"])
        self.assertEqual((neither.get("tool_calls"), neither["finish_reason"]), (None, "stop"))

    def test_so_does_one_in_llamas_format(self):
        request = {"tools": [tool("sub")], **saying(*PHRASES[4:6], END)}
        (line,) = self.chat(request, template=LLAMA_TEMPLATE)
        self.assertEqual((line.get("tool_calls"), line["text"]), (None, "".join(PHRASES[4:6])))
