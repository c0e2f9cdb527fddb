"""The batch script and the demo, with stand-ins for the programs that they start."""

import os
import re
import shutil
import signal
import subprocess

from tests.program.scratch import ScratchCase
from tests.support.program import ROOT


class Scripts(ScratchCase):
    def stand_in(self, name, body):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)

    def start(self, *words):
        environment = {"PATH": f"{self.folder}:{os.environ['PATH']}"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(words, env=environment, text=True, **pipes)

    def test_the_signal_before_the_time_limit_reaches_either_launcher(self):
        script = ROOT / "examples" / "lockstep.sbatch"
        # Without B:, Slurm signals only job steps, and mpirun is none.
        (name,) = re.findall(r"(?m)^#SBATCH --signal=B:(\w+)@", script.read_text())
        await_signal = "trap 'echo drained; exit' USR1; echo ${0##*/}; while sleep 0.01; do :; done"
        self.stand_in("mpirun", await_signal)
        for plugins, launcher in ("pmi2 pmix", "srun"), ("pmi2", "mpirun"):
            self.stand_in("srun", f'[ "$1" = --mpi=list ] && exec echo {plugins}\n{await_signal}')
            with self.start("bash", script, "serve") as job:
                started = job.stdout.readline()
                job.send_signal(signal.Signals[f"SIG{name}"])
                self.assertEqual((started, job.stdout.readline()), (f"{launcher}\n", "drained\n"))

    def test_the_demo_takes_the_cpu_unless_the_gpus_work(self):
        self.stand_in("launch/setup.sh", "build() { :; }")
        self.stand_in("build/CMakeCache.txt", "")
        shutil.copy(ROOT / "launch" / "demo", self.folder / "launch")
        for gpus, doctor_status, device in (
            ("", 0, "cpu"),
            ("GPU 0", 1, "cpu"),
            ("GPU 0", 0, "cuda"),
        ):
            self.stand_in("nvidia-smi", f"echo {gpus}")
            self.stand_in("mpirun", f'case $* in *doctor*) exit {doctor_status};; esac; echo "$*"')
            with self.start(self.folder / "launch" / "demo") as demo:
                self.assertRegex(demo.stdout.read(), f"generate .*--device {device}")
