"""The series that vLLM's Grafana dashboard queries, and who may read them."""

from tests.serve.server import END, ServerCase, bearer, saying

TIMES = ["queue_time", "prefill_time", "decode_time", "inference_time", "time_per_output_token"]


class Metrics(ServerCase):
    def test_the_dashboard_has_its_series_without_a_key(self):
        self.share("--api-key", "key", "--public-metrics", "--max-batch", 1)
        server, key = self.server, bearer("key")
        self.assertEqual(server.call("/v1/models").status, 401)
        self.assertEqual(server.call("/metrics/../v1/models").status, 401)
        server.complete(key, prompt="abc", n=2, **saying("x", "y", END))
        server.complete(key, prompt=["a", "bc"], max_tokens=30, ignore_eos=True)

        metrics = server.metrics()
        expected = {
            'request_success_total finished_reason="stop"': 2,
            'request_success_total finished_reason="length"': 2,
            "request_prompt_tokens_sum": 3 + 3 + 1 + 2,
            'request_prompt_tokens_bucket le="2"': 2,
            "request_generation_tokens_sum": 3 + 3 + 30 + 30,
            'request_generation_tokens_bucket le="20"': 2,
            'request_generation_tokens_bucket le="50"': 4,
            "request_max_num_generation_tokens_sum": 3 + 30 + 30,
            "generation_tokens_total": 66,
            **{f'request_{name}_seconds_bucket le="+Inf"': 4 for name in TIMES},
        }
        self.assertEqual({name: metrics[name] for name in expected}, expected)
        queue, prefill, decode, inference, per_token = (
            metrics[f"request_{name}_seconds_sum"] for name in TIMES
        )
        self.assertGreater(queue, 0)  # the last prompt has waited for the one before it
        self.assertLess(inference, 4 * metrics["e2e_request_latency_seconds_sum"])
        self.assertLessEqual(inference, (prefill + decode) * 1.0001)
        self.assertTrue(0 < per_token < decode)
        self.assertAlmostEqual(decode, metrics["inter_token_latency_seconds_sum"])
