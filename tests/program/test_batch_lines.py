"""`generate --input` with the lines of OpenAI's Batch API."""

import json

from tests.serve.server import END, ServerCase, saying
from tests.support.program import answer, json_lines, run

MESSAGES = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "name": "f", "parameters": {"default": 37.774929500001}}


def line(custom_id, url="/v1/chat/completions", **body):
    body = body or {"model": "any", "messages": MESSAGES, "stream": True, **saying("aE", END)}
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


class BatchLines(ServerCase):
    def generate(self, lines, *options, status=0):
        text = "".join(
            (each if isinstance(each, str) else json.dumps(each)) + "\n" for each in lines
        )
        done = run("generate", self.model, "--input", "-", *options, stdin=text)
        self.assertEqual(done.returncode, status, done.stderr)
        return done

    def test_each_endpoint_answers_as_the_server_would(self):
        lines = [
            line("chat"),
            line("many", "/v1/completions", prompt=list("uvwxyz"), echo=True, **saying("Db")),
            line("responses", "/v1/responses", input="Hi", max_output_tokens=2, tools=[TOOL]),
            line("messages", "/v1/messages", messages=MESSAGES, max_tokens=2),
            line("tokens", "/tokenize", prompt="ab"),
            {"id": "plain", "custom_id": None, "prompt": "a", **saying("Db")},
        ]
        *answers, plain = json_lines(self.generate(lines, "--max-queue", 2).stdout)
        self.assertEqual((plain["id"], plain["text"]), ("plain", "Db"))
        for request, given in zip(lines, answers, strict=False):
            self.assertEqual(list(given), ["id", "custom_id", "response", "error"])
            self.assertEqual((given["custom_id"], given["error"]), (request["custom_id"], None))
            self.assertEqual(given["response"]["status_code"], 200)
        chat, many, responses, messages, tokens = (each["response"]["body"] for each in answers)
        self.assertEqual(chat["choices"][0]["message"]["content"], "aE")
        self.assertEqual([each["text"] for each in many["choices"]], [c + "Db" for c in "uvwxyz"])
        self.assertEqual((responses["object"], messages["type"]), ("response", "message"))
        self.assertEqual(responses["tools"], [TOOL])
        self.assertEqual(tokens["tokens"], list(b"ab"))

    def test_tokenize_gives_the_prompt_of_each_endpoint(self):
        no_thinking = {"chat_template_kwargs": {"enable_thinking": False}}
        lines = [
            {"id": "plain", "messages": MESSAGES, "truncate_prompt_tokens": -1, **no_thinking},
            line("chat", messages=MESSAGES, guided_regex="a", **no_thinking),
            line("responses", "/v1/responses", input="Hi", **no_thinking),
            line("messages", "/v1/messages", messages=MESSAGES, max_tokens=2),
            line("none", "/detokenize", tokens=[97]),
        ]
        plain, *answers, refused = answer("tokenize", self.model, lines, status=1)
        self.assertIn(b"Hi", bytes(token for token in plain["token_ids"] if token < 256))
        for name, tokenized in zip(("chat", "responses", "messages"), answers, strict=True):
            self.assertEqual(tokenized, {"custom_id": name, "token_ids": plain["token_ids"]})
        self.assertEqual(refused, {"custom_id": "none", "error": "line 5: it has no prompt"})

    def test_bad_lines_get_errors_in_the_same_format(self):
        cases = [
            ("{", "invalid_json_line", "JSON"),
            ({}, "invalid_request", "custom_id"),
            (line(7), "invalid_request", "custom_id"),
            (line("good"), "duplicate_custom_id", "line 1 already"),
            (line("a", "/v1/embeddings"), "invalid_url", "/v1/embeddings"),
            ({**line("b"), "method": "GET"}, "invalid_request", "POST"),
            ({**line("c"), "body": []}, "invalid_request", "an object"),
            ({**line("d"), "seed": 1}, "invalid_request", "into its body"),
            (
                line("e", messages=MESSAGES, max_tokens=1 << 20),
                "context_length_exceeded",
                "context",
            ),
        ]
        done = self.generate([line("good"), *(case[0] for case in cases)], status=1)
        good, *answers = json_lines(done.stdout)
        self.assertIsNone(good["error"])
        for number, ((_, code, words), given) in enumerate(zip(cases, answers, strict=True), 2):
            self.assertEqual(given["error"]["code"], code)
            self.assertRegex(given["error"]["message"], f"^line {number}: .*{words}")
        self.assertEqual([each["response"] for each in answers[:-1]], [None] * (len(cases) - 1))
        self.assertEqual(answers[-1]["response"]["status_code"], 400)

    def test_a_job_resumes_unless_its_template_or_a_limit_has_changed(self):
        output, template = self.folder / "answers.jsonl", self.folder / "given.jinja"
        template.write_text("[{{ messages[-1].content }}]")
        options = ["--output", output, "--chat-template", template, "--max-output-tokens", 3]
        cut = line("cut", messages=MESSAGES, ignore_eos=True)
        kept = [cut, line("tokens", "/tokenize", prompt="a"), line("a")]
        self.generate([line("b", "/nowhere"), *kept, line("a")], *options, status=1)
        before = json_lines(output.read_text())

        done = self.generate([line("b"), *kept], *options)
        self.assertIn("Resuming 3 of 4", done.stderr)
        first, *rest = json_lines(output.read_text())
        self.assertEqual((first["custom_id"], first["error"], rest), ("b", None, before[1:4]))

        done = self.generate([line("b"), *kept], *options[:-1], 4, status=1)
        self.assertIn("its line 2 could change", done.stderr)
        template.write_text("({{ messages[-1].content }})")
        done = self.generate([line("b"), *kept], *options, status=1)
        self.assertIn("another chat template", done.stderr)
