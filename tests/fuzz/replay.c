/* Replaces libFuzzer's main in the default build: runs the target once on each file named. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "tests/fuzz/fuzz.h"

int main(int count, char **paths) {
    for (int i = 1; i < count; i++) {
        fprintf(stderr, "%s\n", paths[i]);
        FILE *file = fopen(paths[i], "rb");
        struct stat status;
        REQUIRE(file && fstat(fileno(file), &status) == 0);
        uint8_t *data = ls_alloc((size_t)status.st_size, 1);
        LLVMFuzzerTestOneInput(data, fread(data, 1, (size_t)status.st_size, file));
        free(data);
        fclose(file);
    }
    return 0;
}
