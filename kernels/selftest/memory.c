/* Checks memory management, copies and fences, and the small operations `scatter`, `stream_memory`
 * and `clock`. Staging is host memory that the device can copy to and from (pinned, on a GPU). A
 * fence is signalled after some work, and waited for by the host.
 *
 * Poisoned memory is filled with NaN bytes, which mark it as unwritten. */
#include <unistd.h>

#include "base/host.h"
#include "kernels/selftest/checks.h"
#include "kernels/selftest/harness.h"

/* Copies must take effect in the order of their submission. Two rounds of upload, zero and download
 * are in flight at once, each with its own fence, as two steps are in the engine. */
void copies_run_in_order(void) {
    static const size_t sizes[] = {3, 16, 255, 4097, 300001};
    for (int i = 0; i < LS_COUNT(sizes); i++) {
        size_t bytes = sizes[i], zeroed_bytes = bytes / 3;
        begin_case("copies of %zu bytes", bytes);
        char *memory = poisoned_device_array(bytes, 1);
        expect((uintptr_t)memory % 256 == 0, "memory is not on a 256-byte boundary");
        char *sent[LS_FENCES], *received[LS_FENCES];
        for (int fence = 0; fence < LS_FENCES; fence++) {
            sent[fence] = memcpy(staging_array(bytes, 1), random_words(bytes / 4 + 1), bytes);
            received[fence] = staging_array(bytes, 1);
            RUN(upload, memory, sent[fence], bytes);
            RUN(zero, memory + fence * zeroed_bytes, zeroed_bytes);
            RUN(download, received[fence], memory, bytes);
            RUN(signal, fence);
        }
        for (int fence = 0; fence < LS_FENCES; fence++) {
            ls_error error = {""};
            expect(RUN(wait, fence, &error), "fence %d: %s", fence, error.message);
            memset(sent[fence] + fence * zeroed_bytes, 0, zeroed_bytes);
            expect(memcmp(sent[fence], received[fence], bytes) == 0,
                   "round %d downloaded the wrong bytes", fence);
        }
        end_case();
    }
}

void impossible_allocation_is_refused(void) {
    begin_case("allocating an exabyte");
    size_t exabyte = (size_t)1 << 60, available = device->kernels->available_bytes(device);
    expect(available > 0 && available < exabyte, "%zu bytes are available", available);
    ls_error error = {""};
    expect(!RUN(allocate, exabyte, &error), "the allocation succeeded");
    expect(error.message[0], "the refusal has no message");
    end_case(); /* this fails if the device has kept the error */
}

/* The memory planner must reserve enough kernel workspace at the sizes of real models.
 * `set_up_workspace` checks the same for every case's small sizes. */
void plan_covers_the_workspace(void) {
    /* Small, medium and very large dense models, and a mixture of experts with MLA. `spans` counts
     * sequences, `matrix_columns` is the widest input of a matrix, `gate_rows` the gate and up
     * projections' rows together, and `widened_elements` the size of the largest FP8 matrix. */
    static const ls_limits large[] = {
        {.rows = 512,
         .spans = 64,
         .matrix_columns = 1536,
         .gate_rows = 3072,
         .query_heads = 9,
         .head_width = 64,
         .vocabulary = 49152},
        {.rows = 4096,
         .spans = 256,
         .matrix_columns = 14336,
         .gate_rows = 28672,
         .query_heads = 32,
         .head_width = 128,
         .vocabulary = 128256},
        {.rows = 32768,
         .spans = 1024,
         .matrix_columns = 53248,
         .gate_rows = 106496,
         .query_heads = 128,
         .head_width = 256,
         .vocabulary = 262144,
         .widened_elements = (size_t)106496 * 16384},
        {.rows = 8192,
         .spans = 256,
         .matrix_columns = 7168,
         .gate_rows = 4608,
         .query_heads = 128,
         .head_width = 576,
         .vocabulary = 16160,
         .widened_elements = (size_t)4608 * 7168,
         .top_k = 8,
         .experts = 384,
         .expert_width = 256,
         .hidden = 7168},
    };
    begin_case("the workspaces of real models");
    for (int i = 0; i < LS_COUNT(large); i++)
        checked_workspace_bytes(&large[i]);
    end_case();
}

/* `scatter` applies a list of writes, words[index] = value, and must leave the other words
 * alone. */
void scatter_writes_only_its_words(void) {
    enum { WORDS = 3000 };
    static const int counts[] = {0, 1, 31, 33, 255, 256, 257, 1025, WORDS};
    for (int i = 0; i < LS_COUNT(counts); i++) {
        int count = counts[i];
        begin_case("scatter of %d words", count);
        set_up_workspace((ls_limits){0});
        uint32_t *expected = random_words(WORDS);
        uint32_t *words = uploaded(expected, WORDS, sizeof *words);
        const int32_t *indices = random_permutation(WORDS);
        const uint32_t *values = random_words(count);
        ls_word_write *writes = host_array(count, sizeof *writes);
        for (int j = 0; j < count; j++) {
            writes[j] = (ls_word_write){(uint64_t)indices[j], values[j]};
            expected[indices[j]] = values[j];
        }
        RUN(scatter, words, uploaded(writes, count, sizeof *writes), count);
        const uint32_t *actual = downloaded(words, WORDS, sizeof *words);
        for (int j = 0; j < WORDS; j++)
            expect_near("words", 0, j, actual[j], expected[j], 0);
        end_case();
    }
}

/* `stream_memory`, which measures bandwidth, returns the XOR of all the words that it has read. Its
 * size must be a multiple of 256 bytes. */
void stream_memory_reads_every_word(void) {
    static const size_t sizes_in_256_bytes[] = {1, 2, 15, 17, 257, 8191};
    for (int i = 0; i < LS_COUNT(sizes_in_256_bytes); i++) {
        size_t bytes = sizes_in_256_bytes[i] * 256;
        begin_case("stream_memory of %zu bytes", bytes);
        set_up_workspace((ls_limits){0});
        const uint32_t *words = random_words(bytes / 4);
        uint32_t expected = 0;
        for (size_t j = 0; j < bytes / 4; j++)
            expected ^= words[j];
        uint32_t *checksum = poisoned_device_array(1, sizeof *checksum);
        RUN(stream_memory, uploaded(words, bytes, 1), bytes, checksum);
        const uint32_t *actual = downloaded(checksum, 1, sizeof *checksum);
        expect(*actual == expected, "the checksum is %08x, not %08x", *actual, expected);
        end_case();
    }
}

/* `clock(reading, total)` adds the nanoseconds since *reading to *total, and stores the time in
 * *reading. The bounds come from the host's clock around the calls, so they hold however slow the
 * machine is. They are loose enough for a coarse clock, but catch a wrong unit. */
void clock_adds_up_the_time_between_readings(void) {
    /* Indices into an array of WORDS words on the device. The totals start from arbitrary values,
     * to show that `clock` adds to them. */
    enum { READING, DISCARDED_TOTAL, FIRST_TOTAL, SECOND_TOTAL, WORDS, PAUSE_MICROSECONDS = 4000 };
    const uint64_t before[WORDS] = {[FIRST_TOTAL] = 1ULL << 40, [SECOND_TOTAL] = 7};
    begin_case("the device's clock");
    uint64_t *words = uploaded(before, WORDS, sizeof *words);
    double start_s = ls_seconds();
    RUN(clock, words + READING, words + DISCARDED_TOTAL);
    const uint64_t *start = downloaded(words, WORDS, sizeof *words);
    usleep(PAUSE_MICROSECONDS);
    RUN(clock, words + READING, words + FIRST_TOTAL);
    RUN(clock, words + READING, words + SECOND_TOTAL);
    const uint64_t *end = downloaded(words, WORDS, sizeof *words);
    double most_ns = 1e9 * (ls_seconds() - start_s), least_ns = 1e3 * PAUSE_MICROSECONDS;

    uint64_t first = end[FIRST_TOTAL] - before[FIRST_TOTAL],
             second = end[SECOND_TOTAL] - before[SECOND_TOTAL];
    expect(first + second == end[READING] - start[READING], "the totals miss some of the time");
    expect((double)first > least_ns / 2 && (double)first + (double)second < 2 * most_ns,
           "the device measured %g and %g ns, but between %g and %g ns passed", (double)first,
           (double)second, least_ns, most_ns);
    end_case();
}
