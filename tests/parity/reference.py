"""What transformers says about a model, and what it means to agree with it.

A reference holds a few paths: a prompt and its greedy continuation in fp32. Transformers also runs
along the same paths in bf16, and twice the error of its logprobs there is the tolerance, both for
the largest error and for the root mean square.

At each step the engine must choose fp32's token, or one whose fp32 logprob is within the tolerance
of it. After such a near tie it is put back on the path by a new request, so every step is judged.

The logprobs of the prompts and of the beams are judged alike, each against the error that bf16 has
on them. The beams themselves must be transformers' own: make_searches.py keeps this fair.
Likewise make_routes.py makes sure that no path hangs on a near tie between experts.
"""

import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).with_name("references")
BF16_ERRORS_ALLOWED = 2
BEAM_WIDTH = 4
# Its logits are near -100, so rounding its weights to bf16 alone moves a logprob by a tenth.
REAL_GPT2 = "openai-community/gpt2"
REAL_PYTHIA = "EleutherAI/pythia-70m"


def file_of(model):
    return FOLDER / f"{model.split('/')[-1]}.json"


def load(model):
    return json.loads(file_of(model).read_text())


def digest(folder):
    """Ties a reference to the checkpoint that it was made from."""
    contents = b"".join(file.read_bytes() for file in sorted(folder.iterdir()))
    return hashlib.sha256(contents).hexdigest()[:16]


def sizes(errors):
    """Returns the largest error and the root mean square."""
    return {
        "largest": max(abs(error) for error in errors),
        "rms": math.sqrt(sum(error * error for error in errors) / len(errors)),
    }


def ratio_to_tolerance(errors, bf16_error):
    """The worse of the two measures; over 1 fails."""
    return max(
        size / (BF16_ERRORS_ALLOWED * bf16_error[key]) for key, size in sizes(errors).items()
    )


@dataclass
class Verdict:
    ratio: float
    steps: int
    near_ties: int  # at which the engine took the other token


def _verdict(errors, bf16_error, near_ties=0):
    assert all(map(math.isfinite, errors)), "a logprob is not a number"
    ratio = ratio_to_tolerance(errors, bf16_error)
    assert ratio <= 1, f"errors of {sizes(errors)}; bf16 has {bf16_error}"
    return Verdict(ratio, len(errors), near_ties)


def differences(found, exact):
    return [one - other for one, other in zip(found, exact, strict=True)]


def greedy_request(path, start):
    return {
        "prompt": path["prompt"] + path["tokens"][:start],
        "max_tokens": len(path["tokens"]) - start,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": 1,
    }


def _follow(path, start, answer, errors):
    """Adds the answer's errors. Returns the step at which it left the path, or None."""
    steps = range(start, len(path["tokens"]))
    for step, token, logprob in zip(steps, answer["token_ids"], answer["logprobs"], strict=True):
        best = path["tokens"][step]
        allowed = {best: path["logprobs"][step]}
        allowed |= {rival: value for at, rival, value in path["near_ties"] if at == step}
        where = f"step {step} after the prompt of {len(path['prompt'])}"
        assert token in allowed, f"{where}: chose {token} ({logprob}), not one of {allowed}"
        errors.append(logprob - allowed[token])
        if token != best:
            return step
    return None


def judge(reference, generate):
    """Asserts that `generate`, from request lines to answer lines, agrees with the reference."""
    errors, near_ties = [], 0
    pending = [(path, 0) for path in reference["paths"]]
    while pending:
        answers = generate([greedy_request(path, start) for path, start in pending])
        asked, pending = pending, []
        for (path, start), answer in zip(asked, answers, strict=True):
            left_at = _follow(path, start, answer, errors)
            if left_at is not None:
                near_ties += 1
                if left_at + 1 < len(path["tokens"]):
                    pending.append((path, left_at + 1))
    return _verdict(errors, reference["bf16_error"], near_ties)


def scoring_request(prompt):
    return {"prompt": prompt, "max_tokens": 0, "prompt_logprobs": True}


def prompt_errors(path, answer):
    first, *later = answer["prompt_logprobs"]
    assert first is None, f"a prompt's first token has the logprob {first}"
    return differences(later, path["prompt_logprobs"])


def judge_prompts(reference, generate):
    """Each prompt comes twice, so that it may be cached: alone, and then to be continued."""
    paths, errors = reference["paths"], []
    requests = [scoring_request(path["prompt"]) for path in paths]
    requests += [request | {"max_tokens": 2, "ignore_eos": True} for request in requests]
    for path, request, answer in zip(2 * paths, requests, generate(requests), strict=True):
        assert len(answer["token_ids"]) == request["max_tokens"], answer
        errors += prompt_errors(path, answer)
    return _verdict(errors, reference["prompt_bf16_error"])


def _beam_errors(search, answer):
    where = f"the search after the prompt of {len(search['prompt'])}"
    choices, beams, errors = answer["choices"], search["beams"], []
    found, exact = [choice["token_ids"] for choice in choices], [beam["tokens"] for beam in beams]
    assert found == exact, f"{where} found {found}, not {exact}"
    for field in ("token_ids", "logprobs", "finish_reason", "score"):
        assert answer[field] == choices[0][field], f"{where}: its {field} is not the best beam's"
    for index, (choice, beam) in enumerate(zip(choices, beams, strict=True)):
        reason = "stop" if beam["tokens"][-1] in search["stop_token_ids"] else "length"
        assert (choice["index"], choice["finish_reason"]) == (index, reason), f"{where}: {choice}"
        own_errors = differences(choice["logprobs"], beam["logprobs"])
        # A score may be off by what its logprobs are, and by the rounding of the files.
        score = beam["score"] + sum(own_errors) / len(own_errors) ** search["length_penalty"]
        assert math.isclose(choice["score"], score, rel_tol=1e-3), f"{where}: {choice}, not {score}"
        errors += own_errors
    return errors


def judge_beams(reference, generate):
    searches, errors = reference["searches"], []
    settings = {"beam_width": BEAM_WIDTH, "n": BEAM_WIDTH, "ignore_eos": True, "logprobs": 1}
    requests = [{key: search[key] for key in search if key != "beams"} for search in searches]
    answers = generate([request | settings for request in requests])
    for search, answer in zip(searches, answers, strict=True):
        errors += _beam_errors(search, answer)
    return _verdict(errors, reference["beam_bf16_error"])
