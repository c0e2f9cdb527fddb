"""The Agents SDK, LangChain and the anthropic package against two ranks, with LOCKSTEP_THOROUGH."""

import asyncio
import importlib
import os
import unittest
from typing import Literal
from unittest import mock

from tests.serve.server import PHRASES, ServerCase, saying
from tests.support.program import only_if_thorough

HELLO = [{"role": "user", "content": "Hello"}]
NO_REASONING = {"chat_template_kwargs": {"enable_thinking": False}}
MODEL, KEY = "tiny", "secret"


def package(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        raise unittest.SkipTest(f"the {name} package is not installed") from None


def tide_class():
    class Tide(package("pydantic").BaseModel):
        """Every value is short, so even random weights come to an end."""

        model_config = {"extra": "forbid"}  # noqa: RUF012
        state: Literal["ebb", "flow"]
        is_spring: bool

    return Tide


@only_if_thorough
class Frameworks(ServerCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.share("--served-model-name", MODEL, "--api-key", KEY, ranks=2)
        # The clients must talk to this server alone: through no proxy, and without tracing.
        quiet = {
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
            "LANGSMITH_TRACING": "false",
            "no_proxy": "*",
        }
        cls.stack.enter_context(mock.patch.dict(os.environ, quiet, clear=True))

    def test_an_agent_calls_a_tool_and_gives_its_output_type(self):
        agents, openai, tide = package("agents"), package("openai"), tide_class()
        agents.set_tracing_disabled(True)
        ports = []

        @agents.function_tool
        def look_up(port: Literal["Dover", "Calais"]) -> str:
            """Gives the tide at a port."""
            ports.append(port)
            return "ebb"

        # The first turn must call. In the second, the bias makes the model answer instead.
        settings = agents.ModelSettings(
            tool_choice="required",
            parallel_tool_calls=False,
            extra_body={"logit_bias": {ord("{"): 100}, **NO_REASONING},
        )

        async def run(api, streams):
            async with openai.AsyncOpenAI(base_url=f"{self.server.url}/v1", api_key=KEY) as client:
                agent = agents.Agent(
                    name="Tides",
                    instructions="Look the tide up.",
                    model=api(MODEL, client),
                    tools=[look_up],
                    output_type=tide,
                    model_settings=settings,
                )
                if not streams:
                    return await agents.Runner.run(agent, "Hello")
                result = agents.Runner.run_streamed(agent, "Hello")
                async for _ in result.stream_events():
                    pass
                return result

        for api in agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel:
            for streams in False, True:
                with self.subTest(api=api.__name__, streams=streams):
                    ports.clear()
                    self.assertIsInstance(asyncio.run(run(api, streams)).final_output, tide)
                    self.assertEqual(len(ports), 1)

    def test_langchain_s_three_ways_of_structured_output(self):
        chat_class, tide = package("langchain_openai").ChatOpenAI, tide_class()
        for method in "json_schema", "function_calling", "json_mode":
            # JSON mode asks only for an object, so its schema is none and its script ends it.
            fields = NO_REASONING | (
                {"logit_bias": dict.fromkeys(b"{}", 100)} if method == "json_mode" else {}
            )
            for responses in False, True:
                with self.subTest(method=method, responses=responses):
                    model = chat_class(
                        model=MODEL,
                        base_url=f"{self.server.url}/v1",
                        api_key=KEY,
                        use_responses_api=responses,
                        extra_body=fields,
                    )
                    schema = None if method == "json_mode" else tide
                    output = model.with_structured_output(schema, method=method).invoke("Hello")
                    self.assertIsInstance(output, schema or dict)

    def test_anthropic_with_a_tool_streamed(self):
        anthropic, tide = package("anthropic"), tide_class()
        client = self.stack.enter_context(
            anthropic.Anthropic(base_url=self.server.url, api_key=KEY)
        )
        script = {"stop_token_ids": [0], **saying(*PHRASES[:4], 0)}
        conversation = {
            "model": MODEL,
            "tools": [
                {"name": name, "input_schema": {"type": "object"}} for name in ("add", "sub")
            ],
            "thinking": {"type": "adaptive"},
        }
        fields = {"max_tokens": script.pop("max_tokens"), "extra_body": script, **conversation}
        whole = client.messages.create(messages=HELLO, **fields)
        for value in whole, *client.messages.create(messages=HELLO, stream=True, **fields):
            type(value).model_validate(value.to_dict())
        with client.messages.stream(messages=HELLO, **fields) as stream:
            streamed = stream.get_final_message()
        for message in whole, streamed:
            thought, text, add, sub = message.content
            self.assertEqual((thought.thinking, text.text), ("Hm.", "One moment."))
            self.assertEqual((add.name, add.input, sub.input), ("add", {"a": 1.5}, {}))
            self.assertEqual(message.stop_reason, "tool_use")

        results = [{"type": "tool_result", "tool_use_id": c.id, "content": "3"} for c in (add, sub)]
        messages = [
            *HELLO,
            {"role": "assistant", "content": streamed.content},
            {"role": "user", "content": results},
        ]
        usage = client.messages.create(messages=messages, **fields).usage
        self.assertGreater(usage.cache_read_input_tokens, 0)
        self.assertEqual(
            client.messages.count_tokens(messages=messages, **conversation).input_tokens,
            usage.input_tokens + usage.cache_read_input_tokens,
        )

        plain = {"model": MODEL, "max_tokens": 300, "messages": HELLO}
        self.assertIsInstance(
            client.messages.parse(output_format=tide, **plain).parsed_output, tide
        )
        tool = {"name": "tide", "input_schema": tide.model_json_schema()}
        choice = {"type": "tool", "name": "tide"}
        with client.messages.stream(tools=[tool], tool_choice=choice, **plain) as stream:
            (call,) = stream.get_final_message().content
        tide.model_validate(call.input)
        with self.assertRaisesRegex(anthropic.NotFoundError, MODEL):
            client.messages.create(**plain | {"model": "other"})
