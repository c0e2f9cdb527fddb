"""Tests `bench`, `plan --rates`, and the cores that a rank takes. No test depends on speed."""

import csv
import io
import json
import os
import re
import subprocess
import unittest

from tests.program.scratch import ScratchCase
from tests.support.program import MPI_ENVIRONMENT, ROOT, command, json_lines, run

QUICK = ["--dummy-weights", "--new-tokens", 2, "--repeats", 1]


class Bench(ScratchCase):
    def config_only(self):
        model = self.model()
        for weights in model.glob("*.safetensors*"):
            weights.unlink()
        return model

    def test_workloads_past_the_position_limit_and_past_the_cache(self):
        workloads = ["--context", "8,300,100000", "--batch", "1,3", "--kv-memory", "4MiB"]
        done = run(
            "bench", self.config_only(), *QUICK, *workloads, "--json", ranks=2, back_end="cpu"
        )
        rows = json_lines(done.stdout)
        self.assertEqual(
            [(row["ranks"], row["context"], row["batch"]) for row in rows],
            [(2, context, batch) for context in (8, 300, 100000) for batch in (1, 3)],
            done.stderr,
        )
        for row in rows[:4]:
            for figure in ("prefill_tokens_per_s", "decode_tokens_per_s", "read_bytes_per_s"):
                self.assertGreater(row[figure], 0)
        for row in rows[4:]:
            self.assertIn("does not fit", row["error"])

    def rows(self, *options, model=None, **how):
        how = {"back_end": "cpu", **how}
        done = run("bench", model or self.config_only(), *QUICK, *options, "--json", **how)
        self.assertEqual(done.returncode, 0, done.stderr)
        return json_lines(done.stdout)

    def test_a_row_records_its_run_and_its_phases(self):
        workload = ["--context", 40, "--batch", 3, "--repeats", 3, "--kv-layout", "stripe"]
        for back_end in "cpu", "emulated":
            (row,) = self.rows(
                *workload, ranks=3, back_end=back_end, environment={"NCCL_ALGO": "Ring"}
            )
            expected = {"design": "GQA", "kv_layout": "stripe", "kv_copies": 1, "hosts": 1}
            expected |= {"collectives": 2 + 4 * row["layers"], "refused_requests": 0}
            self.assertEqual({key: row[key] for key in expected}, expected)
            self.assertIn("NCCL_ALGO=Ring", row["nccl_settings"])
            for key in "matrices_s", "attention_s", "collectives_s", "sampling_s", "host_s":
                self.assertTrue(0 < row[key] < 600, key)
            for key in "decode_tokens_per_s", "first_token_s", "between_tokens_s":
                self.assertTrue(0 < row[f"{key}_min"] <= row[key] <= row[f"{key}_max"], key)

    def test_the_work_of_a_step(self):
        shape = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
        shape |= {"intermediate_size": 96, "vocab_size": 256, "num_hidden_layers": 3}
        (self.folder / "config.json").write_text(json.dumps({"model_type": "llama", **shape}))
        workload = ["--context", 63, "--batch", 5]
        (row,) = self.rows(*workload, model=self.folder)
        weights = 3 * 128 * (2 * 128 + 2 * 64 + 3 * 96) + 256 * 128
        self.assertEqual(row["matrix_flops"], 2 * 5 * weights)
        self.assertEqual(row["attention_flops"], 5 * 3 * 4 * 64 * 4 * 32)
        self.assertEqual(row["attention_bytes"], 5 * 3 * 2 * 64 * 2 * 32 * 2)
        (shared,) = self.rows(*workload, "--shared-prefix", 48, model=self.folder)
        self.assertEqual(shared["attention_bytes"], row["attention_bytes"] * (64 + 4 * 16) / 320)
        self.assertLess(shared["peak_memory_bytes"], row["peak_memory_bytes"])

        (hybrid,) = self.rows(*workload, "--full-attention-interval", 3, model=self.folder)
        self.assertEqual((hybrid["design"], hybrid["linear_attention_layers"]), ("hybrid", 2))
        elements = 5 * 2 * 4 * 32 * 32  # of the states' matrices, which are read and written
        self.assertEqual(hybrid["attention_bytes"], row["attention_bytes"] / 3 + 2 * 4 * elements)
        self.assertEqual(hybrid["attention_flops"], row["attention_flops"] / 3 + 7 * elements)
        self.assertEqual(
            hybrid["kv_bytes_per_sequence"] - hybrid["state_bytes_per_sequence"],
            row["kv_bytes_per_sequence"] / 3,
        )

    def test_every_repeat_starts_with_an_empty_prefix_cache(self):
        """A prefix that was cached would be shared, and so take less memory."""
        workloads = ["--context", "64,64", "--batch", 4, "--cached-prefix", "--repeats", 2]
        uncached = self.rows("--context", 64, "--batch", 4)[0]["peak_memory_bytes"]
        self.assertEqual(
            [row["peak_memory_bytes"] for row in self.rows(*workloads)], [uncached] * 2
        )

    def test_attention_designs_on_one_shape(self):
        workload = ["--context", 32, "--batch", 2, "--layers", 5, "--decode-only"]
        for family in "llama3", "deepseek-v3":
            model = self.model(family)
            heads = json.loads((model / "config.json").read_text())["num_attention_heads"]
            mha, mqa, mla = (
                self.rows(*workload, *design, model=model)[0]
                for design in (["--kv-heads", heads], ["--kv-heads", 1], ["--mla-latent", 32])
            )
            self.assertEqual([row["design"] for row in (mha, mqa, mla)], ["MHA", "MQA", "MLA"])
            self.assertEqual(mha["kv_bytes_per_sequence"], heads * mqa["kv_bytes_per_sequence"])
            self.assertEqual((mla["layers"], mla["prefill_tokens_per_s"]), (5, None))
        self.assertIn("--dummy-weights", run("bench", model, "--layers", 1).stderr)

    def test_decode_only_leaves_valid_pages_of_every_kind(self):
        """--kv-memory starts the pool as NaN, which would break the logits."""
        workload = ["--context", 200, "--batch", 3, "--decode-only", "--kv-memory", "8MiB"]
        for family, options in (
            ("gemma4", ["--kv-dtype", "fp8"]),
            ("deepseek-v3", ["--kv-layout", "stripe"]),
            ("phi3", ["--shared-prefix", 200, "--top-p", 0.9]),
        ):
            (row,) = self.rows(*workload, *options, model=self.model(family), ranks=2)
            self.assertGreater(row["decode_tokens_per_s"], 0)

    def test_one_shard_alone(self):
        model = self.model("llama-64-heads")
        for layout in "replicate", "stripe":
            options = ["--context", 40, "--batch", 2, "--kv-layout", layout, "--kv-memory", "1MiB"]
            (row,) = self.rows(*options, "--shard-of", 6, model=model)
            (whole,) = self.rows(*options, model=model)
            self.assertEqual((row["ranks"], row["shard_of"], row["collectives_s"]), (1, 6, 0))
            share = {"replicate": 2 / 8, "stripe": 1 / 6}[layout]
            self.assertAlmostEqual(row["attention_bytes"] / whole["attention_bytes"], share)

    def test_a_serving_load_counts_what_the_queue_refuses(self):
        load = ["--context", 64, "--batch", 2, "--requests", 12, "--max-queue", 3]
        (flood,) = self.rows(*load, "--rate", 1e9)
        self.assertEqual((flood["refused_requests"], flood["shared_tokens"]), (9, 16))
        (row,) = self.rows(*load, "--rate", 300, "--max-queue", 12)
        self.assertEqual((row["refused_requests"], row["decode_limit_share"]), (0, None))
        self.assertTrue(0 < row["first_token_s"] <= row["first_token_s_p99"])

    def test_real_prompts_come_from_a_file(self):
        path = self.folder / "prompts.jsonl"
        lines = [{"prompt": [5] * n} for n in (4, 9, 20, 999)]
        lines[1] = {"custom_id": "a", "url": "/v1/completions", "body": lines[1]}
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        model, given = self.config_only(), ["--input", path, "--requests", 3]
        rows = self.rows(*given, "--batch", "1,2", model=model)
        self.assertEqual(
            [(row["context"], row["requests"], row["input"]) for row in rows],
            [(11, 3, str(path)), (11, 4, str(path))],
        )
        self.assertIn("random prompts", run("bench", model, *given, "--context", 8).stderr)
        path.write_text('{"prompt": [5]}\n{"prompt": [99999999]}\n')
        self.assertIn("line 2 of --input", run("bench", model, *QUICK, *given).stderr)

    def test_a_set_acceptance_rate(self):
        model = self.config_only()
        drafts = ["--draft", model, "--draft-tokens", 3, "--context", 8, "--batch", 4]
        for rate, expected in (1, 4), (0.5, 1.875):
            (row,) = self.rows(
                *drafts, "--new-tokens", 200, "--draft-acceptance", rate, model=model
            )
            self.assertAlmostEqual(row["tokens_per_step"], expected, delta=0.15)
            self.assertAlmostEqual(row["accepted_draft_share"], (expected - 1) / 3, delta=0.05)
        self.assertNotIn("draft", self.rows("--context", 8, "--batch", 1, model=model)[0])

    def test_csv_and_table(self):
        model = self.config_only().rename(self.folder / '=a,"b"')
        words = command("bench", model.name, *QUICK, "--context", "8,100000", "--batch", 1)
        text, table = (
            subprocess.check_output(
                [*words, "--kv-memory", "1MiB", *form], cwd=self.folder, stderr=subprocess.DEVNULL
            ).decode()
            for form in (["--csv"], [])
        )
        good, unfit = csv.DictReader(io.StringIO(text), strict=True)
        self.assertEqual((good["model"], good["error"]), ('\'=a,"b"', ""))
        self.assertGreater(float(good["decode_tokens_per_s"]), 0)
        self.assertEqual((unfit["context"], unfit["decode_tokens_per_s"]), ("100000", ""))
        self.assertRegex(table, r"context +batch.*\n +8 +1 +[\d.]+ .*\n +100000 +1 +does not fit")

    def test_the_legend_explains_every_column_of_the_table(self):
        model = self.config_only()
        always = {"context", "batch", "decode tok/s", "ITL ms", "p95 ms", "p99 ms", "memory GiB"}
        always |= {"GEMM %", "attn %", "samp %", "host %"}
        prefill = {"prefill tok/s", "TTFT ms"}
        for ranks, options, others in (
            (1, ["--decode-only"], {"% of roofline"}),
            (1, ["--rate", 1000, "--requests", 2], prefill | {"refused"}),
            (
                2,
                ["--repeats", 2, "--cached-prefix"],
                prefill | {"+- %", "% of roofline", "comm %", "cached speedup"},
            ),
        ):
            workloads = ["--context", "100000,8", "--batch", 1, "--kv-memory", "1MiB"]
            done = run("bench", model, *QUICK, *workloads, *options, ranks=ranks, back_end="cpu")
            table, legend = done.stdout.split("\n\n")
            upper, lower, unfit, measured = table.split("\n")
            headings = [  # columns are aligned to the right
                f"{upper.ljust(len(lower))[: word.end()].split('  ')[-1]} {word[0]}".strip()
                for word in re.finditer(r"\S+", lower)
            ]
            self.assertEqual(set(headings), always | others)
            self.assertEqual(set(re.findall(r"^  (.+?): +\S", legend, re.M)), always | others)
            self.assertIn("does not fit", unfit)
            self.assertEqual(len([float(cell) for cell in measured.split()]), len(headings))

    def test_plan_estimates_from_rows(self):
        """The rows are given times that follow a known law, which the estimate must recover."""
        model, path = self.config_only(), self.folder / "rows.jsonl"
        workloads = ["--context", "32,512", "--batch", 2, "--decode-only", "--kv-layout", "stripe"]
        rows = [row for ranks in (1, 2) for row in self.rows(*workloads, model=model, ranks=ranks)]
        rows += self.rows(*workloads, "--shard-of", 7, model=model)
        for row in rows:
            row |= {"read_bytes_per_s": 1e9 * row["ranks"], "flops_per_s": 1e15}
            times = {"matrices_s": 2e-9 * row["matrix_bytes"], "sampling_s": 1e-5, "host_s": 2e-5}
            times["attention_s"] = 3e-5 + 1.5e-9 * row["attention_bytes"]
            times["collectives_s"] = 5e-6 * row["collectives"] + row["sent_bytes"] / 1e9
            row |= {"between_tokens_s": sum(times.values()), **times}
        path.write_text("".join(json.dumps(row) + "\n" for row in rows[:4]))
        asked = ["--ranks", 7, "--context", 513, "--sequences", 2, "--kv-layout", "stripe"]
        asked += ["--rates", path, "--link-latency", 5, "--link-bandwidth", "1GB"]
        estimate = json.loads(run("plan", model, *asked, "--json").stdout)["estimate"]
        self.assertAlmostEqual(estimate["step_s"] / rows[5]["between_tokens_s"], 1, delta=0.02)
        self.assertEqual([check["ranks"] for check in estimate["checks"]], [1, 2])
        self.assertLess(max(abs(check["worst_error"]) for check in estimate["checks"]), 1e-3)
        self.assertIn(rows[0]["device"], estimate["devices"])
        self.assertIn("not measured", run("plan", model, *asked).stdout)
        bare = {"ranks": 1, "context": 8, "batch": 1, "decode_tokens_per_s": 5}
        for row, words in ((bare | {"format": 1}, "phase times"), (bare, 'no "format" key')):
            path.write_text(json.dumps(row) + "\n")
            self.assertIn(words, run("plan", model, *asked).stderr)

    def test_plan_reads_the_rows_of_format_1(self):
        """Release 0.1.0 wrote the file. Of its rows, two are of a fixed batch that ran."""
        asked = ["--ranks", 1, "--context", 64, "--sequences", 2, "--json"]
        rows = ROOT / "tests" / "program" / "rows-format-1.jsonl"
        done = run("plan", self.config_only(), *asked, "--rates", rows)
        self.assertEqual(done.returncode, 0, done.stderr)
        estimate, measured = json.loads(done.stdout)["estimate"], json_lines(rows.read_text())[1]
        self.assertEqual((estimate["rows"], estimate["devices"]), (2, measured["device"]))
        self.assertAlmostEqual(estimate["matrices_s"] / measured["matrices_s"], 1, delta=0.5)

    def threads(self, *launcher, options=()):
        program = command("bench", self.config_only(), *QUICK, "--context", 1, back_end="cpu")
        done = subprocess.run(
            [*launcher, *program, "--batch", "1", *options],
            env={**os.environ, **MPI_ENVIRONMENT},
            capture_output=True,
            encoding="utf-8",
            check=True,
        )
        return [int(count) for count in re.findall(r"(\d+) threads?", done.stderr)]

    def test_ranks_share_all_cores_unless_a_binding_was_chosen(self):
        [cores] = self.threads()
        if cores < 2:
            raise unittest.SkipTest("there is one core")
        self.assertEqual(self.threads("mpirun", "-np", "1"), [cores])
        self.assertEqual(self.threads("mpirun", "-np", "1", "sh", "-c", '"$@"; :', "sh"), [cores])
        self.assertIn(sum(self.threads("mpirun", "-np", "2")), (cores - 1, cores))
        self.assertEqual(self.threads("mpirun", "-np", "1", "--bind-to", "core"), [1])
        self.assertEqual(self.threads("mpirun", "-np", "1", options=["--keep-binding"]), [1])
        self.assertEqual(self.threads("mpirun", "-np", "1", options=["--threads", "3"]), [3])
