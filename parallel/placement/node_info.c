#include "parallel/placement/node_info.h"

#include <hwloc.h>
#include <mpi.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/host.h"
#include "base/numbers.h"
#include "base/process.h"

ls_node_info ls_read_node_info(void) {
    ls_node_info info = {0};
    char library[MPI_MAX_LIBRARY_VERSION_STRING];
    MPI_Get_library_version(library, &(int){0});
    snprintf(info.mpi, sizeof info.mpi, "%.*s", (int)strcspn(library, ",\n"), library);

    hwloc_topology_t topology;
    hwloc_topology_init(&topology);
    if (hwloc_topology_load(topology) == 0) {
        const char *version =
            hwloc_obj_get_info_by_name(hwloc_get_root_obj(topology), "hwlocVersion");
        snprintf(info.hwloc, sizeof info.hwloc, "%s", version ? version : HWLOC_VERSION);
    }
    hwloc_topology_destroy(topology);
    return info;
}

FILE *ls_divert_nccl_log(void) {
    const char *level = getenv("NCCL_DEBUG");
    if (level && (strcasecmp(level, "INFO") == 0 || strcasecmp(level, "TRACE") == 0))
        return NULL;
    FILE *log = fdopen(memfd_create("nccl-log", MFD_CLOEXEC), "r");
    if (!log)
        return NULL;
    char *path = ls_format("/proc/self/fd/%d", fileno(log));
    ls_setenv("NCCL_DEBUG", "INFO");
    ls_setenv("NCCL_DEBUG_SUBSYS", "INIT,P2P,SHM,NET");
    ls_setenv("NCCL_DEBUG_FILE", path);
    free(path);
    return log;
}

/* Adds the transport that a line of NCCL's log names, if it is new. Such lines end like these,
 * which give "P2P" and "NET/IB/GDRDMA":
 *
 *     Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read
 *
 *     Channel 01/0 : 7[7] -> 8[0] [send] via NET/IB/3/GDRDMA */
static void add_transport(ls_transports *found, const char *line) {
    const char *arrow = strstr(line, " -> ");
    const char *via = arrow ? strstr(arrow, " via ") : NULL;
    if (!via || found->count == LS_COUNT(found->names))
        return;
    const char *transport = via + strlen(" via ");
    size_t prefix = strncmp(transport, "NET/", strlen("NET/")) == 0 ? strlen("NET/") : 0;
    int length = (int)(prefix + strcspn(transport + prefix, "/\n"));
    char name[sizeof *found->names];
    snprintf(name, sizeof name, "%.*s%s", length, transport,
             strstr(transport, "/GDRDMA") ? "/GDRDMA" : "");
    for (int i = 0; i < found->count; i++)
        if (strcmp(found->names[i], name) == 0)
            return;
    memcpy(found->names[found->count++], name, sizeof name);
}

ls_transports ls_logged_transports(FILE *log) {
    ls_transports found = {0};
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, log) > 0)
        add_transport(&found, line);
    free(line);
    return found;
}
