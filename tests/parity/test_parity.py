"""The whole program against transformers, by the criteria of reference.py."""

import unittest

from tests.parity import reference
from tests.parity.models import FAMILY_MODELS, llama, quantised
from tests.parity.runs import STRIPE, Runs
from tests.support import program
from tests.support.program import THOROUGH, only_if_thorough

# In addition to a back end's own rank counts.
MORE_RANKS = {"llama-64-heads": (6, 16), "mistral-40-heads": (6,)}

# The longest path has seven pages, and no context-parallel (CP) group here has more than six ranks.
STRIPED_RANKS = {
    "llama-linear-biases": (2, 3, 4, 6),  # MQA: one group
    "llama3": (2, 4),  # 3 KV heads: one group
    "qwen2": (3, 4, 6),  # 2 KV heads: one group, then two of two and of three
    "qwen2-window-yarn": (3, 6),  # MQA in a window that most ranks have no key in
    "llama-64-heads": (6, 16),  # two groups of three, eight of two
}

BEAM_MODELS = ("llama-linear-biases", "llama3", "deepseek-dense", "gemma2")

# A beam needs a slot of its own.
BEAM_SCHEDULES = ((), ("--max-step-tokens", 13, "--max-batch", 9))


def each_of(rank_counts, *options):
    """A setup is a rank count and options."""
    return [(ranks, *options) for ranks in rank_counts]


class TinyModels(Runs):
    """_add_tests gives this class a test for each tiny model."""

    setups_per_model = 2
    rank_counts = (1, 2, 3)
    more_ranks = MORE_RANKS
    striped_ranks = STRIPED_RANKS
    beam_rank_counts = striped_beam_ranks = (2,)
    family_rank_counts = quantised_rank_counts = (1, 2, 3)
    other_sublayers = (("--deterministic",), ("--sequence-parallel-tokens", 4))

    def run_setups(self, judge, name, setups, turn, **how):
        """The models take the setups in turns. With LOCKSTEP_THOROUGH, each takes them all."""
        count = len(setups) if THOROUGH else min(self.setups_per_model, len(setups))
        model = self.tiny_model(name)
        for index in range(count):
            ranks, *options = setups[(turn + index * len(setups) // count) % len(setups)]
            schedule = turn + turn // len(setups) + index  # so each setup meets each schedule
            self.compare(judge, *model, [ranks], *options, turn=schedule, **how)

    def check_replicated(self, name, turn):
        rank_counts = self.rank_counts + self.more_ranks.get(name, ())
        self.run_setups(reference.judge, name, each_of(rank_counts), turn)

    def check_striped(self, name, turn):
        self.run_setups(reference.judge, name, each_of(self.striped_ranks[name], *STRIPE), turn)

    def check_family(self, name, turn):
        """The schedules make MLA prefill absorbed, expanded, and expanded in several segments."""
        model = FAMILY_MODELS[name]
        rank_counts = [ranks for ranks in self.family_rank_counts if ranks <= model.query_heads]
        setups = each_of(rank_counts)
        setups += each_of(filter(model.stripes_on, rank_counts), *STRIPE)
        setups += [(3, *options) for options in self.other_sublayers]
        self.run_setups(reference.judge, name, setups, turn)

    def check_quantised(self, name, turn):
        self.run_setups(reference.judge, name, each_of(self.quantised_rank_counts), turn)

    def check_beams(self, name, turn):
        setups = each_of(self.beam_rank_counts) + each_of(self.striped_beam_ranks, *STRIPE)
        self.run_setups(reference.judge_beams, name, setups, turn, schedules=BEAM_SCHEDULES)

    def test_prompt_logprobs(self):
        self.compare(reference.judge_prompts, *self.tiny_model("mistral-40-heads"), (1, 3))

    def test_prompt_logprobs_striped(self):
        model = self.tiny_model("qwen2-window-yarn")
        self.compare(reference.judge_prompts, *model, (3,), *STRIPE, turn=1)

    def test_prompt_logprobs_with_long_rope(self):
        self.compare(reference.judge_prompts, *self.tiny_model("phi3"), (1,), turn=1)

    def test_prompt_logprobs_with_shared_caches(self):
        self.compare(reference.judge_prompts, *self.tiny_model("gemma4-multimodal"), (1,), turn=2)


def _add_tests(kind, names):
    for turn, name in enumerate(names):

        def test(self, name=name, turn=turn):
            getattr(self, f"check_{kind}")(name, turn)

        setattr(TinyModels, f"test_{kind}_{name.replace('-', '_')}", test)


_add_tests("replicated", llama.MODELS)
_add_tests("striped", STRIPED_RANKS)
_add_tests("family", FAMILY_MODELS)
_add_tests("quantised", quantised.MODELS)
_add_tests("beams", BEAM_MODELS)


class Cpu(TinyModels, unittest.TestCase):
    back_end = "cpu"
    rank_counts = (1, 2, 3, 5, 7)
    family_rank_counts = quantised_rank_counts = (1, 2, 3, 5)
    other_sublayers = (("--deterministic",),)
    beam_rank_counts = (1, 3)
    striped_beam_ranks = (2, 3)

    def test_down_biases_on_a_rank_without_a_share_of_the_experts(self):
        self.compare(reference.judge, *self.tiny_model("gpt-oss"), (5,))

    def test_fp8_blocks_on_eight_ranks(self):
        self.compare(reference.judge, *self.tiny_model("llama-fp8-1536"), (8,))


class Emulated(TinyModels, unittest.TestCase):
    back_end = "emulated"
    setups_per_model = 1


class Gpu(TinyModels, unittest.TestCase):
    back_end = "gpu"
    # Starting NCCL takes seconds, and tests/on-gpu has minutes.
    setups_per_model = 3
    rank_counts = (2,)
    family_rank_counts = (1,)
    quantised_rank_counts = (2,)
    other_sublayers = ()
    more_ranks = {"llama3": (1, 3)}
    striped_ranks = dict.fromkeys(STRIPED_RANKS, (3,)) | {
        "llama-linear-biases": (2, 3),
        "llama3": (2,),
    }


class RealModel(Runs):
    rank_counts = gpt2_rank_counts = (1, 2, 3)

    def expected(self, model):
        return reference.load(model)

    def check(self, judge, rank_counts, *options, model=program.REAL_MODEL, **how):
        run = (judge, program.real_model(model), self.expected(model))
        self.compare(*run, rank_counts, "--max-context", 128, *options, **how)

    def test_real_model(self):
        self.check(reference.judge, self.rank_counts)

    def test_gpt2(self):
        self.check(reference.judge, self.gpt2_rank_counts, model=reference.REAL_GPT2)

    @only_if_thorough
    def test_pythia(self):
        self.check(reference.judge, self.rank_counts, model=reference.REAL_PYTHIA)

    def test_beams_striped(self):
        # With 3 KV heads, two ranks make a CP group and three would not.
        self.check(reference.judge_beams, (2,), *STRIPE, turn=1, schedules=BEAM_SCHEDULES)


class RealCpu(RealModel, unittest.TestCase):
    back_end = "cpu"
    rank_counts = Cpu.rank_counts if THOROUGH else (1, 2, 5)

    def test_beams(self):
        self.check(reference.judge_beams, Cpu.beam_rank_counts, schedules=BEAM_SCHEDULES)

    def test_prompt_logprobs(self):
        self.check(reference.judge_prompts, (1, 3), turn=2)


class RealEmulated(RealModel, unittest.TestCase):
    back_end = "emulated"
    rank_counts = (1, 2, 3) if THOROUGH else (1,)
    gpt2_rank_counts = (2,)

    def expected(self, model):
        """A step takes seconds, so only the start of the shortest path, and the shortest search."""
        whole = super().expected(model)
        path = whole["paths"][0]
        paths = [{**path, "tokens": path["tokens"][:3]}]
        return {**whole, "paths": paths, "searches": whole.get("searches", [])[:1]}


class RealGpu(RealModel, unittest.TestCase):
    back_end = "gpu"
