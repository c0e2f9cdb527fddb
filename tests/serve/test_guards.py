"""Limits, and clients that misbehave."""

import contextlib
import json
import socket
import time

from tests.serve.server import Server, ServerCase, events_of, raw_request, read_reply
from tests.support.program import wait_for

PATH = "/v1/completions"
TOO_MANY = 'refusals_total status="429"'
SHORT = {"prompt": "a", "max_tokens": 2}
ENDLESS = {"prompt": "a", "max_tokens": 60000, "ignore_eos": True}


class Limits(ServerCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.share(
            *["--max-body", "256KiB", "--max-connections", 60, "--max-batch", 2, "--max-queue", 2],
            *["--served-model-name", 'a "quoted"\nname'],
        )

    def tearDown(self):
        self.server.wait_until(connections=1)
        self.server.wait_until_empty()
        self.assertEqual(self.server.complete(**SHORT)["usage"]["prompt_tokens"], 1)

    def test_it_listens_on_loopback_and_not_to_web_sites(self):
        self.assertRegex(self.server.url, "//127.0.0.1:")
        for origin in "https://site.example", "http://localhost.example", "null":
            self.assert_refusal(self.server.call(PATH, SHORT, {"Origin": origin}), 403)
        self.server.complete({"Origin": "http://localhost:3000"}, **SHORT)

    def test_bad_requests(self):
        for body, word in (
            (b"", "JSON"),
            (b"[1]", "list"),
            (b'{"prompt": "\xff"}', "0xff"),
            (b'{"prompt": "a", "prompt": "b"}', "duplicate"),
            (b'{"metadata": ' + b"[" * 100000, "depth"),
        ):
            self.assert_refusal(self.server.call(PATH, body), 400, word)
        self.assert_refusal(self.server.call("/%ff"), 404)
        self.assert_refusal(self.server.call(PATH), 405, "POST")
        self.assert_refusal(self.server.call(PATH, method="OPTIONS"), 405)
        for data in (
            b"nonsense\r\n\r\n",
            b"POST / HTTP/1.1\r\nContent-Length: -4\r\n\r\n",
            raw_request(PATH, SHORT, "Padding: " + "x" * 70000),
            raw_request(PATH, SHORT, *["a:"] * 300),
        ):
            with self.server.connect(data) as connection:
                self.assert_refusal(read_reply(connection), 400)

    def test_a_large_body_is_refused_before_it_has_come(self):
        self.assert_refusal(self.server.call(PATH, b" " * (8 << 20)), 413, "256 KiB")
        for rest in (
            b"Content-Length: 9999999999\r\n\r\n{",
            b"Content-Length: 999999\r\nExpect: 100-continue\r\n\r\n",
            b"Transfer-Encoding: chunked\r\n\r\nfffff\r\n",
        ):
            with self.server.connect(b"POST /tokenize HTTP/1.1\r\n" + rest) as connection:
                self.assert_refusal(read_reply(connection), 413)

    def test_arriving_bodies_share_a_memory_limit(self):
        nearly = raw_request(PATH, b" " * 250000)[:-1]
        with contextlib.ExitStack() as stack:
            before = self.server.metrics()[TOO_MANY]
            for _ in range(40):
                stack.enter_context(self.server.connect(nearly))
            wait_for(lambda: self.server.metrics()[TOO_MANY] > before, "a refusal")
            self.server.complete(**SHORT)
        self.server.wait_until(connections=1)
        self.server.post("/tokenize", {"prompt": "a" * 250000})

    def test_too_many_connections(self):
        with contextlib.ExitStack() as stack:
            for _ in range(60):
                connection = self.server.connect(raw_request("/tokenize", {"prompt": "a"}))
                self.assertEqual(read_reply(stack.enter_context(connection)).status, 200)
            self.assert_refusal(self.server.call(PATH, SHORT), 429, "connections")
            self.assertEqual(self.server.call("/health").status, 200)

    def test_a_full_queue(self):
        with contextlib.ExitStack() as stack:
            for count in range(1, 5):
                stack.enter_context(self.server.connect(raw_request(PATH, ENDLESS)))
                self.server.wait_until(
                    num_requests_running=min(count, 2), num_requests_waiting=max(count - 2, 0)
                )
            self.assert_refusal(self.server.call(PATH, SHORT | {"stream": True}), 429, "queue")
        self.server.wait_until_empty()
        self.assert_refusal(self.server.call(PATH, {"prompt": ["a"] * 3}), 400, "--max-queue")

    def test_requests_in_a_row_on_one_connection(self):
        stream = raw_request(PATH, SHORT | {"stream": True})
        head = b"HEAD /v1/models HTTP/1.1\r\n\r\n"
        last = raw_request(PATH, SHORT, "Connection: close")
        with self.server.connect(stream + head + stream + last) as connection:
            text = connection.makefile("rb").read()
        self.assertEqual((text.count(b" 200 OK\r\n"), text.count(b"[DONE]")), (4, 2))
        self.assertNotIn(b"owned_by", text)

    def test_a_proxy_that_speaks_http_1_0_can_stream(self):
        request = raw_request(PATH, SHORT | {"stream": True}, "Connection: keep-alive")
        with self.server.connect(request.replace(b"1.1", b"1.0")) as connection:
            self.assertTrue(events_of(read_reply(connection).read().decode()))


class ErrorCodes(ServerCase):
    def assert_overflow(self, server, path, body, limit, *words):
        """LangChain looks for the code, and LiteLLM for the wording."""
        wording = f"This model's maximum context length is {limit} tokens. However, "
        error = self.assert_refusal(server.call(path, body), 400, wording, *words)
        self.assertEqual(error["code"], "context_length_exceeded")

    def test_the_context_and_the_limit_on_input(self):
        chat = {"messages": [{"role": "user", "content": "a" * 70}], "stream": True}
        with Server(self.model, "--max-context", 100, "--max-input-tokens", 60) as server:
            counts = "101 tokens (50 in the prompt, 51 in the completion)"
            self.assert_overflow(server, PATH, {"prompt": "a" * 50, "max_tokens": 51}, 100, counts)
            self.assert_overflow(server, PATH, {"prompt": ["a", "a" * 61]}, 60, "prompt[1]")
            self.assert_overflow(server, "/v1/chat/completions", chat, 60, "--max-input-tokens")
            server.complete(prompt="a" * 60, max_tokens=40)
            for body, status, code in (
                (SHORT | {"n": 129}, 400, None),
                (SHORT | {"model": "other"}, 404, "model_not_found"),
            ):
                self.assertEqual(self.assert_refusal(server.call(PATH, body), status)["code"], code)

    def test_a_context_that_the_cache_limits(self):
        with Server(self.model, "--kv-memory", "4MiB") as server:
            limit = json.loads(server.call("/v1/models").text)["data"][0]["max_model_len"]
            self.assert_overflow(server, PATH, {"prompt": "a" * limit}, limit, "--kv-memory")


class Stalls(ServerCase):
    def test_a_stalled_reader_delays_nobody_and_is_dropped(self):
        noisy = ENDLESS | {"stream": True, "logprobs": 20, "n": 32, "max_tokens": 2000}
        with Server(self.model, "--client-timeout", 1) as server, socket.socket() as stalled:
            stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            stalled.connect(("127.0.0.1", server.port))
            stalled.sendall(raw_request(PATH, noisy))
            with server.connect(raw_request(PATH, SHORT)[:-3]) as unfinished:
                wait_for(
                    lambda: server.complete(**SHORT) and server.metrics()["abandoned_total"],
                    "the drop",
                )
                self.assertEqual(unfinished.recv(1), b"")
            server.wait_until_empty()

    def test_idle_time_does_not_count_against_the_next_request(self):
        request = raw_request(PATH, SHORT)
        with Server(self.model, "--client-timeout", 3) as server, server.connect(request) as kept:
            read_reply(kept).read()
            with server.connect() as clock:  # it times out just after `kept` would while idle
                time.sleep(1.5)
                kept.sendall(request[:-1])
                self.assertEqual(clock.recv(1), b"")
            kept.sendall(request[-1:])
            self.assertEqual(read_reply(kept).status, 200)

    def test_a_small_request_overtakes_huge_ones(self):
        huge = raw_request("/v1/completions", {"prompt": "ab " * (4 << 20)})
        with Server(self.model) as server, contextlib.ExitStack() as stack:
            waiting = [stack.enter_context(server.connect(huge)) for _ in range(5)]
            server.complete(**SHORT)
            self.assertLess(server.metrics()['refusals_total status="400"'], len(waiting))
            self.assertIn("context", json.load(read_reply(waiting[0]))["error"]["message"])
