"""Tests `report` and `launch/sweep`. The charts are read back from their SVG."""

import json
import math
import os
import random
import re
import shutil
import subprocess
from xml.etree import ElementTree

from tests.program.scratch import ScratchCase
from tests.support.program import BUILD, MPI_ENVIRONMENT, ROOT, json_lines, run

PHASES = ("matrices_s", "attention_s", "collectives_s", "sampling_s", "host_s")
SAMPLER = ("temperature", "top_k", "top_p", "min_p")
FIGURES = ("prefill_tokens_per_s", "decode_tokens_per_s", "first_token_s", "between_tokens_s")


def row(ranks, rate=100, context=2000, batch=1, **changes):
    workload = {"format": 1, "ranks": ranks, "context": context, "batch": batch}
    setup = {"model": "m", "parameters": 1000, "design": "GQA", "kv_heads": 2, "device": "card"}
    cache = {"kv_layout": "replicate", "kv_dtype": "bf16", "kv_copies": 1}
    return {**workload, **setup, **cache, "decode_tokens_per_s": rate, **changes}


def retrieval(side=0, found=((4, 3, 0), (1, 2, 4)), **changes):
    """A row of `eval retrieval`. `found` has the facts found of 4, by context and depth."""
    parts = [
        {"context": 1000 * (1 + i), "depth": j / 2, "samples": 4, "passed": passed}
        for i, line in enumerate(found)
        for j, passed in enumerate(line)
    ]
    parts.append({"context": 9000, "depth": 0.0, "samples": 0, "passed": 0, "error": "too long"})
    run = {"format": 1, "eval": "retrieval", "side": side, "ranks": 1, "context": 2000, "seed": 3}
    setup = {"model": "m", "kv_heads": 2, "kv_dtype": "bf16", "kv_bytes_per_sequence": 64000}
    return {**run, **setup, "parts": parts, "compared_tokens": 9 * side, **changes}


def tables(page):
    """For each table of the page, its cells by the names of its lines."""
    return [
        {
            name: re.findall("<td>(.*?)</td>", cells)
            for name, cells in re.findall('<th scope="row">(.*?)</th>(.*)', table)
        }
        for table in page.split("<table>")[1:]
    ]


def texts(chart, classes=""):
    return [each.text for each in chart.iterfind(".//{*}text") if classes in each.get("class")]


def tooltips(chart):
    return [each.text for each in chart.iterfind("*/{*}title")]


def lines(chart, kind="series"):
    return [
        [tuple(map(float, pair.split(","))) for pair in line.get("points").split()]
        for line in chart.iterfind(f"{{*}}polyline[@class='{kind}']")
    ]


def value_at(chart, y, scale=lambda value: value):
    """The value at a height of the chart, read off its first and last ticks."""
    grid = [float(each.get("d").split()[-1]) for each in chart.iterfind("*[@class='grid']")]
    ticks = [scale(float(text.replace(",", ""))) for text in texts(chart, "end")]
    return ticks[0] + (ticks[-1] - ticks[0]) * (y - grid[0]) / (grid[-1] - grid[0])


class Report(ScratchCase):
    def run_report(self, *files):
        paths = [self.folder / f"{i}.jsonl" for i in range(len(files))]
        for path, rows in zip(paths, files, strict=True):
            path.write_text(
                rows if isinstance(rows, str) else "".join(json.dumps(r) + "\n" for r in rows)
            )
        return run("report", *paths, "--output", self.folder / "out")

    def report(self, *files):
        """Returns the page, and the charts by name."""
        done = self.run_report(*files)
        out = self.folder / "out"
        self.assertEqual((done.returncode, done.stdout), (0, f"{out}/index.html\n"), done.stderr)
        page = (out / "index.html").read_text(encoding="utf-8")
        charts = {path.stem: ElementTree.parse(path).getroot() for path in out.glob("*.svg")}
        self.assertEqual(set(re.findall('<figure id="(.*?)"', page)), set(charts))
        self.assertNotRegex(page, r'<script|<link|src=|url\(|href="[^#]')
        return page, charts

    def test_scaling_and_efficiency_start_at_the_smallest_count_that_fits(self):
        spread = {"decode_tokens_per_s_min": 120, "decode_tokens_per_s_max": 180}
        page, charts = self.report(
            [row(8, 200), row(1, None, error="does not fit: too long")],
            [row(2, 100), row(4, 150, **spread)],
        )
        scaling, efficiency = charts["decode-scaling-1"], charts["decode-efficiency-1"]
        for kind, rates in (("series", [100, 150, 200]), ("ideal", [100, 200, 400])):
            (line,) = lines(scaling, kind)
            self.assertEqual([round(value_at(scaling, y)) for _, y in line], rates)
        (bar,) = scaling.iterfind("*[@class='spread']")
        ends = re.search(r" ([\d.]+)h.*V([\d.]+)", bar.get("d")).groups()
        self.assertEqual([round(value_at(scaling, float(y))) for y in ends], [120, 180])
        shares = [round(value_at(efficiency, y)) for _, y in lines(efficiency)[0]]
        self.assertEqual(shares, [100, 75, 50])
        self.assertIn("% of the ideal, against 2 ranks", texts(efficiency))
        self.assertIn("context 2,000 · batch 1 · 1 rank: does not fit: too long", page)

    def test_runs_with_other_sampling_or_options_are_not_merged(self):
        model, rows = self.model(), []
        workload = ["--context", 8, "--batch", 1, "--repeats", 1, "--new-tokens", 2, "--json"]
        for options in [], ["--top-p", 0.9], ["--temperature", 0.7], ["--max-step-tokens", 4]:
            rows += json_lines(run("bench", model, *workload, *options, back_end="cpu").stdout)
        unknown = {key: value for key, value in rows[0].items() if key not in SAMPLER}
        page, _ = self.report([*rows, unknown])
        self.assertEqual(page.count("<table>"), 5)
        for label in "greedy", "temperature 1, top-p 0.9<", "temperature 0.7<", "step-tokens 4":
            self.assertIn(label, page)

    def test_charts_have_literal_colours(self):
        self.report([row(1, 100), row(2, 150), retrieval()])
        for path in (self.folder / "out").glob("*.svg"):
            svg = path.read_text()
            self.assertNotRegex(svg, r"var\(|currentColor")
            unconditional = svg.split("@media")[0]
            self.assertRegex(unconditional, r"\.paper\{fill:#fff\}.*text\{fill:#1f2328\}")

    def test_each_line_names_its_base_where_they_differ(self):
        _, charts = self.report([row(n * batch, batch=batch) for n in (1, 2) for batch in (1, 4)])
        self.assertEqual(
            texts(charts["decode-efficiency-1"], "key"),
            ["batch 1, against 1 rank", "batch 4, against 4 ranks", "ideal"],
        )

    def test_a_wide_range_is_logarithmic(self):
        waits = {100: 0.002, 1000: 0.03, 10000: 0.7}
        _, charts = self.report([row(1, context=c, between_tokens_s=s) for c, s in waits.items()])
        chart = charts["between-tokens-1"]
        (line,) = lines(chart)
        self.assertAlmostEqual(line[1][0], (line[0][0] + line[2][0]) / 2, delta=0.1)
        for (_, y), seconds in zip(line, waits.values(), strict=True):
            self.assertAlmostEqual(value_at(chart, y, math.log), math.log(1e3 * seconds), 2)
        self.assertIn("ms (log scale)", texts(chart))

    def test_one_stray_repeat_does_not_make_a_scale_logarithmic(self):
        _, charts = self.report([row(1, decode_tokens_per_s_min=1), row(2)])
        self.assertIn("tokens/s", texts(charts["decode-scaling-1"]))

    def test_retrieval_is_a_heat_map_for_each_variant(self):
        page, charts = self.report([retrieval(), retrieval(1, [[0] * 3] * 2, kv_dtype="int8")])
        self.assertEqual(set(charts), {"retrieval-1", "retrieval-2"})
        self.assertEqual(texts(charts["retrieval-2"], "subtitle"), ["B: m, 2 KV heads, int8 cache"])
        chart = charts["retrieval-1"]
        labels = list(chart.iterfind("{*}text"))
        contexts = {each.get("y"): each.text for each in labels if "end" in each.get("class")}
        depths = {each.get("x"): each.text for each in labels if each.text.isdigit()}
        read = {
            (contexts[each.get("y")], depths[each.get("x")]): each.text
            for each in labels
            if each.text.endswith("%")
        }
        places = [
            (context, depth) for context in ("1,000", "2,000") for depth in ("0", "50", "100")
        ]
        shares = ("100%", "75%", "0%", "25%", "50%", "100%")
        self.assertEqual(read, dict(zip(places, shares, strict=True)))
        cells = sorted(chart.iterfind("{*}rect[@x]"), key=lambda cell: cell.findtext("{*}title"))
        lightness = [sum(bytes.fromhex(cell.get("fill")[1:])) for cell in cells]
        self.assertEqual((lightness, len(set(lightness))), (sorted(lightness), 5))
        (table,) = tables(page)
        self.assertEqual(table["context 1000, depth 50%"], ["3/4", "0/4"])
        self.assertEqual(table["context 9000, depth 0%"], ["does not fit"] * 2)
        self.assertEqual(table["KV bytes per token"], ["32", "32"])

    def test_each_run_of_eval_has_its_table_beside_the_benchmarks(self):
        scored = retrieval(2, eval="perplexity", parts=None, text="<b>", perplexity=12.5)
        page, charts = self.report(
            [retrieval(), row(1), retrieval(1), retrieval(), row(2)], [retrieval(1, seed=4), scored]
        )
        widths = [len(table["KV bytes per token"]) for table in tables(page) if table]
        self.assertEqual(widths, [2, 1, 1, 1])
        self.assertEqual(tables(page)[3]["perplexity"], ["12.500"])
        self.assertIn("<th>C</th>", page)
        self.assertNotIn("<b>", page)
        self.assertEqual(len(lines(charts["decode-scaling-1"])), 1)
        for change, words in (({"format": 2}, "a later release"), ({"eval": "x"}, "names no task")):
            self.assertIn(words, self.run_report([retrieval(**change)]).stderr)

    def test_odd_parts_stay_inside_their_map(self):
        generator = random.Random(7)
        odd = [-1, 1e308, 2**62, "7", None, [], *range(1, 50), *(i / 20 for i in range(21))]
        keys = ("context", "depth", "samples", "passed")
        parts = [{key: generator.choice(odd) for key in keys} for _ in range(3000)]
        rows = [retrieval(parts=parts, model="</li><script>"), retrieval(1e30, parts=[5, None])]
        _, charts = self.report(rows)
        (chart,) = charts.values()
        self.assertEqual((len(texts(chart, "end")), len(texts(chart, "soft middle"))), (32, 11 + 1))
        for cell in chart.iterfind("{*}rect[@x]"):
            self.assertRegex(cell.get("fill"), "^#[0-9a-f]{6}$")
            self.assertLess(float(cell.get("x")) + float(cell.get("width")), 440)

    def test_different_experiments_are_never_one_line(self):
        changes = {
            **{"model": "n", "parameters": 1001, "layers": 3, "design": "MQA", "kv_heads": 4},
            **{"latent_width": 64, "kv_layout": "stripe", "kv_dtype": "fp8", "device": "other"},
            **{"processor": "p", "arrivals_per_s": 2.5, "decode_only": True, "shared_tokens": 9},
            **{"shard_of": 8, "version": "9", "new_tokens": 5, "nccl_settings": "NCCL_ALGO=Tree"},
            **{"batch": 2, "context": 10},
        }
        rows = [row(1), row(2)]
        rows += [row(ranks, **{key: changes[key]}) for key in changes for ranks in (2, 4)]
        _, charts = self.report(rows)
        drawn = [line for name in charts if "scaling" in name for line in lines(charts[name])]
        self.assertEqual([len(line) for line in drawn], [2] * (1 + len(changes)))

    def test_repeated_experiments_are_merged(self):
        rows = [row(1, 10), row(2, None, error="full"), row(2, 20), row(1, 50), row(1, 12)]
        page, charts = self.report(rows)
        self.assertEqual(
            tooltips(charts["decode-scaling-1"]), ["12 tokens/s (10 to 50)", "20 tokens/s"]
        )
        self.assertNotIn("full", page)

    def test_cache_sizes_and_phases(self):
        mqa = {"design": "MQA", "kv_heads": 1, "kv_bytes_per_sequence": 3 << 20}
        hybrid = {"design": "hybrid", "linear_attention_layers": 3}
        hybrid["state_bytes_per_sequence"] = 2 << 20  # of which no rank has a copy
        _, charts = self.report(
            [
                row(1, **mqa, **dict(zip(PHASES, (0.004, 0.002, 0, 0.001, 0.0005), strict=True))),
                row(4, **mqa, kv_copies=4),
                row(4, **mqa, kv_layout="stripe"),
                row(1, kv_bytes_per_sequence=6 << 20, error="does not fit"),
                row(1, kv_bytes_per_sequence=3 << 20, context=1000),
                row(4, **hybrid, kv_bytes_per_sequence=3 << 20, kv_copies=2),
            ]
        )
        sums = [text for text in texts(charts["cache-size-1"]) if text.endswith("MiB")]
        self.assertEqual(sums, ["6 MiB", "3 MiB", "12 MiB", "3 MiB", "4 MiB"])
        self.assertIn("recurrent state: 2 MiB", tooltips(charts["cache-size-1"]))
        self.assertIn(
            "MQA, 1 KV head · replicate · 4 copies on 4 ranks", texts(charts["cache-size-1"])
        )
        self.assertEqual(
            tooltips(charts["step-time-1"]),
            ["GEMM: 4 ms", "attention: 2 ms", "sampling: 1 ms", "host: 0.5 ms"],
        )

    def test_a_row_without_a_format_is_refused(self):
        unmarked = {key: value for key, value in row(2).items() if key != "format"}
        done = self.run_report([row(1), unmarked])
        self.assertEqual(done.returncode, 1)
        self.assertRegex(done.stderr, '0.jsonl, line 2: the row has no "format" key.*bench --json')
        self.assertFalse((self.folder / "out").exists())

    def test_the_rows_of_format_1_are_read(self):
        """Release 0.1.0 wrote the file, with a row of each kind. Every release must read it."""
        text = (ROOT / "tests" / "program" / "rows-format-1.jsonl").read_text()
        short, long, unfit, serving, baseline, variant, *_ = json_lines(text)
        page, charts = self.report(text)
        for words in (f"{short['parameters']:,} parameters", short["device"], unfit["error"]):
            self.assertIn(words, page)
        for each in (short, long, serving):
            self.assertIn(f"<td>{each['decode_tokens_per_s']:,.0f}", page)
        self.assertIn("load of 500 a second, 4 requests", page)
        self.assertNotIn("cannot be measurements", page)
        self.assertEqual(
            [tooltip.split()[0] for tooltip in tooltips(charts["between-tokens-1"])],
            [f"{1e3 * each['between_tokens_s']:.3g}" for each in (short, long)],
        )
        self.assertLess({"first-token-1", "cache-size-1", "step-time-1", "retrieval-1"}, {*charts})
        perplexity, facts, instructions = filter(None, tables(page))
        expected = [f"{each['perplexity']:.3f}" for each in (baseline, variant)]
        self.assertEqual(perplexity["perplexity"], expected)
        self.assertEqual(facts["context 400, depth 100%"], ["0/2"])
        self.assertEqual(instructions["format: json"], ["0/1"])

    def test_the_legends_explain_the_tables(self):
        page, _ = self.report((ROOT / "tests" / "program" / "rows-format-1.jsonl").read_text())
        explained = set(re.findall("<dt>(.*?)</dt>", page))
        headings = re.findall("<th>(.*?)</th>", page.split('<h2 id="rows">')[1])
        headings = {re.sub("<br><small>(.*)</small>", r", \1", each) for each in headings}
        self.assertLess({"TTFT, s", "ITL, ms", "Decode, % of roofline"}, headings)
        self.assertLess(headings | set(tables(page)[0]), explained)

    def test_text_is_escaped(self):
        typed = "</text><script>\"'&lt;%n]]>"
        keys = ("model", "design", "kv_layout", "device", "version", "nccl_settings")
        rows = [row(n, **dict.fromkeys(keys, typed)) for n in (1, 2)]
        rows += [row(n, kv_dtype="\x01\x00\uffff" + "é" * 999, design="\x02\ufffe") for n in (1, 2)]
        page, charts = self.report([*rows, row(3, error=typed)])
        self.assertNotIn(typed, page)
        self.assertTrue(any(typed in text for each in charts.values() for text in texts(each)))

    def test_odd_numbers_stay_inside_their_charts(self):
        generator = random.Random(7)
        odd = [0, -1, 1e308, 1e-300, 1e18, 1e-12, 2**62, 1, 1.0000001, 3.5, "7", True, None, [], {}]
        keys = [name + end for name in FIGURES for end in ("", "_min", "_max")]
        keys += [*PHASES, "kv_bytes_per_sequence", "kv_copies"]
        rows = [
            row(ranks, context=context, model=model, **{key: generator.choice(odd) for key in keys})
            for model in (*"abcdefgh", 5, [1], None)
            for ranks in (1, 2, 2**31 - 1)
            for context in (1, 2**31 - 2, 2**31 - 1)
        ]
        page, charts = self.report(rows)
        self.assertNotRegex(page, r"\b(nan|inf)\b")
        self.assertIn("cannot be measurements are left out", page)
        self.assertGreater(len(charts), 50)
        for chart in charts.values():
            _, top, width, height = map(float, chart.get("viewBox").split())
            for x, y in sum(lines(chart) + lines(chart, "ideal"), []):
                self.assertTrue(0 < x < width and 0 < y < top + height, (x, y))
            for bar in chart.iterfind("{*}rect[@x]"):
                self.assertLess(float(bar.get("x")) + float(bar.get("width")), width)

    def test_many_series_make_small_multiples(self):
        _, charts = self.report([row(n, batch=b) for n in (1, 2) for b in range(1, 9)])
        self.assertEqual(len(lines(charts["decode-scaling-1"])), 8)
        page, charts = self.report([row(n, batch=b) for n in (1, 2) for b in range(1, 51)])
        self.assertEqual(len(lines(charts["decode-scaling-48"])), 1)
        self.assertIn("Charts left out: 2.", page)
        _, charts = self.report([row(1)])
        self.assertEqual(charts, {}, "an earlier report's charts go")

    def test_other_files_are_refused(self):
        for text in ("format,ranks,context\n1,2,8\n", "context batch  tokens/s\n  8  1  2.5\n", ""):
            done = self.run_report(text)
            self.assertEqual(done.returncode, 1)
            self.assertRegex(done.stderr, "0.jsonl.*bench --json")
        self.assertEqual(run("report").returncode, 2)
        self.assertFalse((self.folder / "out").exists())

    def test_only_its_own_files_are_replaced(self):
        out = self.folder / "out"
        out.mkdir()
        for name in ("decode-scaling-1.svg", "decode-scaling-2.svg"):
            (out / name).write_text("mine")
        done = self.run_report([row(1), row(2)])
        self.assertEqual(done.returncode, 1)
        self.assertIn("decode-scaling-1.svg is not from a report", done.stderr)
        self.assertEqual([path.read_text() for path in out.iterdir()], ["mine"] * 2)
        self.assertEqual(self.run_report([row(1)]).returncode, 0)
        self.assertEqual([path.read_text() for path in out.glob("*.svg")], ["mine"] * 2)

    def test_sweep_skips_a_rank_count_that_fails(self):
        out = self.folder / "a sweep"
        cells = ["--context", "8,16", "--batch", "1", "--new-tokens", "2", "--repeats", "1"]
        options = ["--dummy-weights", "--device", "cpu", "--threads", "1", *cells]
        model = self.model(num_attention_heads=2, num_key_value_heads=1)
        environment = {"LOCKSTEP_BUILD": str(BUILD), "OMPI_MCA_rmaps_base_oversubscribe": "1"}
        environment["PRTE_MCA_rmaps_default_mapping_policy"] = ":oversubscribe"
        done = subprocess.run(
            [ROOT / "launch" / "sweep", "1,3,2", out, model, *options],
            env={**os.environ, **MPI_ENVIRONMENT, **environment},
            capture_output=True,
            encoding="utf-8",
            timeout=600,
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertIn("rank count of 3, which is skipped", done.stderr)
        rows = json_lines((out / "rows.jsonl").read_text())
        self.assertEqual([each["ranks"] for each in rows], [1, 1, 2, 2])
        self.assertEqual(len(list(out.glob("*-1.svg"))), 8, "each section has a chart")
        self.assertNotIn("cannot be measurements", (out / "index.html").read_text("utf-8"))


class SweepLaunch(ScratchCase):
    """Runs a copy of the script, with stand-ins that log their arguments for all that it calls."""

    def setUp(self):
        super().setUp()
        self.folder = self.folder.resolve()
        self.log, self.out = self.folder / "log", self.folder / "out"
        self.script = self.folder / "source tree" / "launch" / "sweep"
        self.script.parent.mkdir(parents=True)
        shutil.copy(ROOT / "launch" / "sweep", self.script)
        for launcher in ("mpirun", "srun", "other"):
            self.stand_in(f"path/{launcher}")
        for tool in ("bash", "cat", "dirname", "grep", "mkdir", "readlink"):
            (self.folder / "path" / tool).symlink_to(shutil.which(tool))

    def stand_in(self, name, status=0):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        log = f"(IFS='|'; echo \"$0|$*\") >>'{self.log}'"
        path.write_text(f"#!/bin/sh\n{log}\necho noise\necho '{{}}'\nexit {status}\n")
        path.chmod(0o755)
        return str(path)

    def sweep(self, *arguments, **variables):
        """Returns the CompletedProcess, and the command lines that the stand-ins got."""
        self.log.write_text("")
        done = subprocess.run(
            [self.script, *arguments],
            env={"PATH": str(self.folder / "path"), **variables},
            capture_output=True,
            encoding="utf-8",
            timeout=600,
        )
        return done, [line.split("|") for line in self.log.read_text().splitlines()]

    def test_the_program_is_found_in_order(self):
        arguments = ("1", self.out, "m")
        done, _ = self.sweep(*arguments)
        self.assertEqual(done.returncode, 1)
        self.assertIn("cannot find lockstep", done.stderr)
        for folder in ("path", "source tree/build", "source tree/launch"):
            program = self.stand_in(f"{folder}/lockstep")
            _, (launch, report) = self.sweep(*arguments)
            self.assertEqual((launch[-4], report[0]), (program, program))
        program = self.stand_in("chosen/lockstep")
        _, (launch, report) = self.sweep(*arguments, LOCKSTEP_BUILD=str(self.folder / "chosen"))
        self.assertEqual((launch[-4], report[0]), (program, program))
        done, calls = self.sweep(*arguments, LOCKSTEP_BUILD=str(self.folder))
        self.assertEqual((done.returncode, calls), (1, []))
        self.assertIn("which has no lockstep", done.stderr)

    def test_the_launcher_is_srun_in_slurm_and_else_mpirun_unless_one_is_named(self):
        program = self.stand_in("path/lockstep")
        batch_script = (ROOT / "examples" / "lockstep.sbatch").read_text()
        srun = ["srun", *re.search('exec srun (.*?) "', batch_script)[1].split()]
        slurm = {"SLURM_JOB_ID": "7"}
        eight_a_node = slurm | {"SLURM_NTASKS_PER_NODE": "8"}
        for options, variables, expected in (
            ([], {}, [["mpirun", "--allow-run-as-root"]] * 2),
            ([], slurm, [srun] * 2),
            ([], eight_a_node, [[*srun, "--nodes=1"], [*srun, "--nodes=2"]]),
            (["--launcher", "other -x A"], eight_a_node, [["other", "-x", "A"]] * 2),
            (["--launcher=mpirun"], slurm, [["mpirun"]] * 2),
        ):
            arguments = ("8,9", self.out, "a model", "--batch", "1")
            done, (*launches, report) = self.sweep(*options, *arguments, **variables)
            self.assertEqual(done.returncode, 0, done.stderr)
            bench = [program, "bench", "a model", "--batch", "1", "--json"]
            for launch, (name, *flags), ranks in zip(launches, expected, "89", strict=True):
                launcher = str(self.folder / "path" / name)
                self.assertEqual(launch, [launcher, *flags, "-n", ranks, *bench])
            self.assertEqual(report[1:4], ["report", "--output", str(self.out)])
        self.assertEqual((self.out / "rows.jsonl").read_text(), "{}\n" * 10)

    def test_help_and_mistakes(self):
        self.stand_in("path/lockstep")
        self.stand_in("path/failing", status=1)
        done, _ = self.sweep("--help")
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        self.assertIn("Usage: sweep [--launcher COMMAND] RANKS", done.stdout)
        for status, words, *arguments in (
            (2, "Usage:"),
            (2, "RANKS must be", "1,,2", self.out, "m"),
            (2, "no option --batch", "--batch", "1", self.out, "m"),
            (2, "--launcher needs", "--launcher"),
            (1, "cannot find absent", "--launcher", "absent", "1", self.out, "m"),
            (1, "every rank count", "--launcher", "failing", "1,2", self.out, "m"),
        ):
            done, _ = self.sweep(*arguments)
            self.assertEqual((done.returncode, done.stdout), (status, ""))
            self.assertIn(words, done.stderr)
