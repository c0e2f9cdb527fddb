"""API keys, and clients that have none."""

import contextlib
import socket
from pathlib import Path

from tests.serve.server import Server, ServerCase, bearer, raw_request, read_reply
from tests.support.program import run

PATH = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 2}
NO_KEY = {"VLLM_API_KEY": ""}


class Keys(ServerCase):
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
                (["--api-key-file", "secret"], "No such file"),
                (["--api-key", "a secret"], "ASCII"),
                (["--api-key", ""], "empty"),
                (["--api-key", self.folder / "words"], "names a file"),
                (["--api-key", "secret", "--no-api-key"], "only one"),
                (["--port", taken.getsockname()[1]], "in use"),
                (["--port", 65536], "65535"),
            ):
                done = run("serve", self.model, "--port", 0, *options, environment=NO_KEY)
                self.assertNotEqual(done.returncode, 0)
                self.assertIn(words, done.stderr)
                self.assertNotIn("secret", done.stderr)

    def test_keys_from_the_command_line_and_the_environment(self):
        variable = {"VLLM_API_KEY": "key-3"}
        for options, statuses in (
            (["--api-key=key-1", "--api-key", "key-0", "key-2"], [200, 200, 401]),
            ([], [401, 401, 200]),
            (["--no-api-key"], [200, 200, 200]),
        ):
            with Server(self.model, *options, environment=variable) as server:
                replies = [server.call(PATH, SHORT, bearer(f"key-{i}")) for i in (1, 2, 3)]
                self.assertEqual([reply.status for reply in replies], statuses)
                command_line = Path(f"/proc/{server.process.pid}/cmdline").read_text()
                self.assertNotRegex(command_line + server.log(), r"key-\d")


class Strangers(ServerCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        (cls.folder / "keys").write_text("key\n")
        cls.share("--api-key-file", cls.folder / "keys", "--max-connections", 4)

    def test_a_body_without_a_key_is_refused_after_the_headers(self):
        start = f"POST {PATH} HTTP/1.1\r\n".encode()
        for rest in (
            b"Content-Length: 1000\r\n\r\n",
            b"content-length: 1000\nAuthorization: Bearer other\n\n{",
            b"Content-Length: 1000\r\nExpect: 100-continue\r\n\r\n",
            b"Transfer-Encoding: chunked\r\n\r\n",
        ):
            with self.subTest(rest), self.server.connect(start + rest) as connection:
                connection.settimeout(10)
                reply = read_reply(connection)
                self.assertEqual(self.assert_refusal(reply, 401)["code"], "invalid_api_key")
                self.assertEqual(reply.getheader("WWW-Authenticate"), "Bearer")
        self.assert_refusal(self.server.call(PATH, b" " * (8 << 20)), 401)

    def test_a_pipelined_request_needs_its_own_key(self):
        health = b"GET /health HTTP/1.1\r\nContent-Length: 0\r\n\r\n"
        with_key = raw_request(PATH, SHORT, "authorization:  Bearer key ")
        with self.server.connect(health + with_key + raw_request(PATH, SHORT)[:-1]) as connection:
            connection.settimeout(10)
            text = connection.makefile("rb").read()
        self.assertEqual((text.count(b"HTTP/1.1 200"), text.count(b"HTTP/1.1 401")), (2, 1))

    def test_headers_may_arrive_in_pieces(self):
        with self.server.connect() as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for byte in raw_request(PATH, SHORT, "Authorization: Bearer key"):
                connection.sendall(bytes([byte]))
                self.server.call("/health")  # so that the server reads each byte by itself
            self.assertEqual(read_reply(connection).status, 200)

    def test_silent_strangers_are_shed_first(self):
        request = raw_request(PATH, SHORT, "Authorization: Bearer key")
        with contextlib.ExitStack() as stack:
            kept = stack.enter_context(self.server.connect(request))
            read_reply(kept).read()
            strangers = [stack.enter_context(self.server.connect()) for _ in range(300)]
            self.assertEqual(self.server.call("/health").status, 200)
            self.server.complete(bearer("key"), **SHORT)
            self.assertEqual(strangers[0].recv(1), b"")
            kept.sendall(request)
            self.assertEqual(read_reply(kept).status, 200)
