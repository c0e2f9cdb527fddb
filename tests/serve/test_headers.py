"""CORS, request ids, the log of requests and /version."""

import json
import re

from tests.serve.server import Server, ServerCase, bearer, raw_request
from tests.support.program import run, wait_for

PATH = "/v1/completions"
SHORT = {"prompt": "private", "max_tokens": 2, "ignore_eos": True}
SITE, OTHER_SITE = "https://app.example:8443", "https://app.example"
ALLOWED = "Access-Control-Allow-Origin"


def preflight(server, origin):
    headers = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,x-stainless-os",
    }
    return server.call(PATH, headers=headers, method="OPTIONS")


class Headers(ServerCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.share("--cors-origin", SITE)

    def log_line(self, request_id):
        pattern = f"(?m)^Request  id={re.escape(request_id)} .*"
        (line,) = wait_for(lambda: re.findall(pattern, self.server.log()), "the line")
        return line

    def test_version(self):
        version = json.loads(self.server.call("/version").text)["version"]
        self.assertIn(f" {version}", run("--version").stdout)

    def test_only_the_named_site_gets_in(self):
        reply = preflight(self.server, SITE)
        self.assertEqual((reply.status, reply.getheader(ALLOWED)), (204, SITE))
        self.assertIn("authorization", reply.getheader("Access-Control-Allow-Headers"))
        for body, status in (SHORT, 200), (SHORT | {"stream": True}, 200), ({}, 400):
            reply = self.server.call(PATH, body, {"Origin": SITE})
            self.assertEqual((reply.status, reply.getheader(ALLOWED)), (status, SITE))
            self.assertEqual(reply.getheader("Vary"), "Origin")
        for origin in OTHER_SITE, SITE + ".example", "null":
            post = self.server.call(PATH, SHORT, {"Origin": origin})
            for reply in preflight(self.server, origin), post:
                self.assertEqual((reply.status, reply.getheader(ALLOWED)), (403, None))

    def test_any_site_needs_keys_which_only_the_preflight_may_lack(self):
        for origin in "*", "null", SITE + "/":
            done = run("serve", self.model, "--port", 0, "--cors-origin", origin)
            self.assertNotEqual(done.returncode, 0)
            self.assertIn("--cors-origin", done.stderr)
        options = "--cors-origin", "*", "--api-key", "k", "--no-request-log"
        with Server(self.model, *options) as server:
            self.assertEqual(preflight(server, SITE).status, 204)
            for key, status in ({}, 401), (bearer("k"), 200), ({"x-api-key": "k"}, 200):
                reply = server.call(PATH, SHORT, {"Origin": SITE, **key})
                self.assertEqual((reply.status, reply.getheader(ALLOWED)), (status, "*"))
            self.assertNotIn("Request", server.log())

    def test_a_request_has_an_id_and_one_line_without_its_text(self):
        for given, stream in ("trace-1.a:b", False), ("trace-2", True):
            body = SHORT | {"stream": stream}
            reply = self.server.call(PATH + "?private", body, {"X-Request-Id": given})
            self.assertEqual(reply.getheader("X-Request-Id"), given)
            self.assertRegex(
                self.log_line(given), f"POST {PATH} status=200 .* prompt=7 cached=0 output=2$"
            )
        for given in "a b", "\x1b[2J", "x" * 129, "":
            reply = self.server.call("/missing", None, {"X-Request-Id": given})
            self.assertRegex(reply.getheader("X-Request-Id"), "^req_[0-9a-f]{16}$")
            self.assertIn("GET /missing status=404", self.log_line(reply.getheader("X-Request-Id")))
        endless = SHORT | {"max_tokens": 60000, "stream": True}
        with self.server.connect(raw_request(PATH, endless, "X-Request-Id: gone")) as connection:
            connection.recv(1)
        self.assertIn("status=499", self.log_line("gone"))
        self.assertNotIn("private", self.server.log())
