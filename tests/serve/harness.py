"""Scores small local tasks with lm-evaluation-harness, through the server and through transformers.

pip install 'lm-eval[api]' torch transformers accelerate; python -m tests.serve.harness
"""

import json
import math
import tempfile
from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager

from tests.serve.server import Server
from tests.support.program import real_model

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Italy": "Rome",
    "Egypt": "Cairo",
    "Canada": "Ottawa",
    "Australia": "Canberra",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Turkey": "Ankara",
    "Nigeria": "Abuja",
    "Bhutan": "Thimphu",
    "Palau": "Ngerulmud",
    "Brazil": "Brasília",
    "Iceland": "Reykjavík",
    "Moldova": "Chișinău",
    "Burundi": "Gitega",
}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    },
    "greedy": {"output_type": "loglikelihood", "doc_to_target": " {{capital}}"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{capital}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8, "do_sample": False},
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "{{capital}} is the capital of {{country}}, and its seat of government.",
    },
}


def write_tasks(folder):
    cities = list(CAPITALS.values())
    rows = [
        {"country": country, "capital": city, "choices": cities[i // 4 * 4 :][:4], "label": i % 4}
        for i, (country, city) in enumerate(CAPITALS.items())
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, settings in TASKS.items():
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
            "test_split": "test",
            "doc_to_text": "The capital of {{country}} is",
            **settings,
        }
        (folder / f"{name}.yaml").write_text(json.dumps(task))


def scores(folder, back_end, **arguments):
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    results = lm_eval.simple_evaluate(
        back_end, arguments, list(TASKS), batch_size=8, task_manager=manager, bootstrap_iters=0
    )["results"]
    return {
        f"{task} {metric.removesuffix(',none')}": value
        for task, metrics in results.items()
        for metric, value in metrics.items()
        if metric.endswith(",none") and "stderr" not in metric
    }


def main():
    model = real_model()
    with tempfile.TemporaryDirectory() as name:
        write_tasks(folder := Path(name))
        expected = scores(folder, "hf", pretrained=model, dtype="float32", device="cpu")
        with Server(model, ranks=2) as server:
            url = f"{server.url}/v1/completions"
            served = scores(folder, "local-completions", model=model, base_url=url)
    for metric, value in expected.items():
        print(f"{metric:24} transformers {value:9.4f}  lockstep {served[metric]:9.4f}")
    assert all(math.isclose(served[name], expected[name], rel_tol=0.02) for name in expected)


if __name__ == "__main__":
    main()
