"""Keys, limits, and clients that misbehave."""

import contextlib
import json
import socket

from tests.serve.server import Server, ServerCase, events_of, raw_request, read_reply
from tests.support.program import run, wait_for

PATH = "/v1/completions"
TOO_MANY = 'refusals_total status="429"'
SHORT = {"prompt": "a", "max_tokens": 2}
ENDLESS = {"prompt": "a", "max_tokens": 60000, "ignore_eos": True}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


class Access(ServerCase):
    def test_keys_guard_all_but_health_and_separate_prefix_caches(self):
        keys = self.folder / "keys"
        keys.write_bytes(b"\xef\xbb\xbfkey-one\r\n# a note\r\n\r\n  key-two \r\n")
        prompt = "a private prompt " * 5
        with Server(self.model, "--api-key-file", keys) as server:
            self.assertEqual(server.call("/health").status, 200)
            for path in PATH, "/tokenize", "/detokenize", "/v1/models", "/metrics", "/other":
                for headers in {}, bearer(""), bearer("key-on"), bearer("# a note"):
                    self.assert_refusal(server.call(path, None, headers), 401)
            cached = [
                server.complete(bearer(key), prompt=prompt, max_tokens=1, cache_salt=salt)["usage"]
                for key, salt in (
                    ("key-one", None),
                    ("key-two", None),
                    ("key-two", "0:"),
                    ("key-one", None),
                )
            ]
            hits = [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in cached]
            self.assertEqual(hits, [False, False, False, True])
            server.call(PATH, {"prompt": prompt, "n": prompt}, bearer("key-one"))
            self.assertNotRegex(server.log(), "private|key-on")

    def test_bad_options_are_refused_at_start_up(self):
        (self.folder / "empty").write_text("# none\n")
        (self.folder / "words").write_text("a secret\n")
        with socket.create_server(("127.0.0.1", 0)) as taken:
            for options, words in (
                (["--host", "0.0.0.0"], "--api-key-file"),
                (["--api-key-file", self.folder / "empty"], "no key"),
                (["--api-key-file", self.folder / "words"], "line 1"),
                (["--port", taken.getsockname()[1]], "in use"),
                (["--port", 65536], "65535"),
            ):
                done = run("serve", self.model, "--port", 0, *options)
                self.assertNotEqual(done.returncode, 0)
                self.assertIn(words, done.stderr)
                self.assertNotIn("secret", done.stderr)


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
            for _ in range(59):
                stack.enter_context(self.server.connect())
            self.server.wait_until(connections=60)
            stack.enter_context(self.server.connect())
            self.assert_refusal(self.server.call(PATH, SHORT), 429, "connections")
        wait_for(lambda: self.server.call("/health").status == 200, "room")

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

    def test_a_small_request_overtakes_huge_ones(self):
        huge = raw_request("/v1/completions", {"prompt": "ab " * (4 << 20)})
        with Server(self.model) as server, contextlib.ExitStack() as stack:
            waiting = [stack.enter_context(server.connect(huge)) for _ in range(5)]
            server.complete(**SHORT)
            self.assertLess(server.metrics()['refusals_total status="400"'], len(waiting))
            self.assertIn("context", json.load(read_reply(waiting[0]))["error"]["message"])
