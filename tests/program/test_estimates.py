"""`plan`'s estimates of speed: how they follow the hardware, and how near they are to an H100."""

from tests.program import test_plan
from tests.support.program import CORPUS, json_lines

H100_ROWS = CORPUS.parent / "h100" / "rows.jsonl"

# The estimates that are more than 10% off, by the row's line, with their errors rounded up.
# docs/plan.md lists them too.
KNOWN_MISSES = {(14, "decode"): 0.105, (22, "decode"): 0.105, (30, "prefill"): 0.305}


class Estimates(test_plan.PlanCase):
    def estimate(self, *options, **shape):
        return self.plan(self.config(**shape), *options)["estimate"]

    def errors(self, row):
        """A row of one rank's shard was measured without collectives."""
        options = ["--gpu", "H100", "--ranks", row["shard_of"] or 1, "--replicas", 1]
        for option in ("context", "layers", "kv_dtype", "kv_layout"):
            options += ["--" + option.replace("_", "-"), row[option]]
        if row["shared_tokens"]:
            options += ["--shared-prefix", row["shared_tokens"]]
        model = CORPUS / "configs" / row["model"].replace("/", "--")
        estimate = self.plan(model, *options, "--sequences", row["batch"])["estimate"]
        step_s = estimate["step_s"] - estimate["collectives_s"]
        yield "decode", step_s / row["between_tokens_s"] - 1
        if row["prefill_tokens_per_s"]:
            measured_s = row["batch"] * row["context"] / row["prefill_tokens_per_s"]
            prefill_s = estimate["prefill_s"] - estimate["prefill_collectives_s"]
            yield "prefill", prefill_s / measured_s - 1

    def test_the_rows_that_were_not_fitted_to_have_no_new_miss_of_a_tenth(self):
        """The calibration has seen only the odd lines."""
        if not H100_ROWS.exists():
            self.skipTest(f"{H100_ROWS} is not there")
        even_lines = list(enumerate(json_lines(H100_ROWS.read_text()), start=1))[1::2]
        errors = {(line, kind): e for line, row in even_lines for kind, e in self.errors(row)}
        self.assertGreater(len(errors), 25)
        for (line, kind), error in errors.items():
            if abs(error) > 0.1:
                print(f"the {kind} of line {line} is missed by {error:+.1%}")
            self.assertLessEqual(abs(error), KNOWN_MISSES.get((line, kind), 0.1), (line, kind))

    def test_one_sequence_reads_the_weights_at_the_gpus_bandwidth(self):
        for gpu, bytes_per_s in ("H100", 3350e9), ("L4", 300e9):
            plan = self.plan(self.config(), "--gpu", gpu, "--context", 128)
            roofline_s = plan["ranks"][0]["weight_bytes"] / bytes_per_s
            self.assertAlmostEqual(plan["estimate"]["step_s"] / roofline_s, 1.15, delta=0.15)

    def test_smaller_weights_decode_one_sequence_faster(self):
        steps = [
            self.estimate("--context", 128, "--weights", weights)["step_s"]
            for weights in ("int4", "fp8", "bf16")
        ]
        self.assertTrue(steps[0] < steps[1] < steps[2], steps)

    def test_a_small_sum_costs_its_links_latency(self):
        for options, latency_s in (
            (["--gpu", "H100"], 3.6e-6),
            (["--gpu", "H100", "--all-reduce", "nccl"], 16.7e-6),
            (["--gpu", "H100-PCIe"], 16.7e-6),
            (["--gpu", "H100", "--gpus-per-node", 2], 33.4e-6),
            (["--gpu", "H100", "--link-latency", 5], 5e-6),
        ):
            estimate = self.estimate(*options, "--ranks", 4, "--link-bandwidth", "1000TB")
            self.assertAlmostEqual(estimate["collectives_s"] / latency_s, 2 * 32 + 2, places=1)

    def test_a_layer_has_the_sums_of_its_family(self):
        """Besides the layers', a step has one for the embedding, and a gather for sampling."""
        links = ["--ranks", 2, "--link-latency", 1, "--link-bandwidth", "1000TB", "--layers", 6]
        for family, sums in ("gpt-neox", 1), ("gpt-neox-sequential", 2), ("olmo2", 3):
            estimate = self.plan(self.model(family), *links)["estimate"]
            self.assertAlmostEqual(estimate["collectives_s"] / 1e-6, 6 * sums + 2, places=1)

    def test_a_prefill_sends_bf16_and_hides_half_of_it(self):
        links = ["--link-latency", 0.000001, "--link-bandwidth", "100GB"]
        estimate = self.estimate("--ranks", 2, "--context", 4096, *links)
        sending_s = (2 * 32 + 1) * 4096 * 4096 * 2 / 100e9
        self.assertAlmostEqual(estimate["prefill_collectives_s"] / sending_s, 0.5, places=3)

    def test_a_cpu_has_no_estimate_without_measurements(self):
        self.assertNotIn("estimate", self.plan(self.config(), "--device", "cpu"))
