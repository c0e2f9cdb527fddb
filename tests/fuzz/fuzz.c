/* The libFuzzer entry point, and the helpers that fuzz.h declares. */
#include "tests/fuzz/fuzz.h"

#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    fuzz((ls_span){(const char *)data, bytes});
    return 0;
}

ls_span next_part(ls_span *input) {
    ls_span whole = *input;
    const char *end = memmem(whole.text, whole.bytes, FUZZ_SEPARATOR, strlen(FUZZ_SEPARATOR));
    size_t bytes = end ? (size_t)(end - whole.text) : whole.bytes;
    *input = ls_slice(whole, end ? bytes + strlen(FUZZ_SEPARATOR) : bytes, whole.bytes);
    return ls_slice(whole, 0, bytes);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static void remove_folder(void) {
    nftw(scratch_folder(), remove_entry, 1, FTW_DEPTH | FTW_PHYS);
}

const char *scratch_folder(void) {
    static char name[] = "/dev/shm/lockstep-fuzz-XXXXXX", *folder;
    if (!folder) {
        REQUIRE(folder = mkdtemp(name));
        atexit(remove_folder);
    }
    return folder;
}

static const char *path_of(const char *name) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", scratch_folder(), name);
    return path;
}

const char *write_file(const char *name, ls_span contents) {
    const char *path = path_of(name);
    FILE *file = fopen(path, "wb");
    REQUIRE(file && fwrite(contents.text, 1, contents.bytes, file) == contents.bytes);
    REQUIRE(fclose(file) == 0);
    return path;
}

void remove_file(const char *name) {
    remove(path_of(name));
}

void requirement_failed(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: %s does not hold\n", file, line, condition);
    abort();
}
