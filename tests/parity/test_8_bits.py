"""What the fp8 and int8 caches cost in accuracy: by family, beside outliers, and in perplexity."""

import math
import unittest
from pathlib import Path
from pydoc_data.topics import topics as python_manual
from statistics import fmean

from tests.parity import reference
from tests.parity.models import llama
from tests.parity.runs import SCHEDULES, STRIPE, Runs, note
from tests.support import program

# How much coarser than bf16 each type is. fp8 has four bits of fraction fewer. int8 steps by 1/127
# of a vector's largest number, which is about three times a typical one.
COARSENESS = {"fp8": 16, "int8": 4}
OUTLIER_COST_ALLOWED = 1.5  # times the error without the outlier

# A latent; windows beside full layers; shared caches of two widths.
OTHER_CACHES = ("deepseek-dense", "gemma3", "gemma4-multimodal")

PERPLEXITY_RISE_ALLOWED = 0.01
PASSAGE_TOKENS = 1025
LICENCES = Path("/usr/share/common-licenses")


def rms_error(expected, generate):
    """The RMS logprob error over the prompts, and the generated tokens until one differs."""
    errors, paths = [], expected["paths"]
    requests = [reference.greedy_request(path, 0) | {"prompt_logprobs": True} for path in paths]
    for path, answer in zip(paths, generate(requests), strict=True):
        errors += reference.prompt_errors(path, answer)
        for step, token in enumerate(answer["token_ids"]):
            if token != path["tokens"][step]:
                break
            errors.append(answer["logprobs"][step] - path["logprobs"][step])
    return reference.sizes(errors)["rms"]


class TinyModels(Runs):
    ranks = 1
    options = ()

    def errors_by_type(self, name):
        """Returns the RMS error for each cache type, and transformers' own error in bf16."""
        folder, expected = self.tiny_model(name)
        errors = {
            kv_type: rms_error(
                expected, self.generator(folder, self.ranks, "--kv-dtype", kv_type, *self.options)
            )
            for kv_type in ("bf16", *COARSENESS)
        }
        bf16_error = expected["prompt_bf16_error"]["rms"]
        note(f"{name}: " + ", ".join(f"{key} {error:.4f}" for key, error in errors.items()))
        self.assertLess(errors["bf16"], reference.BF16_ERRORS_ALLOWED * bf16_error, name)
        for kv_type in COARSENESS:
            self.assertNotEqual(errors[kv_type], errors["bf16"], f"{name}: nothing was quantised")
        return errors, bf16_error

    def check_coarseness(self, errors, bf16_error):
        for kv_type, coarseness in COARSENESS.items():
            self.assertLess(errors[kv_type], coarseness * bf16_error, kv_type)

    def test_other_kinds_of_cache(self):
        for name in OTHER_CACHES:
            with self.subTest(name):
                self.check_coarseness(*self.errors_by_type(name))

    def test_outliers_cost_little(self):
        results = {name: self.errors_by_type(name) for name in llama.OUTLIER_MODELS}
        plain, plain_bf16_error = results["qwen2-no-outlier"]
        self.check_coarseness(plain, plain_bf16_error)
        for name, (errors, _) in results.items():
            for kv_type in COARSENESS:
                with self.subTest(name, kv_type=kv_type):
                    fair = math.hypot(plain[kv_type], errors["bf16"])
                    self.assertLess(errors[kv_type], OUTLIER_COST_ALLOWED * fair)


class Cpu(TinyModels, unittest.TestCase):
    back_end = "cpu"


class CpuStriped(TinyModels, unittest.TestCase):
    back_end = "cpu"
    ranks = 3
    options = (*STRIPE, *SCHEDULES[1])


class Emulated(TinyModels, unittest.TestCase):
    back_end = "emulated"
    options = SCHEDULES[2]


class Gpu(TinyModels, unittest.TestCase):
    back_end = "gpu"


class Perplexity(Runs):
    def passages(self, model):
        """Two licences, and two chapters that mix prose with code."""
        if not LICENCES.is_dir():
            self.skipTest(f"there is no {LICENCES}")
        texts = [(LICENCES / name).read_text() for name in ("Artistic", "CC0-1.0")]
        texts += [python_manual[name] for name in ("formatstrings", "debugger")]
        requests = [{"prompt": " ".join(text.split())} for text in texts]
        passages = [line["token_ids"] for line in program.answer("tokenize", model, requests)]
        self.assertGreaterEqual(min(map(len, passages)), PASSAGE_TOKENS)
        return [passage[:PASSAGE_TOKENS] for passage in passages]

    def logprobs(self, model, passages, kv_type):
        generate = self.generator(model, 1, "--kv-dtype", kv_type, "--max-context", 2048)
        answers = generate([reference.scoring_request(passage) for passage in passages])
        return [logprob for answer in answers for logprob in answer["prompt_logprobs"][1:]]

    def test_perplexity_barely_rises(self):
        model = program.real_model()
        passages = self.passages(model)
        exact = self.logprobs(model, passages, "bf16")
        note(f"{len(exact)} tokens, perplexity {math.exp(-fmean(exact)):.3f}")
        for kv_type in COARSENESS:
            found = self.logprobs(model, passages, kv_type)
            losses = [before - after for before, after in zip(exact, found, strict=True)]
            rise, change = math.expm1(fmean(losses)), fmean(map(abs, losses))
            note(f"{kv_type}: {rise:+.2%}, a logprob moves by {change:.4f}")
            with self.subTest(kv_type):
                self.assertGreater(change, 0, "nothing was quantised")
                self.assertLess(rise, PERPLEXITY_RISE_ALLOWED)


@program.only_if_thorough
class RealCpu(Perplexity, unittest.TestCase):
    back_end = "cpu"


class RealGpu(Perplexity, unittest.TestCase):
    back_end = "gpu"
