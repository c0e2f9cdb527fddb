"""The official openai package against two ranks."""

import json
import unittest
from typing import Literal

from tests.serve.server import PHRASES, Server, ServerCase, saying
from tests.support.program import answer, real_model

try:
    import openai
    import pydantic
except ImportError:
    openai = None
else:

    class Tide(pydantic.BaseModel):
        """Every value is short, so even random weights come to an end."""

        state: Literal["ebb", "flow"]
        hour: int = pydantic.Field(ge=0, le=23)
        is_spring: bool | None


HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
    for name in ("add", "sub")
]


NO_REASONING = {"chat_template_kwargs": {"enable_thinking": False}}


def client_of(server, key="secret"):
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key=key,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


@unittest.skipUnless(openai, "the openai package is not installed")
class Tiny(ServerCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        (cls.folder / "keys").write_text("secret\n")
        cls.share("--served-model-name", "org/tiny", "--api-key-file", cls.folder / "keys", ranks=2)
        cls.client = cls.stack.enter_context(client_of(cls.server))

    def chat(self, **fields):
        return self.client.chat.completions.create(model="org/tiny", **fields)

    def complete(self, **fields):
        return self.client.completions.create(model="org/tiny", **fields)

    def test_models(self):
        self.assertEqual([model.id for model in self.client.models.list()], ["org/tiny"])
        self.assertEqual(self.client.models.retrieve("org/tiny").max_model_len, 1 << 16)

    def test_errors_have_their_classes(self):
        with self.assertRaises(openai.AuthenticationError), client_of(self.server, "no") as other:
            other.models.list()
        with self.assertRaisesRegex(openai.NotFoundError, "org/tiny"):
            self.client.completions.create(model="other", prompt="a")
        with self.assertRaisesRegex(openai.BadRequestError, "response_format"):
            self.chat(messages=HELLO, response_format={"type": "json_schema", "json_schema": {}})

    def test_samples_are_those_of_generate_streamed_or_not(self):
        fields = {"max_tokens": 12, "n": 3, "seed": 5, "top_p": 0.9, "logprobs": True}
        (line,) = answer("generate", self.model, [{"messages": HELLO, **fields}], ranks=2)
        whole = self.chat(messages=HELLO, top_logprobs=2, **fields)
        *chunks, last = self.chat(
            messages=HELLO,
            top_logprobs=2,
            stream=True,
            stream_options={"include_usage": True},
            **fields,
        )
        self.assertEqual(last.choices, [])
        for usage in whole.usage, last.usage:
            self.assertEqual(usage.total_tokens, line["usage"]["total_tokens"])
        for choice, expected in zip(whole.choices, line["choices"], strict=True):
            parts = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
            self.assertEqual(parts[0].delta.role, "assistant")
            self.assertEqual(choice.message.content, expected["text"])
            self.assertEqual("".join(part.delta.content or "" for part in parts), expected["text"])
            self.assertEqual(
                [part.finish_reason for part in parts if part.finish_reason],
                [expected["finish_reason"]],
            )
            streamed = [entry for part in parts for entry in part.logprobs.content]
            for entries in choice.logprobs.content, streamed:
                self.assertEqual({len(entry.top_logprobs) for entry in entries}, {2})
                for entry, logprob in zip(entries, expected["logprobs"], strict=True):
                    self.assertAlmostEqual(entry.logprob, logprob, delta=0.1)

    def test_completions_of_several_prompts(self):
        fields = {"max_tokens": 5, "temperature": 0, "echo": True}
        alone = [self.complete(prompt=prompt, **fields).choices[0].text for prompt in ("ab", "c")]
        for prompts in ["ab", "c"], [[97, 98], [99]]:
            together = self.complete(prompt=prompts, n=2, **fields)
            self.assertEqual([c.index for c in together.choices], [0, 1, 2, 3])
            self.assertEqual([c.text for c in together.choices], [alone[0]] * 2 + [alone[1]] * 2)
            self.assertEqual(together.usage.prompt_tokens, 3)
        chunks = self.complete(prompt="ab", stream=True, **fields)
        self.assertEqual("".join(chunk.choices[0].text for chunk in chunks), alone[0])

    def test_reasoning_and_tool_calls_are_the_same_streamed_or_not(self):
        script = {"stop_token_ids": [0], **saying(*PHRASES[:4], 0)}
        fields = {"messages": HELLO, "tools": TOOLS, "extra_body": script}
        whole = self.chat(**fields)
        with self.client.chat.completions.stream(model="org/tiny", **fields) as stream:
            gathered = stream.get_final_completion()
        for (choice,) in whole.choices, gathered.choices:
            message = choice.message
            self.assertEqual(choice.finish_reason, "tool_calls")
            self.assertEqual((message.reasoning_content, message.content), ("Hm.", "One moment."))
            self.assertEqual(
                [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls],
                [("add", {"a": 1.5}), ("sub", {})],
            )
            self.assertEqual(len({call.id for call in message.tool_calls}), 2)
        first = self.chat(parallel_tool_calls=False, **fields).choices[0].message
        self.assertEqual([call.function.name for call in first.tool_calls], ["add"])
        plain = self.chat(tool_choice="none", **fields).choices[0].message
        self.assertEqual((plain.tool_calls, plain.content.count("<tool_call>")), (None, 2))

        result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "3"}
        again = self.chat(
            messages=[*HELLO, first, result],
            tools=TOOLS,
            max_completion_tokens=1,
            extra_body={"return_token_ids": True},
        )
        prompt = bytes(token for token in again.prompt_token_ids if token < 256)
        self.assertIn(b'"arguments": {"a": 1.5}', prompt)

    def test_parse(self):
        chats = self.client.chat.completions
        fields = {"model": "org/tiny", "messages": HELLO, "extra_body": NO_REASONING}
        with chats.stream(response_format=Tide, **fields) as stream:
            streamed = stream.get_final_completion()
        for reply in chats.parse(response_format=Tide, **fields), streamed:
            self.assertIsInstance(reply.choices[0].message.parsed, Tide)
        (choice,) = chats.parse(
            tools=[openai.pydantic_function_tool(Tide)],
            tool_choice="required",
            parallel_tool_calls=False,
            **fields,
        ).choices
        self.assertIsInstance(choice.message.tool_calls[0].function.parsed_arguments, Tide)

    def test_responses_parse(self):
        responses = self.client.responses
        fields = {"model": "org/tiny", "input": "Hello", "reasoning": {"effort": "none"}}
        with responses.stream(text_format=Tide, **fields) as stream:
            streamed = stream.get_final_response()
        for reply in responses.parse(text_format=Tide, **fields), streamed:
            self.assertIsInstance(reply.output_parsed, Tide)

    def test_responses_have_the_sdk_s_types_and_can_be_sent_back(self):
        script = {"stop_token_ids": [0], **saying(*PHRASES[:4], 0)}
        tools = [{"type": "function", "strict": False, **tool["function"]} for tool in TOOLS]
        fields = {
            "model": "org/tiny",
            "tools": tools,
            "max_output_tokens": script.pop("max_tokens"),
        }
        whole = self.client.responses.create(input=HELLO, extra_body=script, **fields)
        events = self.client.responses.create(input=HELLO, extra_body=script, stream=True, **fields)
        for value in whole, *events:  # the SDK itself builds its objects without checking them
            type(value).model_validate(value.to_dict())
        self.assertEqual(whole.output_text, "One moment.")
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": "3"}
            for call in whole.output[2:]
        ]
        again = self.client.responses.create(input=[*HELLO, *whole.output, *results], **fields)
        self.assertGreater(again.usage.input_tokens, whole.usage.input_tokens + 100)


@unittest.skipUnless(openai, "the openai package is not installed")
class Real(unittest.TestCase):
    def test_a_trained_model_answers(self):
        model = real_model()
        question = [{"type": "text", "text": "What is the capital of France?"}]
        with Server(model, ranks=2) as server, client_of(server) as client:
            (choice,) = client.chat.completions.create(
                model=model, messages=[{"role": "user", "content": question}], temperature=0
            ).choices
        self.assertIn("Paris", choice.message.content)
        self.assertEqual(choice.finish_reason, "stop")
