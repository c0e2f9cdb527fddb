#include "base/process.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/host.h"

/* Finds the first line of folder/name that contains `label`, and returns the rest of that line, or
 * "" if there is no such line. Free the result. */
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

/* Returns the number that follows the first `label` in the file folder/name. Returns NaN if it is
 * missing or negative, so that the callers' fmin ignores it. */
static double number_after(const char *folder, const char *name, const char *label) {
    char *text = text_after(folder, name, label), *end = NULL;
    double number = strtod(text, &end);
    number = end > text && number >= 0 ? number : NAN;
    free(text);
    return number;
}

/* Returns the smallest `limit(folder)` over this process's cgroup and its ancestors. `label`
 * selects the hierarchy's line in /proc/self/cgroup, and `mount` is where that hierarchy is
 * mounted. */
static double tightest_cgroup_limit(const char *mount, const char *label,
                                    double (*limit)(const char *)) {
    char *cgroup = text_after("/proc/self", "cgroup", label);
    char *folder = ls_format("%s%s/", mount, cgroup);
    double least = INFINITY;
    for (char *slash; (slash = strrchr(folder + strlen(mount), '/'));) {
        *slash = '\0';
        least = fmin(least, limit(folder));
    }
    free(folder);
    free(cgroup);
    return least;
}

/* Returns the bytes that a cgroup's limit leaves beyond its anonymous memory, or NaN if it has no
 * limit. `cgroup` is its folder. */
static double cgroup_v2_memory_left(const char *cgroup) {
    return number_after(cgroup, "memory.max", "") - number_after(cgroup, "memory.stat", "anon ");
}

/* Returns the bytes that a cgroup's limit leaves beyond its resident memory, or NaN if that is
 * unknown. `cgroup` is its folder. */
static double cgroup_v1_memory_left(const char *cgroup) {
    return number_after(cgroup, "memory.limit_in_bytes", "") -
           number_after(cgroup, "memory.stat", "total_rss ");
}

/* Returns a cgroup's CPU quota in cores, or NaN if it has none. cpu.max holds "QUOTA PERIOD". */
static double cgroup_v2_cores(const char *cgroup) {
    return number_after(cgroup, "cpu.max", "") / number_after(cgroup, "cpu.max", " ");
}

size_t ls_available_host_bytes(void) {
    double bytes = 1024 * number_after("/proc", "meminfo", "MemAvailable:");
    bytes = fmin(bytes, tightest_cgroup_limit("/sys/fs/cgroup", "0::", cgroup_v2_memory_left));
    bytes = fmin(bytes,
                 tightest_cgroup_limit("/sys/fs/cgroup/memory", ":memory:", cgroup_v1_memory_left));
    return (size_t)fmin(fmax(bytes, 0), 0x1p62);
}

double ls_core_quota(void) {
    return tightest_cgroup_limit("/sys/fs/cgroup", "0::", cgroup_v2_cores);
}

pid_t ls_launcher_pid(void) {
    if (!getenv("OMPI_COMM_WORLD_RANK"))
        return 0;
    /* mpirun starts each rank as the leader of a new process group. Wrapper scripts pass the group
     * on, so the leader's parent is mpirun even when this process's parent is not. */
    char *folder = ls_format("/proc/%d", getpgrp());
    pid_t parent = (pid_t)fmax(0, number_after(folder, "status", "PPid:"));
    free(folder);
    return parent;
}

void ls_setenv(const char *name, const char *value) {
    size_t count = 0, kept = 0;
    while (environ && environ[count])
        count++;
    /* The new list holds the new entry, the old entries, the terminating NULL, and after that a
     * pointer to the old list. The old list cannot be freed, and this keeps it reachable. */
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
           ls_fail(error, "cannot get random bytes from the system: %s", strerror(errno));
}
