"""Rate limits, tokens, offline mode and CA certificates."""

import email.utils
import os
import ssl
import subprocess
import time

from tests.hub import test_hub
from tests.hub.mock import MODEL, Hub
from tests.hub.test_hub import CONFIG, FILES, SECRET, SINGLE, contents
from tests.support import program


class RateLimits(test_hub.HubTest):
    def limit_once(self, headers, seconds):
        """From the next request on, refuses all for `seconds`. Returns the list of refusals."""
        refused_at = []

        def answer():
            now = time.monotonic()
            if refused_at and now >= refused_at[0] + seconds:
                return None
            refused_at.append(now)
            return 429, headers

        self.hub.status = answer
        return refused_at

    def test_no_request_is_sent_until_the_stated_time(self):
        refusals = self.limit_once({"ratelimit": '"resolvers";r=0;t=1'}, 1)
        self.locate(parts=CONFIG)
        self.assertEqual(len(refusals), 1)
        self.assertRegex("".join(self.notices), "HTTP 429.*waiting 1 s")

    def test_stated_waits_do_not_use_up_the_retries(self):
        self.hub.faults[SINGLE] = [(429, {"Retry-After": "1"})] * 5
        self.assertEqual(contents(self.locate()), FILES)
        self.assertEqual(len(self.notices), 5)

    def test_a_wait_past_the_limit_fails_with_its_length(self):
        date = email.utils.formatdate(time.time() + 4999, usegmt=True)
        for headers, seconds in [
            ({"Retry-After": "901"}, "901"),
            ({"Retry-After": date}, r"4\d\d\d"),
            ({"RateLimit": '"api";r=7;t=9000, "resolvers"; t=2000; r=0'}, "2000"),
            ({"RateLimit": '"api";r=0;t=3000', "Retry-After": "1"}, "3000"),
            ({"RateLimit": '"api";r=0;t=1', "Retry-After": "3000"}, "3000"),
            ({"RateLimit": '"api";r=0;t=' + "9" * 30}, r"9\d+"),
        ]:
            self.hub.status = (429, headers)
            self.hub.requests.clear()
            self.assert_refused(f"HTTP 429.*try again in {seconds} s, or set HF_TOKEN")
            self.assertEqual(len(self.hub.requests), 1)

    def test_a_header_that_states_no_wait_leaves_the_usual_backoff(self):
        past = "Wed, 21 Oct 2015 07:28:00 GMT"
        self.hub.faults[SINGLE] = [(429, {"Retry-After": past, "RateLimit": ";;r=0;t=-5,,"})]
        self.assertEqual(contents(self.locate()), FILES)
        self.assertEqual(self.notices, [])

    def test_the_watchdog_lets_a_job_wait(self):
        self.hub.publish({"config.json": b"{}"})
        refusals = self.limit_once({"Retry-After": "4"}, 4)
        options = ["--prompt", "a", "--rank-timeout", "3"]
        how = {"environment": self.environment, "cwd": self.directory}
        done = program.run("generate", MODEL, *options, ranks=2, back_end="cpu", **how)
        # The job gets as far as reading the empty config.
        self.assertRegex(done.stderr, r"(?s)^lockstep: the hub .*waiting 4 s.*model_type")
        self.assertEqual(len(refusals), 1)

    def test_a_rank_with_a_cache_of_its_own_says_that_it_waits(self):
        self.hub.publish({"config.json": b"{}"})
        self.locate(parts=CONFIG)
        self.limit_once({"Retry-After": "1"}, 1)
        rank = program.command("generate", MODEL, "--prompt", "a", back_end="cpu")
        other_rank = ["env", f"HF_HUB_CACHE={self.home / 'other'}", *rank]
        done = subprocess.run(
            ["mpirun", "--oversubscribe", "-np", "1", *rank, ":", "-np", "1", *other_rank],
            env=os.environ | program.MPI_ENVIRONMENT | self.environment,
            cwd=self.directory,
            capture_output=True,
            text=True,
            timeout=120,
        )
        self.assertIn("waiting 1 s", done.stderr)


class Variables(test_hub.HubTest):
    def test_precedence_of_tokens(self):
        (self.home / "token").write_text("in-home")
        (self.home / "elsewhere").write_text("in-path\n")
        variables = {"HOME": str(self.home)}
        for name, value, token in [
            ("HF_TOKEN_PATH", "", "in-home"),
            ("HF_TOKEN_PATH", "~/elsewhere", "in-path"),
            ("HUGGING_FACE_HUB_TOKEN", "older", "older"),
            ("HF_TOKEN", SECRET, SECRET),
        ]:
            variables[name] = value
            self.hub.token = token
            self.assertIn("config.json", contents(self.locate(refresh=True, **variables)))

    def test_precedence_of_offline_mode(self):
        self.assert_refused("TRANSFORMERS_OFFLINE forbids", TRANSFORMERS_OFFLINE="1")
        self.assert_refused("HF_HUB_OFFLINE forbids", HF_HUB_OFFLINE="1", TRANSFORMERS_OFFLINE="0")
        self.assertEqual(self.hub.requests, [])
        self.assertEqual(contents(self.locate(HF_HUB_OFFLINE="0", TRANSFORMERS_OFFLINE="1")), FILES)

    def make_certificate(self, name):
        """Returns a self-signed certificate and its key. Its folder can serve as a CA folder."""
        certificate, key = self.home / name / "certificate.pem", self.home / f"{name}.key"
        certificate.parent.mkdir()
        request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
        subject = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
        for arguments in [
            [*request.split(), *subject, "-out", certificate, "-keyout", key],
            ["rehash", certificate.parent],
        ]:
            subprocess.run(["openssl", *arguments], check=True, capture_output=True)
        return certificate, key

    def test_ca_certificates(self):
        right, key = self.make_certificate("right")
        wrong, _ = self.make_certificate("wrong")
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(right, key)
        hub = Hub(tls)
        self.addCleanup(hub.close)
        hub.publish(FILES)
        self.environment["HF_ENDPOINT"] = hub.url
        self.assert_refused("certificate.*set SSL_CERT_FILE")
        self.assert_refused("no.pem, which CURL_CA_BUNDLE names", CURL_CA_BUNDLE="no.pem")
        self.assert_refused(
            "which SSL_CERT_FILE names", SSL_CERT_FILE=str(wrong), CURL_CA_BUNDLE=str(right)
        )
        for number, variables in enumerate(
            [
                {"SSL_CERT_FILE": right, "REQUESTS_CA_BUNDLE": wrong},
                {"REQUESTS_CA_BUNDLE": right, "CURL_CA_BUNDLE": wrong},
                {"REQUESTS_CA_BUNDLE": right.parent},
                {"CURL_CA_BUNDLE": right, "SSL_CERT_DIR": wrong.parent},
                {"SSL_CERT_DIR": right.parent},
            ]
        ):
            folder = self.locate(HF_HUB_CACHE=self.home / str(number), **variables)
            self.assertEqual(contents(folder), FILES)
