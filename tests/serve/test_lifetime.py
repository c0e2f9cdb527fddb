"""Clients that disconnect, idle ranks, and draining."""

import os
import re
import signal
import time
from pathlib import Path

from tests.serve.server import Server, ServerCase, events_of, raw_request, read_reply
from tests.support.program import wait_for

PATH = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 60000, "ignore_eos": True}


def wake_ups(process):
    """Returns the context switches of a process's threads, and its CPU time in clock ticks."""
    threads = Path(f"/proc/{process}/task").glob("*/status")
    switches = sum(
        int(n) for file in threads for n in re.findall(r"ctxt_switches:\s+(\d+)", file.read_text())
    )
    ticks = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[11:13]
    return switches, ticks


class Lifetime(ServerCase):
    def test_a_client_that_disconnects_frees_its_pages(self):
        long_prompt = {"prompt": "p" * 60000, "max_tokens": 1}
        options = ["--max-batch", 1, "--max-step-tokens", 16, "--no-prefix-cache"]
        with Server(self.model, *options, ranks=2) as server:
            for stream in False, True:
                for running in ENDLESS, long_prompt:
                    request = raw_request(PATH, running | {"stream": stream})
                    with server.connect(request):
                        server.wait_until(num_requests_running=1)
                        with server.connect(request):
                            server.wait_until(num_requests_waiting=1)
                        server.wait_until(num_requests_waiting=0, num_requests_running=1)
                        self.assertGreater(server.metrics()["kv_cache_usage_perc"], 0)
                    server.wait_until_empty()
            counts = server.metrics()
        self.assertEqual(
            (counts["abandoned_total"], counts["e2e_request_latency_seconds_count"]), (8, 0)
        )

    def test_idle_ranks_sleep_and_a_silent_stream_is_kept_alive(self):
        with Server(self.model, "--max-batch", 1, "--client-timeout", 2, ranks=2) as server:
            server.complete(prompt="a")

            def all_sleep():
                before = [wake_ups(rank) for rank in server.rank_ids()]
                time.sleep(0.3)
                return before == [wake_ups(rank) for rank in server.rank_ids()]

            wait_for(all_sleep, "the ranks to sleep")
            with server.connect(raw_request(PATH, ENDLESS)) as first:
                server.wait_until(num_requests_running=1)
                with server.connect(raw_request(PATH, {"prompt": "a", "stream": True})) as second:
                    reply = read_reply(second)
                    self.assertEqual(reply.read(14), b": keep-alive\n\n")
                    first.close()
                    self.assertTrue(events_of(reply.read().decode()))

    def test_draining(self):
        ways = {
            "mpirun": lambda server: server.process.send_signal(signal.SIGUSR1),
            "rank 0": lambda server: os.kill(server.rank_ids()[0], signal.SIGTERM),
            "all": lambda server: [os.kill(r, signal.SIGTERM) for r in server.rank_ids()[::-1]],
        }
        queued = raw_request(PATH, ENDLESS | {"max_tokens": 50, "stream": True, "logprobs": 0})
        for name, send in ways.items():
            with (
                self.subTest(name),
                Server(self.model, "--max-batch", 1, ranks=2) as server,
                server.connect(raw_request(PATH, ENDLESS)) as holding,
            ):
                server.wait_until(num_requests_running=1)
                with server.connect(queued) as waiting, server.connect():
                    server.wait_until(num_requests_waiting=1)
                    send(server)
                    wait_for(lambda: server.call("/health").status == 503, "the drain")
                    send(server)
                    self.assert_refusal(server.call(PATH, {"prompt": "a"}), 503)
                    holding.close()
                    chunks = events_of(read_reply(waiting).read().decode())
                    self.assertEqual(server.process.wait(60), 0, server.log())
                tokens = [t for c in chunks for t in c["choices"][0]["logprobs"]["tokens"]]
                self.assertEqual(len(tokens), 50)
