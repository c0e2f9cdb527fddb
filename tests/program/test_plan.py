"""The `plan` command, and that the engine starts with the sizes that it predicts."""

import json
import re
import shlex

from tests.program.scratch import ScratchCase
from tests.support.program import CORPUS, ROOT, json_lines, peak_memory, run

MIB, GIB = 2**20, 2**30
BYTES = ("weight_bytes", "cache_bytes", "scratch_bytes", "offload_bytes")
# A Gated DeltaNet head of 128 keeps a matrix, and the query, key and value of 3 tokens, in fp32.
HEAD_STATE_BYTES = (128 * 128 + 3 * 3 * 128) * 4

# The corpus's configs that are refused: words of the message, and those of docs/plan.md.
REFUSED = {
    "Qwen--Qwen2-VL-2B-Instruct-AWQ": ('model_type "qwen2_vl" is not supported', "Qwen2-VL"),
    "google--gemma-7b": ('model_type "gemma" is not supported', "the first Gemma"),
    "SafeAILab--EAGLE3-LLaMA3.1-8B": ("a draft head, which cannot run alone", "an EAGLE-3 head"),
    "nvidia--Qwen3.6-27B-NVFP4": ('"modelopt MIXED_PRECISION" is not', "`MIXED_PRECISION`"),
    "nvidia--Qwen3.6-35B-A3B-NVFP4": ('"modelopt MIXED_PRECISION" is not', "`MIXED_PRECISION`"),
}


class PlanCase(ScratchCase):
    def config(
        self, layers=32, heads=32, kv_heads=8, head_width=128, hidden=4096, vocabulary=32000
    ):
        shape = {
            "model_type": "llama",
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": head_width,
            "hidden_size": hidden,
            "intermediate_size": 3 * hidden,
            "vocab_size": vocabulary,
            "max_position_embeddings": 8192,
        }
        (self.folder / "config.json").write_text(json.dumps(shape))
        return self.folder

    def plan(self, model, *options):
        done = run("plan", model, "--json", *options)
        self.assertEqual(done.returncode, 0, done.stderr)
        return json.loads(done.stdout)


class Plan(PlanCase):
    def test_bytes_by_design_and_type(self):
        for kv_heads, size in ((32, 4 * GIB), (8, GIB), (1, GIB // 8)):
            plan = self.plan(self.config(kv_heads=kv_heads), "--context", 8192, "--ranks", 4)
            self.assertEqual(plan["kv_bytes_per_sequence"], size)
            self.assertEqual(
                [rank["copies"] for rank in plan["ranks"]], [max(4 // kv_heads, 1)] * 4
            )
            self.assertEqual(
                {design["design"]: design["kv_bytes_per_sequence"] for design in plan["designs"]},
                {
                    "MHA": 4 * GIB,
                    "GQA": GIB,
                    "MQA": GIB // 8,
                    "MLA": 32 * 8192 * 576 * 2,
                    "hybrid": size // 4 + 24 * 32 * HEAD_STATE_BYTES,
                },
            )
        for width in (64, 128):
            wide, *narrow = self.plan(self.config(head_width=width))["variants"][:3]
            for variant in narrow:
                self.assertLessEqual(
                    variant["kv_bytes_per_sequence"], 0.55 * wide["kv_bytes_per_sequence"]
                )

    def test_a_hybrid_is_compared_with_full_attention_and_its_states_take_room(self):
        load = [self.config(), "--full-attention-interval", 4, "--context", 1024, "--draft", "off"]
        load += ["--ranks", 2, "--device-memory", "24GB", "--sequences", 100]
        plan, state = self.plan(*load), 24 * 32 * HEAD_STATE_BYTES
        sizes = {
            each["design"]: (each["kv_bytes_per_sequence"], each["state_bytes_per_sequence"])
            for each in plan["designs"]
        }
        self.assertEqual(sizes["GQA"], (128 * MIB, 0))
        self.assertEqual(sizes["hybrid"], (32 * MIB + state, state))
        self.assertEqual(plan["kv_bytes_per_sequence"], 32 * MIB + state)
        rank = plan["ranks"][0]
        self.assertTrue(state / 2 <= rank["state_bytes_per_sequence"] < 1.02 * state / 2)
        sequence_bytes = 16 * MIB + rank["state_bytes_per_sequence"]
        self.assertEqual(plan["max_sequences"], rank["cache_bytes"] // sequence_bytes)
        self.assertRegex(
            run("plan", *load).stdout,
            r"Gated DeltaNet in 24 layers(?s:.*) MiB +\[W+s+R+K+\.+\](?s:.*)\n\* hybrid",
        )

    def test_the_fewest_ranks_hold_the_load_and_fewer_do_not(self):
        load = [self.config(), "--context", 8192, "--sequences", 100, "--device-memory", "24GB"]
        for layout in ("replicate", "stripe"):
            fewest = self.plan(*load, "--kv-layout", layout)["fewest_ranks"]
            fits = [
                self.plan(*load, "--kv-layout", layout, "--ranks", n)["fits"]
                for n in range(1, fewest + 1)
            ]
            self.assertEqual(fits, [False] * (fewest - 1) + [True])

    def test_the_recommended_options_hold_the_load(self):
        load = [self.config(), "--context", 8192, "--sequences", 70, "--device", "cpu"]
        load += ["--device-memory", "100GB"]
        default = self.plan(*load)
        recommended = self.plan(*load, *default["options"].split())
        self.assertLess(default["cache_tokens"], 70 * 8192)
        self.assertEqual((recommended["cache_tokens"], recommended["refusal"]), (70 * 8192, None))

    def test_a_striped_plan_promises_only_what_the_engine_runs(self):
        """Each sequence has 3 pages on 2 ranks, so one rank may get 2 pages of every sequence."""
        model = self.config(layers=2, heads=4, kv_heads=1, head_width=16, hidden=32, vocabulary=64)
        page_bytes = 2 * 16 * 16 * 2 * 2
        layout, six_pages = ["--kv-layout", "stripe"], ["--kv-memory", 6 * page_bytes]
        load = [model, "--device", "cpu", "--ranks", 2, "--context", 48, "--sequences", 4, *layout]
        plan = self.plan(*load, *six_pages)
        self.assertEqual((plan["max_sequences"], plan["fits"]), (3, False))

        def bench_errors(*options):
            cells = ["--context", 46, "--new-tokens", 1, "--batch", "3,4", "--repeats", 1]
            cells += ["--dummy-weights", "--json", *layout, *options]
            done = run("bench", model, *cells, ranks=2, back_end="cpu")
            return [row.get("error") for row in json_lines(done.stdout)]

        three, four = bench_errors(*six_pages)
        self.assertIsNone(three)
        self.assertIn("does not fit", four)
        self.assertEqual(bench_errors(*plan["options"].split()), [None, None])

    def test_the_automatic_layout_stripes_only_what_replication_does_not_hold(self):
        """Each of 2 ranks has 6 pages: 96 tokens replicated, and 192 striped."""
        model = self.config(layers=2, heads=4, kv_heads=1, head_width=16, hidden=32, vocabulary=64)
        memory = ["--device", "cpu", "--kv-memory", 6 * 2 * 16 * 16 * 2 * 2]
        cell = ["--dummy-weights", "--context", 8, "--batch", 1, "--new-tokens", 1, "--repeats", 1]
        for context, batch, layout, started in (
            (96, 1, "replicate", False),
            (97, 1, "stripe", True),
            (32, 3, "replicate", True),
            (32, 4, "stripe", True),
            (32, 7, "replicate", False),
            (128, 2, "stripe", False),
        ):
            with self.subTest(context=context, batch=batch):
                load = ["--context", context, "--sequences", batch]
                self.assertEqual(
                    self.plan(model, *memory, "--ranks", 2, *load)["kv_layout"], layout
                )
                if started:
                    limits = ["--max-context", context, "--max-batch", batch, "--json"]
                    done = run("bench", model, *memory, *cell, *limits, ranks=2)
                    self.assertEqual(json.loads(done.stdout)["kv_layout"], layout)
                    self.assertEqual("striped because" in done.stderr, layout == "stripe")
        load = [model, *memory, "--ranks", 2, "--context", 32, "--sequences", 4]
        self.assertIn("makes it fit: 6 sequences, against 3", run("plan", *load).stdout)
        self.assertIn(
            "stripe would make it fit", run("plan", *load, "--kv-layout", "replicate").stdout
        )

    def test_gpus_are_known_by_name(self):
        for typed, name, least_gib, most_gib in (
            ("NVIDIA H100 80GB HBM3", "H100", 78, 79.2),
            ("h100_pcie", "H100-PCIe", 78, 79.2),
            ("a10", "A10", 21, 22.1),
            ("A100-40", "A100-40GB", 38, 39.5),
            ("NVIDIA GeForce RTX 4090", "RTX-4090", 22.5, 23.6),
        ):
            plan = self.plan(self.config(), "--gpu", typed)
            self.assertEqual(plan["gpu"], name)
            self.assertTrue(least_gib < plan["device_bytes"] / GIB < most_gib, plan["device_bytes"])
        smaller = self.plan(self.config(), "--gpu", "H100", "--device-memory", "20GB")
        self.assertEqual(smaller["device_bytes"], 20 * 10**9)

    def test_counts_take_the_suffixes_of_vllm(self):
        for typed, count in ("32k", 32000), ("32K", 32768), ("1.1k", 1100), ("1M", 2**20):
            self.assertEqual(self.plan(self.config(), "--context", typed)["context"], count)
        options = ["--input", "-", "--max-tokens", "2K", "--max-output-tokens", "1k"]
        done = run("generate", self.model(), *options, stdin='{"prompt": [1]}')
        self.assertIn("max_tokens 2048 is more than --max-output-tokens 1000", done.stdout)

    def test_bad_options_are_refused_with_their_likely_meaning(self):
        for options, words in (
            (["--device-memory", 80], "did you mean 80GB?"),
            (["--device-memory", 81559], "did you mean 81559MiB?"),
            (["--link-bandwidth", 450], "did you mean 450GB?"),
            (["--gpu", "H1000"], "one of H100, H100-PCIe"),
            (["--gpu", "H10"], "is unknown"),
            (["--gpu", "L4", "--device", "cpu"], "only one of"),
            (["--ranks", "4,6", "--replicas", 4], "does not divide --ranks 6"),
            (["--context", "1.0001k"], "a whole number"),
            (["--context", "32kb"], "a whole number"),
            (["--context", "17M"], "a whole number"),
        ):
            done = run("plan", self.config(), *options)
            self.assertEqual(done.returncode, 2, options)
            self.assertIn(words, done.stderr)

    def test_replicas_share_the_load(self):
        model = [self.config(), "--gpu", "L40S"]
        one = self.plan(*model, "--ranks", 2, "--sequences", 10)
        three = self.plan(*model, "--ranks", 6, "--replicas", 3, "--sequences", 30)
        self.assertEqual(three["ranks"], one["ranks"])
        self.assertEqual(three["max_sequences"], 3 * one["max_sequences"])
        self.assertEqual(three["estimate"]["step_s"], one["estimate"]["step_s"])
        self.assertEqual(three["options"], "--replicas 3 " + one["options"])

    def test_the_recommendation_is_the_fastest_that_fits(self):
        load = [self.config(), "--gpu", "L4", "--sequences", 16]
        plan = self.plan(*load, "--ranks", 8)
        ways = plan["arrangements"]
        self.assertEqual([way["replicas"] for way in ways], [1, 2, 4, 8])
        self.assertEqual(plan["recommended"], min(ways, key=lambda way: way["estimate"]["load_s"]))
        self.assertGreater(plan["recommended"]["replicas"], 1)  # PCIe makes sums slow

    def test_a_load_that_does_not_fit_is_told_the_fewest_gpus(self):
        load = [self.config(), "--gpu", "L4", "--sequences", 60]
        fewest = self.plan(*load)["recommended"]["ranks"]
        counts = ",".join(map(str, range(1, fewest + 2)))
        plans = json_lines(run("plan", *load, "--ranks", counts, "--json").stdout)
        fits = [any(way["fits"] for way in plan["arrangements"]) for plan in plans]
        self.assertEqual(fits.index(True), fewest - 1)
        table = run("plan", *load, "--ranks", counts).stdout
        self.assertEqual(table.count("does not fit"), fits.count(False))
        self.assertRegex(table, rf"\n\* {fewest} (?s:.*)mpirun -np {fewest} lockstep serve")

        many = self.plan(self.config(), "--gpu", "L4", "--sequences", 2000)["recommended"]
        self.assertGreaterEqual(many["max_sequences"], 2000)
        self.assertLessEqual(many["ranks"] / many["replicas"], 8)
        self.assertIsNone(self.plan(self.config(), "--device-memory", "1GB")["recommended"])

    def test_the_recommended_command_keeps_the_settings_and_parses(self):
        model = self.folder / "Ada's model"
        model.mkdir()
        (self.config() / "config.json").rename(model / "config.json")
        settings = ["--weights", "int4", "--kv-dtype", "int8"]
        plan = self.plan(model, "--ranks", 2, "--replicas", 2, *settings)
        words = shlex.split(plan["recommended"]["command"])
        self.assertEqual(words[:6], ["mpirun", "-np", "2", "lockstep", "serve", str(model)])
        self.assertEqual(words[6:], plan["options"].split() + settings)
        self.assertEqual(run(*words[4:], "--help").returncode, 0)

    def test_every_table_has_a_legend(self):
        output = run("plan", self.config()).stdout
        for heading in ("layout", "one sequence", "fewest GPUs", "design", "KV heads"):
            self.assertRegex(output, rf"\n +{heading}: +\S")

    def test_nothing_fits(self):
        plan = self.plan(self.config(), "--device-memory", "1GB")
        self.assertEqual((plan["max_sequences"], plan["fewest_ranks"]), (0, None))
        self.assertGreater(plan["ranks"][0]["weight_bytes"], 10 * GIB)
        done = run("plan", self.config(), "--device-memory", "1GB", "--ranks", 2)
        self.assertEqual((done.returncode, len(re.findall(r"\[W+> \d+%", done.stdout))), (0, 2))

    def corpus(self):
        if not CORPUS.exists():
            self.skipTest(f"{CORPUS} is not there")
        return {path.parent.name: path.parent for path in CORPUS.rglob("config.json")}

    def published(self, name, *options):
        return self.plan(self.corpus()[name], *options)

    def test_published_configs_are_planned_or_refused_as_documented(self):
        folders, docs = self.corpus(), (ROOT / "docs" / "plan.md").read_text()
        refused = folders.keys() & REFUSED.keys()
        for name in folders.keys() - refused:
            with self.subTest(name):
                plan = self.plan(folders[name], "--ranks", 3, "--context", 1024, "--gpu", "B200")
                self.assertGreater(plan["kv_bytes_per_sequence"], 0)
                self.assertGreater(plan["estimate"]["step_s"], 0)
                self.assertTrue(plan["recommended"]["fits"])
        for name in refused:
            done, (message, documented) = run("plan", folders[name]), REFUSED[name]
            self.assertEqual(done.returncode, 1, name)
            self.assertIn(message, done.stderr)
            self.assertIn(documented, docs)
        self.assertGreater(len(folders), len(refused))
        print(f"{len(folders) - len(refused)} configs were planned, and {len(refused)} refused")

    def test_the_fewest_ranks_count_on_all_of_the_windows_kv_heads(self):
        """The full-attention layers have 4 KV heads, but the others' 16 are split further."""
        load = ["google--gemma-4-31B-it", "--context", 1024, "--sequences", 500, "--ranks", 8]
        plan = self.published(*load, "--kv-layout", "replicate")
        self.assertEqual((plan["fits"], plan["fewest_ranks"]), (True, 8))

    def test_a_latent_is_copied_or_striped(self):
        for layout, share in (("replicate", 1), ("stripe", 8)):
            plan = self.published(
                "deepseek-ai--DeepSeek-V3", "--ranks", 8, "--context", 1024, "--kv-layout", layout
            )
            self.assertEqual(plan["kv_bytes_per_sequence"], 1024 * 70272)
            self.assertEqual([r["kv_bytes_per_token"] for r in plan["ranks"]], [70272 / share] * 8)
            self.assertLess(sum(r["weight_bytes"] for r in plan["ranks"]), 1.1 * plan["parameters"])

    def test_windows_stop_growing_and_sharing_layers_take_nothing(self):
        # Of 35 layers, 3 full and 12 windowed ones have caches.
        plan = self.published("google--gemma-4-E2B-it", "--context", 32768)
        exact = (3 * 32768 * 512 + 12 * 512 * 256) * 2 * 2
        self.assertEqual(plan["kv_bytes_per_sequence"], exact)
        self.assertLess(plan["ranks"][0]["kv_bytes_per_token"] * 32768, 1.01 * exact)

    def startup_summary(self, model, *options, ranks):
        cell = ["--dummy-weights", "--context", 1, "--batch", 1, "--new-tokens", 1, "--repeats", 1]
        done = run("bench", model, *cell, *options, ranks=ranks, back_end="cpu")
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stderr

    def test_stripes_hold_n_times_the_tokens_of_one_rank(self):
        for kv_heads in (1, 2, 4):
            model = self.config(
                layers=2, heads=12, kv_heads=kv_heads, head_width=16, hidden=32, vocabulary=64
            )
            memory = ["--kv-memory", "1MiB"]
            one = MIB // (2 * kv_heads * 16 * 2 * 2)
            for ranks in (2, 3, 4, 6):
                planned = self.plan(model, *memory, "--ranks", ranks, "--kv-layout", "stripe")
                self.assertEqual(planned["cache_tokens"], ranks * one)
            striped = self.startup_summary(model, *memory, "--kv-layout", "stripe", ranks=6)
            self.assertIn(f"Cache    {6 * one} tokens", striped)
            self.assertNotIn("would hold", striped)
            gain = 6 * one - kv_heads * one
            self.assertIn(f"would hold {gain} more", self.startup_summary(model, *memory, ranks=6))

    def test_the_engine_starts_with_the_plans_table(self):
        model = self.model("qwen2-window-yarn", max_position_embeddings=100000)
        options = ["--max-context", 40, "--max-batch", 3, "--kv-dtype", "fp8"]
        row = re.compile(r"^  \d+ +[\d-]+ +[\d-]+ +\d+(?: +[\d.]+ \w+){3}", re.MULTILINE)
        for back_end, device in (("cpu", "cpu"), ("emulated", "cuda")):
            with self.subTest(back_end):
                planned = run("plan", model, "--ranks", 2, "--device", device, *options)
                started = run(
                    "generate", model, "--input", "-", *options, ranks=2, back_end=back_end
                )
                self.assertEqual(len(row.findall(planned.stdout)), 2)
                self.assertEqual(row.findall(started.stderr), row.findall(planned.stdout))

    def test_resident_memory_is_the_plans(self):
        model = self.config(layers=4, heads=9, kv_heads=3, head_width=64, hidden=1024)
        options = ["--kv-memory", "300MiB", "--kv-offload", "50MiB", "--max-batch", 8]
        options += ["--max-context", 1024, "--kv-layout", "stripe", "--kv-dtype", "int8"]
        cell = [
            "--dummy-weights",
            "--context",
            600,
            "--batch",
            2,
            "--new-tokens",
            4,
            "--repeats",
            1,
        ]
        for ranks in (1, 2):
            plan = self.plan(model, "--device", "cpu", "--ranks", ranks, *options)
            _, histories = peak_memory("bench", model, *cell, *options, ranks=ranks)
            planned = sorted(sum(rank[part] for part in BYTES) for rank in plan["ranks"])
            peaks = sorted(history[-1] for history in histories)
            for peak, total in zip(peaks, planned, strict=True):
                print(f"{ranks} ranks: peak {peak / MIB:.1f} MiB, plan {total / MIB:.1f} MiB")
                self.assertLessEqual(total, peak)
                self.assertLessEqual(peak, 1.05 * total + 48 * MIB)
