"""What a rank makes of its machine: whether it has a GPU, and the limits of its cgroups."""

import json
import os
import re

from tests.cluster.jobs import Job, messages, mpirun_each
from tests.cluster.machine import CONTAINER, run_on, skip_without_namespaces
from tests.cluster.test_agreement import NO_GRACE
from tests.cluster.test_doctor import FEW_CHECKS
from tests.cluster.test_launch import BENCH
from tests.program.scratch import ScratchCase
from tests.support.program import command, run

DEVICE_FILE = {"dev/nvidia3": ""}
MIB = 1 << 20


def pci_device(vendor="0x10de", kind="0x030200", driver="nouveau"):
    files = {"vendor": vendor, "class": kind, "uevent": f"DRIVER={driver}"}
    return {f"sys/bus/pci/devices/0000:3b:00.0/{name}": text for name, text in files.items()}


class OnMadeUpMachines(ScratchCase):
    @classmethod
    def setUpClass(cls):
        skip_without_namespaces()

    def setUp(self):
        super().setUp()
        self.bench = ["bench", self.model(), *BENCH]


class GpuPresence(OnMadeUpMachines):
    def test_a_gpu_that_cannot_be_used_is_an_error(self):
        for files, environment, path in (
            (DEVICE_FILE, {}, "/dev/nvidia3"),
            (DEVICE_FILE | CONTAINER, {}, "/dev/nvidia3"),
            (DEVICE_FILE, {"CUDA_VISIBLE_DEVICES": "99"}, "/dev/nvidia3"),
            (DEVICE_FILE, {"SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "1"}, "/dev/nvidia3"),
            (pci_device(), {}, "0000:3b:00.0"),
        ):
            with self.subTest(files=files, environment=environment):
                done = run_on(files, command(*self.bench), **environment)
                self.assertEqual(done.returncode, 1, done.stderr)
                (message,) = messages(done.stderr)
                self.assertRegex(message, rf"{path}\), but it cannot be used: \w.*--device cpu$")
        done = run_on(DEVICE_FILE, command(*self.bench, back_end="cpu"))
        self.assertEqual(done.returncode, 0, done.stderr)

    def test_an_old_driver_is_named(self):
        bench = command(*self.bench, back_end="emulated") + ["--device", "auto"]
        done = run_on(DEVICE_FILE, bench, EMULATED_DRIVER="11080")
        self.assertEqual(done.returncode, 1, done.stderr)
        self.assertRegex(done.stderr, r"supports CUDA 11\.8.*--device cpu")

    def test_the_cpu_is_taken_where_no_gpu_was_given(self):
        for files, environment in (
            ({}, {}),
            (DEVICE_FILE, {"CUDA_VISIBLE_DEVICES": ""}),
            (DEVICE_FILE, {"CUDA_VISIBLE_DEVICES": "-1"}),
            (DEVICE_FILE, {"SLURM_JOB_ID": "7"}),
            (pci_device(driver="nvidia") | CONTAINER, {}),
            (pci_device(driver="vfio-pci"), {}),
            (pci_device(kind="0x040300"), {}),  # a sound card
            (pci_device(vendor="0x1a03"), {}),
            ({"dev/nvidiactl": ""}, {}),
        ):
            with self.subTest(files=files, environment=environment):
                done = run_on(files, command(*self.bench), **environment)
                self.assertEqual(done.returncode, 0, done.stderr)
                self.assertRegex(done.stderr, r"Device +cpu \(.+\)")

    def test_doctor_agrees(self):
        doctor = command("doctor", "--json", *FEW_CHECKS)
        report = json.loads(run_on(DEVICE_FILE, doctor).stdout)
        self.assertEqual([finding["name"] for finding in report["findings"]], ["unused_gpus"])
        self.assertIn("/dev/nvidia3", report["ranks"][0]["gpus_unused_because"])
        report = json.loads(run_on(DEVICE_FILE, doctor, CUDA_VISIBLE_DEVICES="").stdout)
        self.assertEqual(report["verdict"], "healthy")
        self.assertTrue(report["ranks"][0]["cpu_because"])


class UnusableGpus(ScratchCase):
    def test_gpus_on_only_some_ranks_are_an_error(self):
        bench = ["bench", self.model(), *BENCH]
        with_gpu = command(*bench, back_end="emulated") + ["--device", "auto"]
        with Job(mpirun_each(with_gpu, command(*bench)), 2, NO_GRACE) as job:
            (message,) = job.failure()
        self.assertRegex(message, "^some ranks see a GPU and others do not: rank 1 .*--device cpu$")

    def test_a_gpu_that_is_too_old_names_the_alternative(self):
        old = {"LOCKSTEP_EMULATED_GPU": "75,3"}
        done = run("bench", self.model(), *BENCH, back_end="emulated", environment=old)
        self.assertRegex(done.stderr, "Ampere.*--device cpu")


def cgroups(controllers, own, limits, root="/"):
    """The files of one hierarchy, which is v2's if it has no `controllers`.

    The process is in the cgroup `own`, and the mount shows the cgroup `root`. `limits` is
    {path under the mount: text}.
    """
    mount = f"sys/fs/cgroup/{controllers}"
    kind = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw"
    return {
        "proc/self/cgroup": f"5:cpuset:/elsewhere\n{4 if controllers else 0}:{controllers}:{own}",
        "proc/self/mountinfo": f"30 20 0:25 {root} /{mount.rstrip('/')} rw shared:9 - {kind}",
        **{os.path.join(mount, name): text for name, text in limits.items()},
    }


def v1_quota(folder, microseconds):
    return {f"{folder}cpu.cfs_quota_us": microseconds, f"{folder}cpu.cfs_period_us": 50000}


class Cgroups(OnMadeUpMachines):
    def threads(self, files):
        done = run_on(files, command(*self.bench, back_end="cpu"))
        return int(re.search(r"(\d+) threads?", done.stderr)[1])

    def test_a_cpu_quota_limits_the_threads(self):
        if (cores := self.threads({})) == 1:
            self.skipTest("a quota shows only with two cores or more")
        for files in (
            cgroups("cpu", "/job", v1_quota("job/", 50000)),
            cgroups("cpu,cpuacct", "/a/b", v1_quota("a/", 75000) | v1_quota("a/b/", -1)),
            cgroups("cpuacct,cpu", "/docker/1", v1_quota("", 50000), root="/docker/1"),
            cgroups("cpu", "/docker/1/b", v1_quota("b/", 50000), root="/docker/1"),
            cgroups("", "/a/b", {"a/cpu.max": "50000 50000", "a/b/cpu.max": "max 50000"}),
            cgroups("", "/pod/b", {"b/cpu.max": "50000 50000"}, root="/pod"),
        ):
            with self.subTest(files=files):
                self.assertEqual(self.threads(files), 1)
        others = v1_quota("job/", -1) | v1_quota("elsewhere/", 50000)
        self.assertEqual(self.threads(cgroups("cpu", "/job", others)), cores)

    def test_a_memory_limit_bounds_the_free_memory(self):
        def v1_memory(folder, own, inherited):
            use = f"total_rss {20 * MIB}\ntotal_shmem {10 * MIB}"
            stat = f"hierarchical_memory_limit {inherited}\n{use}"
            return {f"{folder}memory.limit_in_bytes": own, f"{folder}memory.stat": stat}

        limit, unlimited = 330 * MIB, (1 << 63) - 4096
        v2_memory = {
            "a/memory.max": limit,
            "a/memory.stat": f"anon {20 * MIB}\nfile {200 * MIB}\nshmem {10 * MIB}",
            "a/b/memory.max": "max",
        }
        bench = command(*self.bench, "--kv-memory", "900TB", back_end="cpu")
        plain = cgroups("", "/", {"memory.max": 300 * MIB, "memory.stat": "anon 0"})
        (expected,) = messages(run_on(plain, bench).stderr)
        self.assertRegex(expected, r"has \d+ MiB left")
        for files in (
            cgroups("memory", "/a/b", v1_memory("a/", limit, limit)),
            cgroups("hugetlb,memory", "/job", v1_memory("job/", limit, limit)),
            cgroups("memory", "/pod/1", v1_memory("", unlimited, limit), root="/pod/1"),
            cgroups("memory", "/pod/1/b", v1_memory("b/", limit, limit), root="/pod/1"),
            cgroups("", "/a/b", v2_memory),
        ):
            with self.subTest(files=files):
                self.assertEqual(messages(run_on(files, bench).stderr), [expected])
