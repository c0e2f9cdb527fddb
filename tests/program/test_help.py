"""Usage, help, and what a mistyped command or option is told."""

import re
import shlex
import unittest

from tests.support.program import run


def error_of(*arguments):
    done = run(*arguments)
    assert (done.returncode, done.stdout) == (2, ""), done
    return done.stderr.removeprefix("lockstep: ").strip()


class Help(unittest.TestCase):
    def test_no_arguments_print_the_usage(self):
        usage = run("--help").stdout
        self.assertIn("Usage:", usage)
        for done in run(), run("help"), run("-h"), run(ranks=2):
            self.assertEqual((done.returncode, done.stdout.replace("\r", "")), (0, usage))

    def test_every_command_has_help_with_an_example_that_parses(self):
        commands = re.findall(r"(?m)^  (\w+)", run().stdout)
        self.assertIn("serve", commands)
        for command in commands:
            with self.subTest(command):
                text = run("help", command).stdout
                self.assertEqual(text, run(command, "--help").stdout)
                self.assertTrue(text.startswith(f"Usage: lockstep {command} "))
                self.assertLessEqual(max(map(len, text.splitlines())), 100)
                example = re.search(r"Example:\n.*?lockstep (.*)", text)[1]
                self.assertEqual(run(*shlex.split(example), "--help").stdout, text)

    def test_a_mistyped_command_gets_the_nearest(self):
        for typed, meant in [
            ("generat", "generate"),
            ("sevre", "serve"),
            ("Plan", "plan"),
            ("hlep", "help"),
            ("version", "--version"),
        ]:
            expected = f'there is no command "{typed}"; did you mean {meant}?'
            self.assertEqual(error_of(typed), expected)
        self.assertIn("did you mean bench?", error_of("help", "bnech"))
        self.assertEqual(error_of("x" * 99), f'there is no command "{"x" * 99}"; see lockstep help')

    def test_a_mistyped_option_gets_the_nearest(self):
        for typed, meant in [
            ("--prot", "--port"),
            ("--quantisation", "--weights"),
            ("--layout", "--kv-layout"),
            ("--max_btach", "--max-batch"),
            ("--top", "--top-k or --top-p"),
            ("--ctx-size", "--max-context"),
        ]:
            expected = f"serve has no option {typed}; did you mean {meant}?"
            self.assertEqual(error_of("serve", "m", typed, "1"), expected)
        for typed in "--frobnicate", "-z":
            expected = f"serve has no option {typed}; see lockstep help serve"
            self.assertEqual(error_of("serve", "m", typed), expected)
        self.assertEqual(error_of("plan", "m", "--json=yes"), "--json takes no value")

    def test_bench_says_why_it_has_no_replicas(self):
        self.assertIn("one tensor-parallel group", error_of("bench", "m", "--replicas", "2"))

    def test_the_value_of_an_unknown_option_is_not_repeated(self):
        self.assertNotIn("hunter2", error_of("serve", "m", "--password=hunter2"))
        self.assertNotIn("hunter2", error_of("--password=hunter2"))

    def test_a_misplaced_key_is_not_repeated(self):
        for words in (
            ["--api=hunter2"],
            ["--po=hunter2"],
            ["--thr", "hunter2"],
            ["--api-key hunter2"],
            ["--api-key:hunter2"],
            ["--api-keyhunter2"],
            ["--api_keyhunter2"],
            ["-khunter2"],
            ["--hf-token", "hunter2"],
            ["--api-key", "first", "--port", "0", "hunter2"],
            ["--port", "--api-key=hunter2"],
            ["--served-model-name", "--api-key=hunter2"],
        ):
            with self.subTest(words):
                self.assertNotIn("hunter2", error_of("serve", "m", *words))
        self.assertIn('not "x"', error_of("serve", "m", "--port", "x"))

    def test_an_abbreviation_does_not_repeat_its_value(self):
        for command, option, value, name in (
            ("serve", "--ho", "0.0.0.0", "--host"),
            ("serve", "--served", "hunter2", "--served-model-name"),
            ("serve", "--temp", "123456", "--temperature"),
            ("serve", "--temp", '"hunter2"', "--temperature"),
            ("generate", "--inp", "hunter2", "--input"),
            ("eval", "--vers", "hunter2", "--versus"),
        ):
            for words in [f"{option}={value}"], [option, value]:
                with self.subTest(words):
                    error = error_of(command, "./m", *words)
                    self.assertIn(name, error)
                    self.assertNotIn(value.strip('"'), error)
        self.assertEqual(run("serve", "./m", "--temp=0.5", "--po", "1", "--help").returncode, 0)
