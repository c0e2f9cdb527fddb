/* For the tests that make mistakes on the emulator. */
#ifndef LOCKSTEP_TESTS_EMULATOR_CHECKS_ERRORS_H
#define LOCKSTEP_TESTS_EMULATOR_CHECKS_ERRORS_H

#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <functional>

#include "tests/emulator/checks/gpu.h"

/* Runs the mistake in a child process, which must fail and print `message`. */
static inline void expect_error(const char *message, const std::function<void()> &mistake) {
    FILE *log = tmpfile();
    if (fork() == 0) {
        dup2(fileno(log), STDERR_FILENO);
        mistake();
        _exit(download_and_wait() ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    int status = 0;
    wait(&status);
    char output[1024] = "";
    rewind(log);
    output[fread(output, 1, sizeof output - 1, log)] = 0;
    fclose(log);
    CHECK(status != 0 && strstr(output, message), "status %d, and no '%s' in: %s", status, message,
          output);
}

#endif
