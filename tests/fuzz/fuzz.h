/* What the fuzz targets share. An input is one part, or several with FUZZ_SEPARATOR between them.
 */
#ifndef LOCKSTEP_TESTS_FUZZ_FUZZ_H
#define LOCKSTEP_TESTS_FUZZ_FUZZ_H

#include <stdint.h>

#include "base/span.h"

#define FUZZ_SEPARATOR "\n--\n"

/* Each target defines this. */
void fuzz(ls_span input);

/* Takes the next part off the input. Past the last, parts are empty. */
ls_span next_part(ls_span *input);

/* A scratch folder, and a file in it. The path lasts until the next call. */
const char *scratch_folder(void);
const char *write_file(const char *name, ls_span contents);
void remove_file(const char *name);

/* A promise of the code under test. */
#define REQUIRE(condition) ((condition) ? (void)0 : broken_promise(__FILE__, __LINE__, #condition))
_Noreturn void broken_promise(const char *file, int line, const char *condition);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

#endif
