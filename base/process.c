#include "base/process.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/host.h"

char *ls_text_after(const char *folder, const char *name, const char *label) {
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
    char *text = ls_text_after(folder, name, label), *end = NULL;
    double number = strtod(text, &end);
    number = end > text && number >= 0 ? number : NAN;
    free(text);
    return number;
}

/* Whether `word` is an item of a comma-separated list. */
static bool is_listed(const char *word, const char *list) {
    char *item = ls_format(",%s,", word), *items = ls_format(",%s,", list);
    bool listed = strstr(items, item);
    free(item);
    free(items);
    return listed;
}

/* Returns the path of this process's cgroup, or "" if it has none. `controller` names a hierarchy
 * of cgroup v1, or is "" for v2's. Free the result. */
static char *own_cgroup(const char *controller) {
    FILE *file = fopen("/proc/self/cgroup", "re");
    char line[4096];
    const char *found = NULL;
    while (file && !found && fgets(line, sizeof line, file)) { /* ID:CONTROLLERS:PATH */
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        if (rest && is_listed(controller, controllers))
            found = strsep(&rest, "\n");
    }
    if (file)
        fclose(file);
    return ls_format("%s", found ? found : "");
}

/* A mounted cgroup hierarchy. A container may see only its own part of one. */
typedef struct {
    char folder[1024];
    char root[1024]; /* the path of the cgroup that `folder` shows */
} cgroup_mount;

/* Returns whether a line of /proc/self/mountinfo is a mount of `controller`'s hierarchy, and if so
 * fills in `mount`. */
static bool parse_cgroup_mount(const char *line, const char *controller, cgroup_mount *mount) {
    const char *file_system = strstr(line, " - ");
    char type[16], options[256];
    if (!file_system || sscanf(file_system, " - %15s %*s %255s", type, options) != 2 ||
        sscanf(line, "%*s %*s %*s %1023s %1023s", mount->root, mount->folder) != 2)
        return false;
    return *controller ? strcmp(type, "cgroup") == 0 && is_listed(controller, options)
                       : strcmp(type, "cgroup2") == 0;
}

/* Reads a limit from a cgroup's folder. Returns NaN if the cgroup sets none. */
typedef double limit_reader(const char *folder);

/* Returns the smallest limit of `cgroup` and of those of its ancestors that `mount` shows. */
static double tightest_limit_in_mount(const cgroup_mount *mount, const char *cgroup,
                                      limit_reader *read_limit) {
    size_t root_length = strcmp(mount->root, "/") == 0 ? 0 : strlen(mount->root);
    bool below_root = strncmp(cgroup, mount->root, root_length) == 0 && cgroup[root_length] == '/';
    char *folder = ls_format("%s%s/", mount->folder, below_root ? cgroup + root_length : "");
    double least = INFINITY;
    for (char *slash; (slash = strrchr(folder + strlen(mount->folder), '/'));) {
        *slash = '\0';
        least = fmin(least, read_limit(folder));
    }
    free(folder);
    return least;
}

/* Returns the smallest limit of this process's cgroup and its ancestors, or INFINITY if there is
 * none. `controller` is as for own_cgroup. */
static double tightest_cgroup_limit(const char *controller, limit_reader *read_limit) {
    char *cgroup = own_cgroup(controller);
    FILE *mounts = fopen("/proc/self/mountinfo", "re");
    char line[4096];
    cgroup_mount mount;
    double least = INFINITY;
    while (mounts && fgets(line, sizeof line, mounts))
        if (parse_cgroup_mount(line, controller, &mount))
            least = fmin(least, tightest_limit_in_mount(&mount, cgroup, read_limit));
    if (mounts)
        fclose(mounts);
    free(cgroup);
    return least;
}

/* Returns a byte count from a cgroup's memory.stat, or 0 if it is missing. */
static double memory_in_use(const char *folder, const char *label) {
    return fmax(0, number_after(folder, "memory.stat", label));
}

/* These two return the bytes that a cgroup's limit leaves beyond its anonymous and shared memory,
 * which the kernel cannot reclaim. */
static double cgroup_v2_memory_left(const char *folder) {
    return number_after(folder, "memory.max", "") - memory_in_use(folder, "anon ") -
           memory_in_use(folder, "shmem ");
}

static double cgroup_v1_memory_left(const char *folder) {
    /* The hierarchical limit also covers the ancestors that a container cannot see. */
    double limit = fmin(number_after(folder, "memory.limit_in_bytes", ""),
                        number_after(folder, "memory.stat", "hierarchical_memory_limit "));
    return limit - memory_in_use(folder, "total_rss ") - memory_in_use(folder, "total_shmem ");
}

/* These two return a cgroup's CPU quota in cores. cpu.max holds "QUOTA PERIOD". */
static double cgroup_v2_cores(const char *folder) {
    return number_after(folder, "cpu.max", "") / number_after(folder, "cpu.max", " ");
}

static double cgroup_v1_cores(const char *folder) {
    return number_after(folder, "cpu.cfs_quota_us", "") /
           number_after(folder, "cpu.cfs_period_us", "");
}

size_t ls_available_host_bytes(void) {
    double bytes = 1024 * number_after("/proc", "meminfo", "MemAvailable:");
    bytes = fmin(bytes, tightest_cgroup_limit("", cgroup_v2_memory_left));
    bytes = fmin(bytes, tightest_cgroup_limit("memory", cgroup_v1_memory_left));
    return (size_t)fmin(fmax(bytes, 0), 0x1p62);
}

double ls_core_quota(void) {
    return fmin(tightest_cgroup_limit("", cgroup_v2_cores),
                tightest_cgroup_limit("cpu", cgroup_v1_cores));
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

bool ls_launcher_has_died(pid_t launcher) {
    pid_t parent = launcher ? ls_launcher_pid() : 0; /* an orphan gets another parent */
    return parent && parent != launcher;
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
    return ls_text_after("/proc", "cpuinfo", "model name\t: ");
}

bool ls_random_bytes(void *bytes, size_t count, ls_error *error) {
    return getentropy(bytes, count) == 0 ||
           ls_fail(error, "cannot get random bytes from the system: %s", strerror(errno));
}
