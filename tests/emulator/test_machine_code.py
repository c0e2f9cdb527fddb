"""Reads the kernels' machine code with cuobjdump, which needs nvdisasm beside it."""

import functools
import os
import re
import shutil
import subprocess
import unittest

from tests.support.program import BUILD, ROOT

OBJECTS = BUILD / "kernels" / "cuda" / "CMakeFiles" / "ls_cuda.dir"
# The kernels that stream weights or pages through the tensor cores, by source file.
HOT = {
    "linear_fused": "fused_linear",
    "grouped": "grouped",
    "attention_decode": "decode",
    "attention_prefill": "prefill",
}


@functools.cache
def kernels_of(source, architecture):
    """Each kernel's mangled name and its instructions, such as LDG.E.128."""
    folders = os.pathsep.join([*os.get_exec_path(), os.environ.get("LOCKSTEP_CUDA_BIN", "")])
    if not all(shutil.which(tool, path=folders) for tool in ("cuobjdump", "nvdisasm")):
        raise unittest.SkipTest("cuobjdump and nvdisasm are not installed")
    words = ["cuobjdump", "-sass", "-arch", architecture, OBJECTS / f"{source}.cu.o"]
    listing = subprocess.check_output(words, env={**os.environ, "PATH": folders}, text=True)
    if "Function : " not in listing:
        raise unittest.SkipTest(f"the build has no code for {architecture}")
    return {
        text.split()[0]: re.findall(r"(?m)^\s+/\*\w+\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", text)
        for text in listing.split("Function : ")[1:]
    }


def having(code, pattern):
    return {instruction for instruction in code if re.match(pattern, instruction)}


class Hopper(unittest.TestCase):
    def test_no_kernel_spills_or_breaks_a_chain(self):
        for source in (ROOT / "kernels" / "cuda").glob("*.cu"):
            for name, code in kernels_of(source.stem, "sm_90").items():
                with self.subTest(name):
                    self.assertFalse(having(code, r"(LDL|STL)\b"), "it spills")
                    if having(code, "PREEXIT"):
                        self.assertTrue(having(code, "ACQBULK"), "it never waits for its inputs")
                        self.assertFalse(having(code, r"LDG\..*CONSTANT"), "a load may move up")

    def test_hot_kernels_stream_128_bits_into_the_tensor_cores(self):
        for source, word in HOT.items():
            kernels = kernels_of(source, "sm_90")
            hot = [name for name in kernels if re.search(rf"\d{word}(_wide)?(I|\d)", name)]
            self.assertTrue(hot, list(kernels))
            for name in hot:
                with self.subTest(name):
                    code = kernels[name]
                    self.assertEqual(having(code, "HMMA"), {"HMMA.16816.F32.BF16"})
                    self.assertTrue(having(code, r"LDGSTS.*BYPASS.*\.128"), "no wide loads past L1")
                    self.assertTrue(having(code, "PREEXIT"), "it never admits the next kernel")
