/* Runs the self-test on the first GPU, which is real or emulated depending on the library
 * linked. */
#include <stdio.h>

#include "tests/ops/suite.h"
#include "tests/support/suite.h"

int main(void) {
    ls_error error = {""};
    if (ls_cuda_count(&error) == 0) {
        printf("Skipped: %s\n", error.message);
        return EXIT_SKIPPED;
    }
    return test_operations(ls_cuda_open(0, &error), ls_cuda_workspace_bytes, &error);
}
