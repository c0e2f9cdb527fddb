#include "tests/unit/machine.h"

#include <stdio.h>
#include <stdlib.h>

#include "tests/support/suite.h"

enum { SOCKETS = 2, SWITCHES = 4 };

ls_bus_id machine_gpu(int gpu) {
    ls_bus_id id;
    snprintf(id.text, sizeof id.text, "0000:%02X:00.0", 0x0a + 0x10 * gpu);
    return id;
}

/* Writes the opening tag of an object that spans `cores` cores from `first`. It has only hardware
 * thread `thread` of each, or all of them if that is -1. */
static void open_part(FILE *xml, machine shape, const char *type, int index, int first, int cores,
                      int thread) {
    unsigned long long run = (1ULL << cores) - 1, node_cores = MACHINE_CORES / shape.numa_nodes;
    unsigned long long low = thread == 1 ? 0 : run << first;
    unsigned long long high = thread == 0 || shape.core_threads == 1 ? 0 : run << first;
    unsigned nodes = 0;
    for (int core = first; core < first + cores; core++)
        nodes |= 1U << core / node_cores;
    fprintf(xml, "<object type=\"%s\" os_index=\"%d\"", type, index);
    for (int i = 0; i < 2; i++)
        fprintf(xml, " %scpuset=\"0x%08llx,0x%08llx\" %snodeset=\"0x%08x\"", i ? "complete_" : "",
                high, low, i ? "complete_" : "", nodes);
    fputs(">\n", xml);
}

static void write_card(FILE *xml, int bus, const char *name, hwloc_obj_osdev_type_t type) {
    fprintf(xml,
            "<object type=\"PCIDev\" pci_busid=\"0000:%02x:00.0\" "
            "pci_type=\"0200 [15b3:1021] [0000:0000] 00\">\n"
            "<object type=\"OSDev\" name=\"%s\" osdev_type=\"%d\"/>\n</object>\n",
            bus, name, type);
}

/* Writes a PCIe switch with its two GPUs and its network cards. */
static void write_switch(FILE *xml, machine shape, int index) {
    int bus = 0x20 * index;
    fprintf(xml,
            "<object type=\"Bridge\" bridge_type=\"0-1\" depth=\"0\" "
            "bridge_pci=\"0000:[%02x-%02x]\">\n",
            bus, bus + 0x1f);
    for (int gpu = 2 * index; gpu < 2 * index + 2; gpu++)
        fprintf(xml,
                "<object type=\"PCIDev\" pci_busid=\"%s\" "
                "pci_type=\"0302 [10de:2330] [0000:0000] a1\"/>\n",
                machine_gpu(gpu).text);
    char name[32];
    snprintf(name, sizeof name, "mlx5_%d", index);
    if (index == 0)
        write_card(xml, bus + 0x1b, "eth0", HWLOC_OBJ_OSDEV_NETWORK);
    if (shape.rdma)
        write_card(xml, bus + 0x1c, name, HWLOC_OBJ_OSDEV_OPENFABRICS);
    fputs("</object>\n", xml);
}

static void write_numa_node(FILE *xml, machine shape, int node) {
    int cores = MACHINE_CORES / shape.numa_nodes, switches = SWITCHES / shape.numa_nodes;
    bool grouped = shape.numa_nodes > SOCKETS;
    if (grouped)
        open_part(xml, shape, "Group", node, node * cores, cores, -1);
    open_part(xml, shape, "NUMANode", node, node * cores, cores, -1);
    fputs("</object>\n", xml);
    for (int core = node * cores; core < (node + 1) * cores; core++) {
        open_part(xml, shape, "Core", core, core, 1, -1);
        for (int thread = 0; thread < shape.core_threads; thread++) {
            open_part(xml, shape, "PU", core + thread * MACHINE_CORES, core, 1, thread);
            fputs("</object>\n", xml);
        }
        fputs("</object>\n", xml);
    }
    for (int i = 0; i < switches; i++)
        write_switch(xml, shape, node * switches + i);
    fputs(grouped ? "</object>\n" : "", xml);
}

hwloc_topology_t load_machine(machine shape) {
    char *text = NULL;
    size_t bytes = 0;
    FILE *xml = open_memstream(&text, &bytes);
    fputs("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<topology version=\"2.0\">\n", xml);
    open_part(xml, shape, "Machine", 0, 0, MACHINE_CORES, -1);
    int cores = MACHINE_CORES / SOCKETS, nodes = shape.numa_nodes / SOCKETS;
    for (int socket = 0; socket < SOCKETS; socket++) {
        open_part(xml, shape, "Package", socket, socket * cores, cores, -1);
        for (int i = 0; i < nodes; i++)
            write_numa_node(xml, shape, socket * nodes + i);
        fputs("</object>\n", xml);
    }
    fputs("</object>\n</topology>\n", xml);
    fclose(xml);

    setenv("HWLOC_PLUGINS_PATH", "", 1); /* they leak, and none is needed */
    hwloc_topology_t topology;
    hwloc_topology_init(&topology);
    hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
    bool loaded = hwloc_topology_set_xmlbuffer(topology, text, (int)bytes + 1) == 0 &&
                  hwloc_topology_load(topology) == 0;
    free(text);
    if (!CHECK(loaded, "hwloc refuses the XML"))
        exit(EXIT_FAILURE);
    return topology;
}
