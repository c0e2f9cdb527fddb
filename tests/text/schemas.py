"""Runs the program of match_schema.c, and reads the corpus of schemas."""

import json
import subprocess

from tests.support.program import BUILD, CORPUS, json_lines

CORPUS_FILE = CORPUS / "newer" / "schemas.jsonl"


def answers(jobs, sanitized=True):
    """Runs jobs, in each of which "schema" is JSON text or a value to encode."""
    lines = []
    for job in jobs:
        schema = job["schema"]
        text = schema if isinstance(schema, str) else json.dumps(schema)
        lines.append(json.dumps(job | {"schema": text}) + "\n")
    done = subprocess.run(
        [BUILD / "tests" / ("match_schema_checked" if sanitized else "match_schema")],
        input="".join(lines),
        stdout=subprocess.PIPE,
        encoding="utf-8",
        check=True,
    )
    return json_lines(done.stdout)


def as_text(value):
    return json.dumps(value, ensure_ascii=False)


def corpus():
    """Returns rows of "name", "schema" and "tests", each of which has "valid" and "data"."""
    return json_lines(CORPUS_FILE.read_text(encoding="utf-8"))
