#include "base/process.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/host.h"

/* Gives what follows `label` on the first line that has it; "" if none does. Free the result. */
static char *text_after(const char *folder, const char *name, const char *label) {
    char *path = ls_format("%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    free(path);
    char line[4096];
    const char *found = NULL;
    while (file && !found && fgets(line, sizeof line, file))
        found = strstr(line, label);
    if (file)
        fclose(file);
    found = found ? found + strlen(label) : "";
    return ls_format("%.*s", (int)strcspn(found, "\n"), found);
}

/* NaN where there is no such number, which fmin passes over. */
static double number_after(const char *folder, const char *name, const char *label) {
    char *text = text_after(folder, name, label), *end = NULL;
    double number = strtod(text, &end);
    number = end > text && number >= 0 ? number : NAN;
    free(text);
    return number;
}

/* The least that `limit` gives for this process's control group and those above it. */
static double least_limit(const char *mount, const char *label, double (*limit)(const char *)) {
    char *group = text_after("/proc/self", "cgroup", label);
    char *folder = ls_format("%s%s/", mount, group);
    double least = INFINITY;
    for (char *slash; (slash = strrchr(folder + strlen(mount), '/'));) {
        *slash = '\0';
        least = fmin(least, limit(folder));
    }
    free(folder);
    free(group);
    return least;
}

static double memory_left_v2(const char *group) {
    return number_after(group, "memory.max", "") - number_after(group, "memory.stat", "anon ");
}

static double memory_left_v1(const char *group) {
    return number_after(group, "memory.limit_in_bytes", "") -
           number_after(group, "memory.stat", "total_rss ");
}

static double cores_v2(const char *group) {
    return number_after(group, "cpu.max", "") / number_after(group, "cpu.max", " ");
}

size_t ls_available_host_bytes(void) {
    double bytes = 1024 * number_after("/proc", "meminfo", "MemAvailable:");
    bytes = fmin(bytes, least_limit("/sys/fs/cgroup", "0::", memory_left_v2));
    bytes = fmin(bytes, least_limit("/sys/fs/cgroup/memory", ":memory:", memory_left_v1));
    return (size_t)fmin(fmax(bytes, 0), 0x1p62);
}

double ls_core_quota(void) {
    return least_limit("/sys/fs/cgroup", "0::", cores_v2);
}

pid_t ls_launcher(void) {
    if (!getenv("OMPI_COMM_WORLD_RANK"))
        return 0;
    /* mpirun makes each rank a process group, which wrapper scripts pass on. */
    char *folder = ls_format("/proc/%d", getpgrp());
    pid_t parent = (pid_t)fmax(0, number_after(folder, "status", "PPid:"));
    free(folder);
    return parent;
}

void ls_set_variable(const char *name, const char *value) {
    size_t count = 0, kept = 0;
    while (environ && environ[count])
        count++;
    /* Past its end, a list points to the one before, which thus stays reachable. */
    char **list = ls_alloc(count + 3, sizeof *list);
    list[kept++] = ls_format("%s=%s", name, value);
    for (size_t i = 0; i < count; i++)
        if (strncmp(environ[i], list[0], strlen(name) + 1) != 0)
            list[kept++] = environ[i];
    list[count + 2] = (char *)environ;
    __atomic_store_n(&environ, list, __ATOMIC_RELEASE);
}

char *ls_processor_name(void) {
    return text_after("/proc", "cpuinfo", "model name\t: ");
}

bool ls_random_bytes(void *bytes, size_t count, ls_error *error) {
    return getentropy(bytes, count) == 0 ||
           ls_fail(error, "the system gives no random numbers: %s", strerror(errno));
}
