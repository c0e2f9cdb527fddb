"""Runs the program of render.c, which renders templates and chats."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from tests.support.program import BUILD, json_lines
from tests.text import small

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def answers(jobs, sanitized=True):
    done = subprocess.run(
        [BUILD / "tests" / ("render_checked" if sanitized else "render")],
        input="".join(json.dumps(job) + "\n" for job in jobs),
        env={**os.environ, "TZ": "UTC"},
        stdout=subprocess.PIPE,
        encoding="utf-8",
        check=True,
    )
    return json_lines(done.stdout)


def render(templates, variables, **how):
    return answers([{"template": text, "variables": variables} for text in templates], **how)


def write_files(folder, files):
    """Writes files from a dictionary whose values are bytes, text, or data to write as JSON."""
    for name, contents in files.items():
        path = Path(folder, name)
        path.parent.mkdir(exist_ok=True)
        text = contents if isinstance(contents, str | bytes) else json.dumps(contents)
        path.write_bytes(text.encode() if isinstance(text, str) else text)


def chat(files, conversations, **how):
    """Renders conversations for a model with these files. Given none, returns how loading went."""
    usual = {
        "tokenizer.json": small.byte_tokenizer(pre_tokenizer=small.byte_level()),
        "tokenizer_config.json": SPECIAL_TOKENS,
    }
    with tempfile.TemporaryDirectory() as folder:
        write_files(folder, usual | files)
        loading = [{"tokenizer": f"{folder}/tokenizer.json"}, {"folder": folder}]
        loaded, opened, *rest = answers([*loading, *conversations], **how)
    assert not loaded, loaded
    assert not (opened and conversations), opened
    return rest or [opened]
