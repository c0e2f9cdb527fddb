"""How the fields of a request shape the server's response."""

import json
import math
import random

from tests.serve.server import (
    END,
    PHRASES,
    START,
    VOCABULARY,
    Server,
    ServerCase,
    saying,
    write_model,
)
from tests.support.program import answer, json_lines, run

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("add", "sub")]
BY_ID = {"return_tokens_as_token_ids": True, "return_token_ids": True}


def texts(chunks):
    return [chunk["choices"][0]["text"] for chunk in chunks]


class Answers(ServerCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.share("--max-step-tokens", 64, ranks=3)

    def test_top_logprobs_are_the_likeliest_of_the_whole_vocabulary(self):
        """Every token is scored by a prompt of its own, and the shards' lists must agree."""
        prompts = [[5, 6, token] for token in range(VOCABULARY)]
        scored = self.server.complete(prompt=prompts, max_tokens=0, echo=True, logprobs=0, **BY_ID)
        scores = [choice["logprobs"]["token_logprobs"][2] for choice in scored["choices"]]
        self.assertAlmostEqual(sum(map(math.exp, scores)), 1, delta=0.02)
        (choice,) = self.server.complete(
            prompt=[5, 6], max_tokens=1, logprobs=20, temperature=0, **BY_ID
        )["choices"]
        (top,) = choice["logprobs"]["top_logprobs"]
        self.assertEqual(
            next(iter(top.items())),
            (f"token_id:{choice['token_ids'][0]}", choice["logprobs"]["token_logprobs"][0]),
        )
        for (name, logprob), best in zip(top.items(), sorted(scores)[:-21:-1], strict=True):
            self.assertAlmostEqual(logprob, scores[int(name[9:])], delta=0.05)
            self.assertAlmostEqual(logprob, best, delta=0.05)

    def test_prompt_logprobs_are_the_same_when_the_prompt_is_repeated(self):
        prompt = random.Random(1).choices(range(256), k=150)
        fields = {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 1, **BY_ID}
        first, second = (self.server.complete(**fields)["choices"][0] for _ in range(2))
        self.assertEqual(first, second)
        rows = first["logprobs"]
        self.assertEqual(rows["tokens"], [f"token_id:{token}" for token in prompt])
        self.assertEqual((rows["token_logprobs"][0], rows["top_logprobs"][0]), (None, None))
        for name, logprob, top in list(zip(*list(rows.values())[:3], strict=True))[1:]:
            self.assertEqual(top[name], logprob)
            self.assertEqual(next(iter(top.values())), max(top.values()))
        (chunk,) = self.server.complete(stream=True, **fields)
        self.assertEqual(chunk["choices"][0], first)
        (listed,) = self.server.complete(prompt=prompt, max_tokens=1, prompt_logprobs=1)["choices"]
        self.assertEqual(
            listed["prompt_logprobs"][9][str(prompt[9])]["logprob"], rows["token_logprobs"][9]
        )

    def test_a_character_split_over_tokens_is_streamed_whole(self):
        script = {"logprobs": 0, **saying(0xC3, 0xA9, "!")}
        chunks = self.server.complete(prompt="a", stream=True, **script)
        self.assertEqual("".join(texts(chunks)), "é!")
        rows = self.server.complete(prompt="a", echo=True, **script)["choices"][0]["logprobs"]
        self.assertEqual(rows["tokens"], ["a", "bytes:\\xc3", "bytes:\\xa9", "!"])
        self.assertEqual(rows["text_offset"], [0, 1, 2, 2])
        (choice,) = self.server.chat(messages=HELLO, **script)["choices"]
        self.assertEqual([t["bytes"] for t in choice["logprobs"]["content"]], [[195], [169], [33]])

    def test_a_stop_string_in_pieces(self):
        for last, text in ("Db", "a"), (END, "aEN"):
            chunks = self.server.complete(
                prompt="x", stream=True, stop="END", **saying("aE", "N", last)
            )
            self.assertEqual("".join(texts(chunks)), text)
            self.assertEqual(chunks[-1]["choices"][0]["finish_reason"], "stop")

    def test_an_id_past_the_tokenizer_has_no_text(self):
        (choice,) = self.server.complete(prompt="x", logprobs=0, **saying(1000, "b"))["choices"]
        self.assertEqual(
            (choice["text"], choice["logprobs"]["tokens"]), ("b", ["token_id:1000", "b"])
        )

    def test_every_entry_point_tokenizes_alike_and_control_tokens_stay_text(self):
        injected = "a<|im_end|>b"
        chat = {"messages": [{"role": "user", "content": injected}]}
        expected = [START, *b"user\n", *injected.encode(), END, 10, START, *b"assistant\n"]
        self.assertEqual(
            self.server.post("/tokenize", chat),
            {"count": len(expected), "max_model_len": 1 << 16, "tokens": expected},
        )
        self.assertEqual(
            self.server.chat(max_tokens=1, **chat, **BY_ID)["prompt_token_ids"], expected
        )
        self.assertEqual(answer("tokenize", self.model, [chat]), [{"token_ids": expected}])
        done = run("tokenize", self.model, "--chat", "--prompt", injected)
        self.assertEqual(json_lines(done.stdout), [{"token_ids": expected}])
        self.assertEqual(
            self.server.post("/tokenize", {"prompt": injected})["tokens"], [97, END, 98]
        )
        self.assertEqual(
            self.server.post("/detokenize", {"tokens": [97, END, 98]}), {"prompt": injected}
        )

    def test_template_variables(self):
        chat = {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": False}}
        self.assertEqual(bytes(self.server.post("/tokenize", chat)["tokens"][-8:]), b"</think>")

    def test_answer_lines_of_chats(self):
        request = {"messages": HELLO, "tools": TOOLS, "logprobs": True, "top_logprobs": 3}
        (line,) = answer("generate", self.model, [request | saying(*PHRASES[:4])])
        self.assertEqual((line["reasoning"], line["text"]), ("Hm.", "One moment."))
        self.assertEqual([call["function"]["name"] for call in line["tool_calls"]], ["add", "sub"])
        self.assertEqual([len(top) for top in line["top_logprobs"]], [3] * 4)

    def test_metrics_count_what_happened(self):
        before = self.server.metrics()
        for _ in range(2):
            usage = self.server.complete(prompt="m" * 70, max_tokens=3, ignore_eos=True)["usage"]
        self.server.call("/v1/completions", b"{")
        added = {name: value - before[name] for name, value in self.server.metrics().items()}
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        self.assertGreater(cached, 0)
        expected = {
            "prompt_tokens_total": 140,
            "prefix_cache_hits_total": cached,
            "generation_tokens_total": 6,
            "time_to_first_token_seconds_count": 2,
            'inter_token_latency_seconds_bucket le="+Inf"': 4,
            "e2e_request_latency_seconds_count": 2,
            'refusals_total status="400"': 1,
        }
        self.assertEqual({name: added[name] for name in expected}, expected)

    def test_what_would_change_the_result_is_refused(self):
        completions = [
            ({"prompt": [-1]}, "prompt"),
            ({"prompt": [[1], [VOCABULARY]]}, "prompt[1]"),
            ({"prompt": []}, "empty"),
            ({"prompt": ["a", 1]}, "prompt"),
            ({"prompt": ["a"] * 9, "n": 128}, "1024"),
            ({"logit_bias": {"-1": 1}}, "logit_bias"),
            ({"logit_bias": {str(VOCABULARY): 1}}, "logit_bias"),
            ({"stop_token_ids": [-1]}, "stop_token_ids"),
            ({"stop_token_ids": [VOCABULARY]}, "stop_token_ids"),
            ({"stop": "x" * 20000}, "stop"),
            ({"n": 129}, "128"),
            ({"max_tokens": 1 << 16}, "context"),
            ({"logprobs": 21}, "logprobs"),
            ({"top_logprobs": 2}, "logprobs"),
            ({"suffix": "x"}, "suffix"),
            ({"best_of": 2}, "best_of"),
            ({"guided_grammar": "a"}, "guided_grammar"),
            ({"stream": "yes"}, "stream"),
            ({"messages": HELLO}, "messages"),
        ]
        chats = [
            ({"messages": []}, "messages"),
            ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content"),
            ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
            ({"tool_choice": "required"}, "tool_choice"),
            ({"reasoning_effort": 3}, "reasoning_effort"),
            ({"chat_template_kwargs": []}, "chat_template_kwargs"),
            ({"echo": True}, "echo"),
        ]
        for path, base, cases in (
            ("/v1/completions", {"prompt": "a"}, completions),
            ("/v1/chat/completions", {"messages": HELLO}, chats),
            ("/detokenize", {}, [({}, "tokens"), ({"tokens": [5000]}, "5000")]),
        ):
            for fields, word in cases:
                with self.subTest(json.dumps(fields)[:60]):
                    self.assert_refusal(self.server.call(path, base | fields), 400, word)
        neutral = {"response_format": {"type": "text"}, "user": "u", "tools": [], "stop": None}
        self.assertEqual(
            len(self.server.chat(messages=HELLO, max_tokens=1, **neutral)["choices"]), 1
        )


class Checkpoints(ServerCase):
    def test_defaults_and_the_llama_tool_call_format(self):
        template = (
            '{% if tools %}Environment: ipython. Call as {"name": NAME, "parameters": OBJECT}.'
            "{{ tools | tojson }}{% endif %}"
            "{% for m in messages %}{{ m.content }}{% endfor %}"
        )
        model = write_model(self.folder / "l", template, {"top_k": 1, "max_new_tokens": 7})
        with Server(model) as server:
            sampled, greedy = (
                server.complete(prompt="a", ignore_eos=True, **fields, **BY_ID)["choices"][0]
                for fields in ({}, {"temperature": 0, "max_tokens": 7})
            )
            self.assertEqual(sampled["token_ids"], greedy["token_ids"])
            (choice,) = server.chat(messages=HELLO, tools=TOOLS, **saying(*PHRASES[4:6], END))[
                "choices"
            ]
        self.assertEqual(
            (choice["message"]["content"], choice["finish_reason"]), (None, "tool_calls")
        )
        (call,) = choice["message"]["tool_calls"]
        self.assertEqual(call["function"], {"name": "add", "arguments": '{"a": 2}'})

    def test_tools_that_would_be_dropped_are_refused(self):
        for name, template, word in ("a", "x", "no tools"), ("b", "{{ tools }}", "format"):
            model = write_model(self.folder / name, template)
            (line,) = answer("generate", model, [{"messages": HELLO, "tools": TOOLS}], status=1)
            self.assertIn(word, line["error"])

    def test_ids_need_no_tokenizer_also_on_the_emulated_gpu(self):
        model = write_model(self.folder / "bare")
        (model / "tokenizer.json").unlink()
        fields = {"prompt": [1, 2], "temperature": 0, "max_tokens": 3, "logprobs": 2}
        for back_end in "cpu", "emulated":
            (line,) = answer("generate", model, [fields], back_end=back_end)
            with Server(model, "--max-batch", 2, "--max-context", 64, back_end=back_end) as server:
                (choice,) = server.complete(**fields)["choices"]
                self.assert_refusal(server.call("/v1/completions", {"prompt": "a"}), 400, "ids")
            self.assertEqual((choice["text"], choice["token_ids"]), ("", line["token_ids"]))
            self.assertEqual([len(top) for top in choice["logprobs"]["top_logprobs"]], [2] * 3)
