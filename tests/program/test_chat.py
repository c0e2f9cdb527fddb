"""`lockstep chat`, through a pseudo-terminal and through pipes, and the options that it shares."""

import contextlib
import json
import os
import pty
import re
import select
import subprocess
import termios

from tests.serve.server import END, PHRASES, ServerCase, saying
from tests.support.program import MPI_ENVIRONMENT, command, json_lines, run, wait_for


def say(*pieces):
    """Returns options that make the model say the pieces."""
    fields = saying(*pieces)
    return [f"--{name}={json.dumps(value)}" for name, value in fields.items()]


def prompt_tokens(*messages):
    """The tiny model has a token for each byte, and two control tokens in each message."""
    roles = ["user", "assistant"] * len(messages)
    lines = [f"{role}\n{text}\n" for role, text in zip(roles, messages, strict=False)]
    return sum(2 + len(line.encode()) for line in lines) + 1 + len("assistant\n")


def prompts_in(text):
    return [int(count) for count in re.findall(r"Done +(\d+) prompt tokens", text)]


class Terminal:
    """Runs the program in a session of its own, with a pseudo-terminal as its controlling one."""

    def __init__(self, *arguments):
        self.keyboard, self.device = pty.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *command(*arguments)],
            env={**os.environ, **MPI_ENVIRONMENT, "TERM": "xterm", "LC_ALL": "C"},
            stdin=self.device,
            stdout=self.device,
            stderr=self.device,
        )
        self.unread = b""

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)
        os.close(self.device)

    def read_until(self, text):
        while text.encode() not in self.unread:
            assert select.select([self.keyboard], [], [], 60)[0], self.unread
            self.unread += os.read(self.keyboard, 1 << 16)
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode(errors="replace")

    def is_editing(self):
        return not termios.tcgetattr(self.device)[3] & termios.ICANON

    def prompt(self):
        """Returns what is printed before the next prompt, once that waits for a key."""
        text = self.read_until(">>> ")
        wait_for(self.is_editing, "the editor")
        return text

    def type(self, keys):
        os.write(self.keyboard, keys.encode())


class OnATerminal(ServerCase):
    def test_editing_interrupting_and_leaving(self):
        for ranks in 1, 2:
            options = ["chat", self.model, "-tp", ranks, "--logit-bias", '{"120": 100}']
            with self.subTest(ranks), contextlib.closing(Terminal(*options)) as terminal:
                terminal.prompt()
                terminal.type("éxé\x02\x7f\x01<\n")  # back, rub out, and go to the start
                terminal.read_until("xxx")
                terminal.type("\x03")
                end = terminal.prompt()
                self.assertEqual(prompts_in(end), [prompt_tokens("<éé")])
                self.assertIn("stopped by Ctrl-C", end)
                # Ctrl-C makes a terminal discard the output that is still on its way, so the
                # reply's length comes from the line of timings.
                reply = "x" * int(re.search(r"(\d+) new", end)[1])

                terminal.type("\x1b[A!\n")  # the line before
                terminal.read_until("xxx")
                terminal.type("\x03")
                expected = prompt_tokens("<éé", reply, "<éé!")
                self.assertEqual(prompts_in(terminal.prompt()), [expected])

                terminal.type("\x04")
                self.assertEqual(terminal.process.wait(60), 0)
                self.assertFalse(terminal.is_editing())


class InAPipeline(ServerCase):
    def chat(self, text, *options, status=0, **how):
        done = run("chat", self.model, *options, stdin=text, **how)
        self.assertEqual(done.returncode, status, done.stderr)
        return done

    def test_turns_add_up_until_they_are_cleared(self):
        text = 'one\n\n"""\ntwo\n\n2"""\n/clear\nthree'
        done = self.chat(text, "--system", "Be.", *say("aE", END), ranks=2)
        self.assertEqual(done.stdout.split(), ["aE"] * 3)
        system = 2 + len("system\nBe.\n")
        turns = [["one"], ["one", "aE", "two\n\n2"], ["three"]]
        self.assertEqual(prompts_in(done.stderr), [system + prompt_tokens(*t) for t in turns])
        self.assertEqual(done.stderr.count("tokens/s"), 3)

    def test_reasoning_is_apart_and_escape_sequences_are_shown(self):
        pieces = "<think>\nHm", "\x1b", ".\n</th", PHRASES[2], "\x07"
        done = self.chat("a\n", *say(*pieces))
        self.assertIn("Thinking\nHm␛.\nAnswer\n", done.stderr)
        self.assertRegex(done.stdout, "(?s)^One moment.*␇\n$")

    def test_a_template_cannot_send_escape_sequences_either(self):
        template = self.folder / "raising.jinja"
        template.write_text("{{ raise_exception('\x1b[2J\u009b') }}")
        self.assertIn("␛[2J\ufffd", self.chat("a\n", "--chat-template", template, status=1).stderr)

    def test_a_full_context_drops_the_oldest_turns(self):
        text = "a\n" * 4 + "b" * 200 + "\nc\n"
        done = self.chat(text, "--max-context", 100, *say("aE", END), status=1)
        kept = [["a"], ["a", "aE", "a"], ["a", "aE"] * 2 + ["a"], ["a", "aE", "a"]]
        expected = [prompt_tokens(*turns) for turns in [*kept, ["a", "aE"] * 2 + ["c"]]]
        self.assertEqual(prompts_in(done.stderr), expected)
        self.assertIn("the oldest 2 of 3 turns", done.stderr)
        self.assertIn("the message is too long", done.stderr)

    def test_a_given_template_and_a_prompt_from_standard_input(self):
        template = self.folder / "given.jinja"
        template.write_text("[{{ messages[-1].content }}]")
        options = ["--chat-template", template]
        self.assertEqual(prompts_in(self.chat("ab\n", *options, *say(END)).stderr), [4])
        done = run("tokenize", self.model, "--chat", "--prompt", "-", *options, stdin="a\nb\n")
        self.assertEqual(json_lines(done.stdout), [{"token_ids": list(b"[a\nb]")}])
        done = run("generate", self.model, "--prompt", "-", *say(END), stdin="abc")
        self.assertEqual(prompts_in(done.stderr), [3])
        done = run("serve", self.model, "--port", 0, "--chat-template", self.folder / "missing")
        self.assertEqual(done.returncode, 1)
        self.assertIn("--chat-template", done.stderr)
