"""Checks in the sm_90 machine code that a prefill layer's small kernels can keep up with memory.

At 3,000 GB/s, an H100 can issue about 10 instructions in each thread for every byte that the
thread moves. A kernel that is to be limited by bandwidth needs wide accesses, and well under that.
"""

import itertools
import unittest

from tests.emulator.machine_code import matching, predecessors_of, walk_back
from tests.emulator.test_machine_code import kernels_in, opcodes


def shortest_loop_through(code, instruction):
    """The fewest instructions that run from one execution of `instruction` to the next, or None."""
    predecessors = predecessors_of(code)
    frontier, seen = [instruction], set()
    for length in itertools.count(1):
        earlier = {each.address: each for at in frontier for each in predecessors[at.address]}
        if instruction.address in earlier:
            return length
        frontier = [each for address, each in earlier.items() if address not in seen]
        seen |= earlier.keys()
        if not frontier:
            return None


class PrefillLayer(unittest.TestCase):
    def kernels_named(self, source, word):
        found = {name: code for name, code in kernels_in(source).items() if word in name}
        self.assertTrue(found, list(kernels_in(source)))
        return found.items()

    def test_the_epilogues_load_and_store_only_128_bits(self):
        for name, code in self.kernels_named("blas_linear", "activate"):
            with self.subTest(name):
                self.assertEqual(opcodes(matching(code, r"LDG?\.")), {"LDG.E.128"})
        for word in "activate", "bias_and_cap":
            for name, code in self.kernels_named("blas_linear", word):
                with self.subTest(name):
                    stores = [each.opcode for each in matching(code, r"STG?\.")]
                    self.assertEqual(stores, ["STG.E.128"])

    def test_swiglu_takes_few_instructions(self):
        # A thread moves 48 bytes, and has no loop. Activation 0 is SiLU.
        [(_, code)] = self.kernels_named("blas_linear", "activateIL13ls_activation0E")
        self.assertLess(len(code), 5 * 48)

    def test_rope_store_copies_128_bits_and_writes_8_bit_tiles_whole(self):
        # LDGSTS is cp.async. The only 16-bit store is that of the scales.
        for name, code in self.kernels_named("rope_store_prefill", "rope_store_prefill"):
            with self.subTest(name):
                self.assertEqual(opcodes(matching(code, "LDGSTS")), {"LDGSTS.E.BYPASS.LTC128B.128"})
                self.assertEqual(
                    opcodes(matching(code, r"STG?\.")), {"STG.E", "STG.E.128", "STG.E.U16"}
                )
                self.assertEqual(len(matching(code, r"STG\.E\.U16")), 1)

    def test_rope_store_sets_a_head_up_outside_its_loop_over_rows(self):
        # With heads of 128, a thread moves 24 bytes for each row.
        for name, code in self.kernels_named("rope_store_prefill", "head_fragmentILi128E"):
            with self.subTest(name):
                self.assertFalse(matching(code, r"LDS$"), "a 32-bit load has bank conflicts")
                loops = [shortest_loop_through(code, each) for each in matching(code, r"STG\.E$")]
                self.assertNotIn(None, loops)
                self.assertLess(min(loops), 4 * 24)


class GatedDeltaNet(unittest.TestCase):
    # A thread holds 64 elements of the matrix. Everything else that it loads 128 bits at a time
    # goes through cp.async or is loaded in a loop.
    MATRIX_LOADS = 16

    def test_decode_reads_the_matrix_once_and_before_its_wait(self):
        # ACQBULK is wait_for_previous_kernel().
        [code] = kernels_in("gated_delta_recurrent").values()
        loads = matching(code, r"LDG\.E\.128")
        once = [each for each in loads if shortest_loop_through(code, each) is None]
        self.assertEqual(len(once), self.MATRIX_LOADS)
        predecessors = predecessors_of(code)
        for load in once:
            earlier = walk_back(predecessors, load, stops_at=lambda _: False)
            self.assertFalse(matching(earlier.values(), "ACQBULK"))

    def test_the_scan_multiplies_a_chunk_without_branches(self):
        # A warp may be alone on its scheduler, and then only straight code hides its latencies.
        [code] = [c for name, c in kernels_in("gated_delta_chunked").items() if "scan" in name]
        products = matching(code, "HMMA")
        self.assertEqual(len(products), 232)
        self.assertFalse(matching(code[code.index(products[0]) : code.index(products[-1])], "BRA"))
