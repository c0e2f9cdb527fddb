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
    "attention_fused": "rope_attention",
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


def matching(code, pattern):
    return {instruction for instruction in code if re.match(pattern, instruction)}


class Hopper(unittest.TestCase):
    def test_no_kernel_spills_or_breaks_dependent_launch(self):
        for source in (ROOT / "kernels" / "cuda").glob("*.cu"):
            for name, code in kernels_of(source.stem, "sm_90").items():
                with self.subTest(name):
                    self.assertFalse(matching(code, r"(LDL|STL)\b"), "it spills")
                    # PREEXIT is launch_dependents(), and ACQBULK is wait_for_previous_kernel().
                    if matching(code, "PREEXIT"):
                        self.assertTrue(matching(code, "ACQBULK"), "it never waits for its inputs")
                        self.assertFalse(matching(code, r"LDG\..*CONSTANT"), "a load may move up")

    def test_hot_kernels_stream_128_bits_into_the_tensor_cores(self):
        # HMMA is mma, LDGSTS is cp.async, and PREEXIT is launch_dependents().
        for source, word in HOT.items():
            kernels = kernels_of(source, "sm_90")
            hot = [name for name in kernels if re.search(rf"\d{word}(_wide)?(I|\d)", name)]
            self.assertTrue(hot, list(kernels))
            for name in hot:
                with self.subTest(name):
                    code = kernels[name]
                    self.assertEqual(matching(code, "HMMA"), {"HMMA.16816.F32.BF16"})
                    self.assertTrue(matching(code, r"LDGSTS.*BYPASS.*\.128"), "no 128-bit copies")
                    self.assertTrue(matching(code, "PREEXIT"), "it never starts its dependent")
