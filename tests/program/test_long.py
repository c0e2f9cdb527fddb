"""Long contexts that overfill the KV cache. This is too slow for the default tests, so run:

python3 -m tests.support.main tests.program.test_long
"""

import json
import random

from tests.program.scratch import ScratchCase
from tests.support.program import json_lines, peak_memory, run

MIB = 2**20


class Long(ScratchCase):
    def test_five_requests_of_96000_tokens_with_room_for_four(self):
        model = self.model("qwen2-window-yarn", max_position_embeddings=131072)  # MQA
        shape = ["--kv-layout", "stripe", "--max-context", 96000]
        plan = json.loads(run("plan", model, "--json", "--ranks", 2, *shape).stdout)
        shape += ["--kv-memory", round(4.01 * 96000 * plan["ranks"][0]["kv_bytes_per_token"])]
        self.assertEqual(
            json.loads(run("plan", model, "--json", "--ranks", 2, *shape).stdout)["max_sequences"],
            4,
        )

        path = self.folder / "requests.jsonl"
        with path.open("w") as file:
            for seed in range(5):
                prompt = random.Random(seed).choices(range(300), k=95800)
                print(
                    json.dumps({"prompt": prompt, "max_tokens": 200, "ignore_eos": True}), file=file
                )
        output, histories = peak_memory("generate", model, "--input", path, *shape, ranks=2)
        self.assertEqual(
            [line["usage"]["total_tokens"] for line in json_lines(output)], [96000] * 5
        )
        for history in histories:
            early, last = history[len(history) // 20], history[-1]
            print(f"resident: {early / MIB:.1f} MiB early on, {last / MIB:.1f} at its end")
            self.assertLess(last - early, 8 * MIB)
