"""Runs the built program as its users do."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
import time
import unittest
import urllib.error
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("LOCKSTEP_BUILD", ROOT / "build")).resolve()
CORPUS = ROOT.parent / "shared" / "corpus"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

THOROUGH = bool(os.environ.get("LOCKSTEP_THOROUGH"))
only_if_thorough = unittest.skipUnless(THOROUGH, "LOCKSTEP_THOROUGH is not set")

# Each back end's program and options. "emulated" runs the CUDA sources on the CPU.
BACK_ENDS = {
    "cpu": (BUILD / "lockstep", ["--device", "cpu"]),
    "emulated": (BUILD / "tests" / "lockstep-emulated", ["--device", "cuda"]),
    "gpu": (BUILD / "lockstep", ["--device", "cuda", "--share-gpu"]),
}

# Tests may run as root, start more ranks than cores, and need no network probing. Nor do they need
# hwloc's search of the PCI bus, which is half of a short run on a virtual machine.
MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "HWLOC_COMPONENTS": "-linux:pci,-linux:io",
    "HWLOC_PLUGINS_PATH": "",
}

# Starts a command with the GPUs that were visible before hide_gpus().
WITH_GPUS = ["env", "--unset=CUDA_VISIBLE_DEVICES"]
if "CUDA_VISIBLE_DEVICES" in os.environ:
    WITH_GPUS.append(f"CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']}")


def hide_gpus():
    """Makes --device auto mean the CPU on any machine. The "gpu" back end still sees the GPUs."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def helper_program(name):
    """A program that only the tests build. A pack for a GPU host has it beside lockstep."""
    return BUILD / name if (BUILD / name).exists() else BUILD / "tests" / name


def command(*arguments, ranks=1, back_end=None):
    """The command line. Without a back end, no --device is given."""
    program, options = BACK_ENDS[back_end] if back_end else (BUILD / "lockstep", [])
    if back_end == "emulated" and not program.exists():
        raise unittest.SkipTest("the emulator needs the CUDA toolkit's headers")
    # The graphs for drafts would make the emulator's start-up several times as long.
    takes_drafts = arguments[:1] in [("generate",), ("serve",), ("eval",)]
    wants_drafts = "--draft" in arguments or THOROUGH
    if back_end == "emulated" and takes_drafts and not wants_drafts:
        options = [*options, "--draft", "off"]
    launcher = ["mpirun", "--oversubscribe", "-np", ranks] if ranks > 1 else []
    if back_end == "gpu":
        launcher = [*WITH_GPUS, *launcher]
    return [str(word) for word in [*launcher, program, *arguments, *options]]


def run(*arguments, ranks=1, back_end=None, environment=None, stdin="", cwd=None):
    """Runs the program to its end and returns the CompletedProcess."""
    return subprocess.run(
        command(*arguments, ranks=ranks, back_end=back_end),
        env={**os.environ, **MPI_ENVIRONMENT, **(environment or {})},
        cwd=cwd,
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )


def peak_memory(*arguments, ranks=1):
    """Runs on the CPU. Returns its output and each rank's peak resident bytes over time."""
    with tempfile.TemporaryFile("w+") as output:
        job = subprocess.Popen(
            command(*arguments, ranks=ranks, back_end="cpu"),
            env={**os.environ, **MPI_ENVIRONMENT},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.DEVNULL,
        )
        peaks = {}
        while job.poll() is None:
            with contextlib.suppress(OSError, TypeError):  # a rank may end at any moment
                children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
                for rank in children if ranks > 1 else [job.pid]:
                    status = Path(f"/proc/{rank}/status").read_text()
                    peak = 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1])
                    peaks.setdefault(rank, []).append(peak)
            time.sleep(0.01)
        assert job.returncode == 0, f"exit status {job.returncode}"
        output.seek(0)
        return output.read(), list(peaks.values())


def wait_for(condition, what, seconds=60):
    """The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.01)
    return result


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def answer(subcommand, model, requests, *options, status=0, **how):
    """Runs `generate` or `tokenize` on a file of requests and returns the answer lines."""
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        file.writelines(json.dumps(request) + "\n" for request in requests)
        file.flush()
        done = run(subcommand, model, "--input", file.name, *options, **how)
    assert done.returncode == status, f"exit status {done.returncode}:\n{done.stderr}"
    return json_lines(done.stdout)


def traces_of(work, **environment):
    """Calls work(environment), which runs the emulator. Returns the lines of each rank's trace."""
    with tempfile.TemporaryDirectory() as folder:
        work({"EMULATED_TRACE": folder, **environment})
        return [path.read_text().splitlines() for path in sorted(Path(folder).iterdir())]


def why_unavailable(name):
    """Why the hub cannot supply a model's config, or None if it can.

    This asks the hub itself, so that a fault in the program cannot pass for a missing network.
    """
    offline = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE", "")
    if offline.lower() in ("1", "on", "yes", "true"):
        return "offline mode forbids a download"
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    repository, _, revision = name.partition("@")
    request = urllib.request.Request(
        f"{endpoint}/{repository}/resolve/{revision or 'main'}/config.json"
    )
    if token := os.environ.get("HF_TOKEN"):
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    try:
        with urllib.request.urlopen(request, timeout=30):
            return None
    except urllib.error.HTTPError as error:
        denied_or_down = error.code in (401, 403, 404, 408, 429) or error.code >= 500
        return f"the hub answers HTTP {error.code}" if denied_or_down else None
    except OSError as error:
        return f"the hub cannot be reached: {error}"


def real_model(name=REAL_MODEL):
    """Returns a hub model's name once all of it is in the cache.

    Skips the test only if the hub is unreachable, or denies or lacks the model. Any other failure
    of `fetch` fails the test.
    """
    if run("fetch", name, environment={"HF_HUB_OFFLINE": "1"}).returncode == 0:
        return name
    done = run("fetch", name)
    if done.returncode != 0:
        if reason := why_unavailable(name):
            raise unittest.SkipTest(f"{name} is not cached, and {reason}")
        raise AssertionError(f"the hub has {name}, but fetch failed:\n{done.stderr}")
    return name
