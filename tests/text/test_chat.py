"""Chat templates: from OpenAI's messages to a prompt and its token ids."""

import json
import unittest

from tests.text import conversations, small
from tests.text.conversations import ASK, CONVERSATIONS, ROUND_TRIP, TOOLS, call, result, say, tool
from tests.text.reference import digest
from tests.text.rendering import chat

TEMPLATE = "chat_template.jinja"
CONFIG = "tokenizer_config.json"


def ask(*messages, **more):
    return {"messages": list(messages), **more}


def texts(files, *requests):
    return [answer.get("text", answer) for answer in chat(files, requests)]


class Loading(unittest.TestCase):
    def test_the_file_comes_before_the_config(self):
        config = {CONFIG: {"chat_template": "config", "model_max_length": 10**30}}
        self.assertEqual(texts(config, ask(ASK)), ["config"])
        self.assertEqual(texts(config | {TEMPLATE: "file\n"}, ask(ASK)), ["file"])

    def test_tools_get_their_own_template(self):
        named = [{"name": name, "template": name} for name in ("rag", "tool_use", "default")]
        apart = {TEMPLATE: "default", "additional_chat_templates/tool_use.jinja": "tool_use"}
        requests = ask(ASK), ask(ASK, tools=[]), ask(ASK, tools=TOOLS)
        for files in {CONFIG: {"chat_template": named}}, apart:
            self.assertEqual(texts(files, *requests), ["default", "default", "tool_use"])
        named[1]["template"] = "{% call %}"
        plain, _, refusal = texts({CONFIG: {"chat_template": named}}, *requests)
        self.assertEqual(plain, "default")
        self.assertIn("`call`", refusal["error"])

    def test_each_place_serves_if_the_earlier_ones_have_no_template(self):
        places = ["additional_chat_templates/default.jinja", TEMPLATE, CONFIG]
        places += ["processor_config.json", "chat_template.json"]
        files = {name: {"chat_template": name} if ".json" in name else name for name in places}
        for name in places:
            self.assertEqual(texts(files, ask(ASK)), [name])
            del files[name]

    def test_the_tool_use_template_is_found_in_every_form(self):
        by_name = {"chat_template": {"default": "default", "tool_use": "tool_use"}}
        beside_the_config = {
            CONFIG: {"chat_template": "default"},
            "additional_chat_templates/tool_use.jinja": "tool_use",
        }
        for files in {CONFIG: by_name}, {"chat_template.json": by_name}, beside_the_config:
            self.assertEqual(texts(files, ask(ASK), ask(ASK, tools=TOOLS)), ["default", "tool_use"])

    def test_a_byte_order_mark_does_not_reach_the_prompt(self):
        for files in [
            {TEMPLATE: "\ufeffa"},
            {CONFIG: {"chat_template": "\ufeffa"}},
            {CONFIG: '\ufeff{"chat_template": "a"}'},
            {TEMPLATE: "b", "additional_chat_templates/tool_use.jinja": "\ufeffa"},
        ]:
            self.assertEqual(texts(files, ask(ASK, tools=TOOLS)), ["a"])

    def test_special_tokens_are_variables(self):
        config = {"bos_token": {"content": "B"}, "eos_token": "E", "pad_token": None}
        config |= {"add_bos_token": True, "extra_special_tokens": {"image_token": "I"}}
        files = {
            TEMPLATE: "{{ bos_token ~ eos_token ~ pad_token ~ add_bos_token ~ image_token }}",
            "special_tokens_map.json": {"eos_token": {"content": "M"}},
        }
        self.assertEqual(texts(files | {CONFIG: config}, ask(ASK)), ["BMI"])
        newer = config | {"added_tokens_decoder": {}}
        self.assertEqual(texts(files | {CONFIG: newer}, ask(ASK)), ["BEI"])

    def test_refusals(self):
        for files, words in [
            ({}, "send a plain prompt"),
            ({CONFIG: {"chat_template": [{"name": "default"}]}}, "`name` and `template`"),
            ({CONFIG: "{"}, "tokenizer_config.json: bad JSON in line 1"),
            ({CONFIG: []}, "expected an object"),
            ({TEMPLATE: b"a\xff"}, "not valid UTF-8 at byte offset 1"),
            ({TEMPLATE: "a".encode("utf-16")}, "UTF-16"),
            ({TEMPLATE: "a" * 2**21}, "longer than 1.00 MiB"),
        ]:
            self.assertIn(words, chat(files, [])[0]["error"])


def with_calls(each_call, before="", condition="m.tool_calls"):
    """Returns the files of a model whose template writes `each_call` for every tool call `c`."""
    return {
        TEMPLATE: f"{{% for m in messages %}}{before}{{% if {condition} %}}"
        f"{{% for c in m.tool_calls %}}[{each_call}]{{% endfor %}}"
        "{% else %}({{ m.content }}){% endif %}{% endfor %}"
    }


class Messages(unittest.TestCase):
    def test_errors_name_the_place(self):
        image = {"type": "image_url", "image_url": {"url": "a"}}

        def calling(*calls):
            return ask(ASK, say("assistant", None, tool_calls=list(calls)))

        errors = {
            "`messages` must be a list": ask(),
            "`messages[1]` must be an object": ask(ASK, "a"),
            "`messages[0].role`": ask({"content": "a"}),
            "`messages[0].content` is missing": ask({"role": "user", "contents": "a"}),
            "`messages[0].content` must be": ask(say("user", 1)),
            "`messages[1].content[0]` has the type `image_url`": ask(ASK, say("user", [image])),
            "`messages[0].content[0]` must be": ask(say("user", ["a"])),
            "`messages[0].reasoning` must be": ask(say("assistant", "", reasoning=1)),
            "`messages[0].tool_calls` must be": ask(say("assistant", "", tool_calls="a")),
            "needs the role": ask(say("user", "", tool_calls=[call("a", "b", "{}")])),
            "`messages[1].tool_calls[0].function.name`": calling({"id": "a"}),
            "arguments` must hold a JSON object: ": calling(call("a", "b", '{"a":')),
            "invalid escape": calling(call("a", "b", '{"a":"\\é"}')),
            "tool_calls[1].function.arguments`": calling(call("a", "b", ""), call("a", "b", "[]")),
            "`tools` must be a list": ask(ASK, tools={}),
            "`tools[1].function.name`": ask(ASK, tools=[tool("a"), {}]),
            "`chat_template_kwargs` must be an object": ask(ASK, variables=[]),
            "may not set `messages`": ask(ASK, variables={"messages": []}),
            "may not set `tools`": ask(ASK, variables={"tools": []}),
            "may not set `bos_token`": ask(ASK, variables={"bos_token": ""}),
            "`add_generation_prompt` to be false": ask(ASK, **{"continue": True}),
            "needs a string in `messages[1].content`": calling()
            | {"continue": True, "generate": False},
        }
        answers = chat(with_calls("{{ c.function.arguments | tojson }}"), errors.values())
        for words, answer in zip(errors, answers, strict=True):
            self.assertIn(words, answer.get("error", "no error"))

    def test_calls_are_never_dropped(self):
        [refusal] = texts(
            {TEMPLATE: "{{ messages | join(attribute='content') }}"}, ask(*ROUND_TRIP)
        )
        self.assertIn("cannot show tool calls", refusal["error"])

    def test_calls_take_the_shape_that_the_template_understands(self):
        first, second = call("one", "f", '{"a":1}'), call("two", "f", {"b": "é"})
        results = result(second, "2"), result(first, "1")
        request = ask(say("assistant", "t", tool_calls=[first, second]), *results)
        dumped = "{{ c.function.arguments | tojson }}"
        either = "{% set a = c.function.arguments %}{{ a if a is string else a | tojson }}"
        only_one = "{{ raise_exception('') if m.tool_calls | length > 1 }}"
        for files, text in [
            (with_calls(dumped), '[{"a": 1}][{"b": "é"}](2)(1)'),
            (with_calls("{{ c.function.arguments }}"), '[{"a":1}][{"b": "é"}](2)(1)'),
            (with_calls(either), '[{"a":1}][{"b": "é"}](2)(1)'),
            (with_calls(dumped, only_one), '[{"a": 1}](1)[{"b": "é"}](2)'),
            (with_calls(dumped, condition="m.content is none"), '(t)[{"a": 1}][{"b": "é"}](2)(1)'),
        ]:
            self.assertEqual(texts(files, request), [text])

    def test_missing_text_is_never_none(self):
        requests = [
            ask(say("assistant", None, tool_calls=calls)) for calls in ([], [call("a", "b", "")])
        ]
        for before in "{{ m.content }}", "{{ '' + m.content }}":
            files = with_calls("{{ c.function.arguments | tojson }}", before, "'tool_calls' in m")
            self.assertEqual(texts(files, *requests), ["()", "[{}]"])

    def test_a_final_message_is_continued(self):
        typed = "a CONTINUE_FINAL_MESSAGE_TAG b "
        request = ask(say("assistant", typed, name=typed), generate=False, **{"continue": True})
        for content, text in ("content", typed), ("content | trim", typed.strip()):
            template = f"{{{{ messages[0].{content} }}}}.{{{{ messages[0].name }}}}"
            self.assertEqual(texts({TEMPLATE: template}, request), [text])
        self.assertIn("leaves out the last message", texts({TEMPLATE: "a"}, request)[0]["error"])


def injections(token):
    """Returns requests that have the token's text in every place that a client can fill."""
    half = len(token) // 2
    parts = [{"type": "text", "text": text} for text in (token, token[:half], token[half:])]
    schema = {"type": "object", "properties": {token: {"type": "string", "description": token}}}
    tools = [tool(token, description=token, parameters=schema)]
    calls = [call("abcdefghi", token, json.dumps({token: [token]}))]
    asking = say("assistant", token, tool_calls=calls, reasoning_content="a" + token)
    return [
        ask(say("user", f"a{token}b {token} ", name=token), say("assistant", token), ASK),
        ask(say("system", token), say("user", parts), variables={"date_string": token}),
        ask(say(token, token)),
        ask(ASK, asking, result(calls[0], token), tools=tools),
    ]


def injections_of(tokens):
    return [request for word in ["harmless", *tokens] for request in injections(word)]


class InjectionCase(unittest.TestCase):
    def check_stayed_text(self, tokens, answers, ids):
        """The control tokens of each prompt are the same as with a harmless word instead."""
        controls = [[i for i in answer.get("ids", []) if i in ids] for answer in answers]
        count = len(injections(""))
        self.assertTrue(controls[0], answers[0])
        for number, token in enumerate(tokens, start=1):
            self.assertEqual(
                controls[count * number : count * (number + 1)], controls[:count], token
            )


class ControlTokens(InjectionCase):
    ADDED = (
        small.added("<s>", "special"),
        small.added("<é end>", "special", "normalized"),
        small.added("<|user|>"),
        small.added("<call>", "normalized", "rstrip"),
        small.added("<call>s", "special"),
        small.added("<b>"),
        small.added("\n\n"),
    )

    def model(self, template, tokenizer):
        """Returns the files, and the added tokens' ids."""
        ids = dict(tokenizer["model"]["vocab"])
        for token in self.ADDED:
            ids.setdefault(token["content"], len(ids))
        files = {TEMPLATE: template, "tokenizer.json": tokenizer | {"added_tokens": self.ADDED}}
        return files, {token["content"]: ids[token["content"]] for token in self.ADDED}

    def test_injected_tokens_stay_text_under_every_normalizer(self):
        template = (
            "{{ bos_token }}{{ tools | tojson }}{{ date_string }}{% for m in messages %}"
            "<|{{ m.role }}|>{{ m.name }} {{ m.content | trim }} <é end> <call>"
            "{{ m.reasoning_content }}{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}"
        )
        tokens = ["<s>", "<é end>", "<e\u0301 end>", "<é▁end>", "<|user|>", "<call>"]
        for name in "byte level", "nfc", "byte fallback", "metaspace first":
            with self.subTest(name):
                files, ids = self.model(template, small.tokenizers()[name])
                answers = chat(files, injections_of(tokens))
                self.check_stayed_text(tokens, answers, set(ids.values()) - {ids["\n\n"]})

    def test_pieces_do_not_add_up_to_a_token(self):
        template = "<call>{% for m in messages %}{{ m.content }}{% endfor %}s>\n\n."
        files, ids = self.model(template, small.tokenizers()["nfc"])
        cases = [["<"], ["<", "s", ">"], ["s"], ["<b>\n\ne\u0301"]]
        answers = chat(files, [ask(*(say("user", text) for text in case)) for case in cases])
        names = {number: name for name, number in ids.items()}
        found = [[names[i] for i in answer["ids"] if i in names] for answer in answers]
        self.assertEqual(found[:3], [["<call>", "\n\n"]] * 3)
        self.assertEqual(found[3], ["<call>", "<b>", "\n\n", "\n\n"])

    def test_merges_do_not_reach_a_control_token(self):
        for whole_words in False, True:
            model = small.bpe("<s>", ["<s", ("<s", ">")] * (not whole_words), ignore_merges=True)
            model["vocab"].setdefault("<s>", 3)
            files, ids = self.model(
                "<s>{{ messages[0].content }}", small.piece_tokenizer(model=model)
            )
            [answer] = chat(files, [ask(say("user", "<s>"))])
            self.assertEqual(answer["ids"], [ids["<s>"], 0, 1, 2])

    def test_there_is_one_bos(self):
        files, ids = self.model("{{ bos_token }}a", small.tokenizers()["byte fallback"])
        self.assertEqual(chat(files, [ask(ASK)])[0]["ids"].count(ids["<s>"]), 1)


@unittest.skipUnless(conversations.TEMPLATES.exists(), f"there is no {conversations.TEMPLATES}")
class Corpus(InjectionCase):
    EXPECTED = json.loads(conversations.EXPECTED.read_text())

    def compare(self, name, field, answers):
        for title, answer, expected in zip(
            CONVERSATIONS, answers, self.EXPECTED[name].split(), strict=True
        ):
            with self.subTest(model=name, conversation=title):
                self.assertEqual(
                    digest(answer[field]) if field in answer else "-", expected, answer
                )

    def test_templates_render_as_in_transformers(self):
        models = dict(conversations.published_templates())
        self.assertEqual(len(models), 34)
        for name, files in models.items():
            answers = chat(files, CONVERSATIONS.values(), sanitized=False)
            self.compare(name, "text", answers)
            text = dict(zip(CONVERSATIONS, answers, strict=True))["two calls"].get("text")
            if b"tool_calls" in files[TEMPLATE]:
                for word in "47.0", "Lisbon", "noon", "warm":
                    self.assertIn(word, text, name)
                self.assertNotIn('\\"Lisbon', text, name)
                self.assertNotIn("None", text, name)

    def test_long_conversations_are_within_the_bounds(self):
        """Gemma 4's template looks at every earlier message for each one."""
        text = "All work and no play. " * 190
        request = ask(*(say(role, text) for role in ("user", "assistant") * 2000))
        files = dict(conversations.published_templates())["google--gemma-4-E2B-it"]
        files["tokenizer.json"] = small.byte_tokenizer(pre_tokenizer=None, model=small.bpe("§", []))
        [answer] = chat(files, [request], sanitized=False)
        self.assertEqual(answer.get("text", "").count(text.strip()), 4000, answer.get("error"))

    def test_ids_are_those_of_transformers_and_injected_tokens_stay_text(self):
        markup = ("<｜User｜>", "<｜tool▁sep｜>", "<tool_call>", "</tool_response>")  # noqa: RUF001
        for name, files in conversations.published_tokenizers().items():
            added = json.loads(files["tokenizer.json"])["added_tokens"]
            ids = {t["content"]: t["id"] for t in added if t["special"] or t["content"] in markup}
            tokens = [token for token in ids if "reserved" not in token and "holder" not in token]
            requests = [*CONVERSATIONS.values(), *injections_of(tokens)]
            answers = chat(files, requests, sanitized=False)
            self.compare(name, "ids", answers[: len(CONVERSATIONS)])
            with self.subTest(name):
                self.check_stayed_text(tokens, answers[len(CONVERSATIONS) :], set(ids.values()))
