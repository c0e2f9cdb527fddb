"""Downloads on a file system whose locks exclude nobody, and what interrupted ones leave behind."""

import errno
import os
import threading

from tests.hub import test_hub
from tests.hub.test_hub import DATA, FILES, SINGLE, WEIGHTS, contents
from tests.support.program import wait_for

HALF = len(DATA) // 2


class PartialFiles(test_hub.HubTest):
    def start_and_stall(self, done_bytes, **variables):
        """Starts a download that stalls at `done_bytes`, half of the way from where it resumes.

        Returns the process and the event that lets it continue.
        """
        resume = threading.Event()
        self.addCleanup(resume.set)
        self.hub.faults[SINGLE] = [resume]
        process = self.start(parts=WEIGHTS, **variables)
        self.addCleanup(process.kill)
        wait_for(lambda: done_bytes in self.partial_sizes(), "half of the download")
        return process, resume

    def assert_complete(self, process):
        self.assertEqual(contents(self.finish(process)), {SINGLE: DATA})

    def test_two_processes_never_write_to_one_file(self):
        for first_ends_first in [True, False]:
            first, resume_first = self.start_and_stall(HALF, FLOCK_ERRNO="0")
            (path,) = self.cache.rglob("*.incomplete")
            with path.open("rb") as file_of_first:
                second, resume_second = self.start_and_stall(HALF + HALF // 2, FLOCK_ERRNO="0")
                self.assertEqual(len(file_of_first.read()), HALF)
            order = [(first, resume_first), (second, resume_second)]
            for process, resume in order if first_ends_first else reversed(order):
                resume.set()
                self.assert_complete(process)
            self.assertEqual(self.hub.downloads(SINGLE), [None, f"bytes={HALF}-"])
            self.assertEqual(self.partial_sizes(), [])
            self.blob.unlink()
            self.hub.requests.clear()

    def test_many_processes_without_locks(self):
        processes = [self.start(FLOCK_ERRNO="0") for _ in range(8)]
        folders = {self.finish(process) for process in processes}
        self.assertEqual([contents(folder) for folder in folders], [FILES])
        self.assertEqual(contents(self.cache / "refs"), {"main": self.commit.encode()})
        self.assertEqual(list(self.cache.rglob("*.incomplete")), [])

    def test_a_file_system_without_flock(self):
        self.assert_complete(self.start(parts=WEIGHTS, FLOCK_ERRNO=str(errno.ENOSYS)))

    def test_killed_downloads_resume_and_leave_one_file(self):
        ends = [len(DATA) - len(DATA) // part for part in (2, 4, 8)]
        for done_bytes in ends:
            process, _ = self.start_and_stall(done_bytes)
            process.kill()
            process.communicate()
            self.assertEqual(self.partial_sizes(), [done_bytes])
        self.assert_complete(self.start(parts=WEIGHTS))
        self.assertEqual(self.hub.downloads(SINGLE), [None, *[f"bytes={end}-" for end in ends]])
        self.assertEqual(self.partial_sizes(), [])

    def test_the_longest_is_resumed_and_abandoned_ones_are_removed(self):
        self.leave_partial(DATA[:10])
        of_other_client = f"{self.blob.name}.1234abcd.incomplete"
        of_other_file, abandoned = (f"{digit * 64}.lockstep-1.incomplete" for digit in "ab")
        for name, size in [
            (f"{self.blob.name}.lockstep-1.incomplete", 300),
            (f"{self.blob.name}.lockstep-2.incomplete", 20),
            *[(name, 4000) for name in (of_other_client, of_other_file, abandoned)],
        ]:
            self.blob.with_name(name).write_bytes(DATA[:size])
        os.utime(self.blob.with_name(abandoned), (0, 0))
        self.assert_complete(self.start(parts=WEIGHTS))
        self.assertEqual(self.hub.downloads(SINGLE), ["bytes=300-"])
        left = {path.name for path in self.cache.rglob("*.incomplete")}
        self.assertEqual(left, {of_other_client, of_other_file})
