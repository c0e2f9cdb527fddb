/* Helpers for the fuzz targets. An input consists of one or more parts, separated by
 * FUZZ_SEPARATOR. */
#ifndef LOCKSTEP_TESTS_FUZZ_FUZZ_H
#define LOCKSTEP_TESTS_FUZZ_FUZZ_H

#include <stdint.h>

#include "base/span.h"

#define FUZZ_SEPARATOR "\n--\n"

/* Runs the code under test on one input. Each target defines this function. */
void fuzz(ls_span input);

/* Removes and returns the input's next part. After the last part it returns empty ones. */
ls_span next_part(ls_span *input);

/* Returns a temporary folder that is removed at exit. */
const char *scratch_folder(void);
/* Writes a file in that folder and returns its path, which is valid until the next call of
 * write_file or remove_file. */
const char *write_file(const char *name, ls_span contents);
void remove_file(const char *name);

/* Aborts, which the fuzzer reports as a finding, unless the condition holds. */
#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0 : requirement_failed(__FILE__, __LINE__, #condition))
_Noreturn void requirement_failed(const char *file, int line, const char *condition);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

#endif
