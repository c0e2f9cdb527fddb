/* Turns the ranks' records into findings, each with a fix. It is a pure function of the records. */
#include <stdlib.h>

#include "base/host.h"
#include "launch/doctor/doctor.h"

/* A rule checks one rank's record, and may compare it with all the records in `ranks`. `find`
 * returns a description of the problem, which the caller frees, or NULL if there is none. */
typedef struct {
    const char *name;
    bool fails; /* a finding is a failure, and not just a warning */
    char *(*find)(const json_t *rank, const json_t *ranks);
    const char *fix;
} rule;

json_t *text_value(const char *text) {
    json_t *value = json_string(text);
    if (value)
        return value;
    char *plain = ls_format("%s", text);
    for (char *letter = plain; *letter; letter++)
        *letter = *letter & 0x80 ? '?' : *letter;
    value = json_string(plain);
    free(plain);
    return value;
}

static char *failed_start(const json_t *rank, const json_t *ranks) {
    (void)ranks;
    return *text_at(rank, "error") ? ls_format("%s", text_at(rank, "error")) : NULL;
}

static char *unused_gpus(const json_t *rank, const json_t *ranks) {
    (void)ranks;
    const char *reason = text_at(rank, "gpus_unused_because");
    return *reason ? ls_format("There are GPUs, but the job runs on the CPU: %s", reason) : NULL;
}

/* Describes the failures in a record's "kernels" or "collectives" object, if it has any. */
static char *wrong_results(const json_t *results) {
    const json_t *failures = json_object_get(results, "failures");
    const json_t *first = json_array_get(failures, 0);
    if (json_array_size(failures) > 1)
        return ls_format("%zu checks fail, first %s: %s", json_array_size(failures),
                         text_at(first, "check"), text_at(first, "case"));
    return first ? ls_format("The check %s fails: %s", text_at(first, "check"),
                             text_at(first, "case"))
                 : NULL;
}

static char *wrong_kernels(const json_t *rank, const json_t *ranks) {
    (void)ranks;
    return wrong_results(json_object_get(rank, "kernels"));
}

static char *wrong_collectives(const json_t *rank, const json_t *ranks) {
    (void)ranks;
    return wrong_results(json_object_get(rank, "collectives"));
}

static char *other_versions(const json_t *rank, const json_t *ranks) {
    const json_t *on_rank_0 = json_object_get(json_array_get(ranks, 0), "versions");
    const char *name = NULL;
    json_t *version = NULL;
    char *found = NULL;
    json_object_foreach (json_object_get(rank, "versions"), name, version) {
        if (!*text_at(on_rank_0, name) || json_equal(version, json_object_get(on_rank_0, name)))
            continue;
        char *before = found;
        found = ls_format("%s%s%s is %s here and %s on rank 0", before ? before : "",
                          before ? "; " : "Versions differ: ", name, json_string_value(version),
                          text_at(on_rank_0, name));
        free(before);
    }
    return found;
}

/* Whether the array rank[key] contains the string `item`. */
static bool array_contains(const json_t *rank, const char *key, const char *item) {
    size_t i = 0;
    const json_t *each = NULL;
    json_array_foreach (json_object_get(rank, key), i, each) {
        if (strcmp(json_string_value(each), item) == 0)
            return true;
    }
    return false;
}

static char *finding_if(bool holds, const char *text) {
    return holds ? ls_format("%s", text) : NULL;
}

static char *no_peer_access(const json_t *rank, const json_t *ranks) {
    (void)ranks;
    return finding_if(
        array_contains(rank, "peer_access", "no"),
        "Some GPUs of a node cannot reach each other's memory, so their sums go through "
        "the host's");
}

static char *hidden_peers(const json_t *rank, const json_t *ranks) {
    (void)ranks;
    return finding_if(
        array_contains(rank, "peer_access", "hidden"),
        "Ranks do not see the GPUs of their node's other ranks, so NCCL may fail or go "
        "through the host's memory");
}

static char *shared_gpu(const json_t *rank, const json_t *ranks) {
    (void)ranks;
    return finding_if(json_is_true(json_object_get(rank, "share_gpu")),
                      "With --share-gpu NCCL uses loopback sockets, so the links between GPUs are "
                      "untested");
}

static char *socket_fallback(const json_t *rank, const json_t *ranks) {
    (void)ranks;
    return finding_if(array_contains(rank, "nccl_transports", "NET/Socket") &&
                          !json_is_true(json_object_get(rank, "share_gpu")),
                      "NCCL fell back to TCP sockets, which slows each of a layer's two sums");
}

static char *unknown_transports(const json_t *rank, const json_t *ranks) {
    (void)ranks;
    const json_t *transports = json_object_get(rank, "nccl_transports");
    return finding_if(transports && json_array_size(transports) == 0,
                      "NCCL's log did not tell whether it fell back to sockets");
}

static char *other_device(const json_t *rank, const json_t *ranks) {
    const char *own = text_at(rank, "device");
    const char *on_rank_0 = text_at(json_array_get(ranks, 0), "device");
    return strcmp(own, on_rank_0) != 0
               ? ls_format("The device is \"%s\" here and \"%s\" on rank 0", own, on_rank_0)
               : NULL;
}

/* Flags a rank that is much slower than at least half of the ranks. One unusually fast rank
 * therefore does not make all the others look slow. */
static char *slow_memory(const json_t *rank, const json_t *ranks) {
    const double slow_fraction = 0.7;
    double own = number_at(rank, "memory_bytes_per_s");
    size_t i = 0, faster = 0;
    const json_t *peer = NULL;
    json_array_foreach (ranks, i, peer) {
        faster += own < slow_fraction * number_at(peer, "memory_bytes_per_s");
    }
    return 2 * faster >= json_array_size(ranks)
               ? ls_format("Memory is read at %.3g GB/s, less than %.0f%% of what half the ranks "
                           "reach, and every step waits for the slowest",
                           own / 1e9, 100 * slow_fraction)
               : NULL;
}

static const rule rules[] = {
    {"start", true, failed_start,
     "Remove that cause and run doctor again; no kernel or collective has been checked."},
    {"unused_gpus", true, unused_gpus,
     "Make nvidia-smi list the GPUs in this job on every node (--gpus-per-node with Slurm, --gpus "
     "with Docker, CUDA_VISIBLE_DEVICES), and build with a CUDA toolkit that the driver supports. "
     "If the CPU is meant, say --device cpu."},
    {"kernels", true, wrong_kernels,
     "Do not trust this rank's answers. If other devices of its kind pass, take this one out of "
     "service (for a GPU, see nvidia-smi -q -d ECC). If all fail, the build is at fault: report it "
     "with the output of doctor --json."},
    {"collectives", true, wrong_collectives,
     "Do not trust these ranks together. On GPUs, run doctor with NCCL_P2P_DISABLE=1, then with "
     "NCCL_NET_GDR_LEVEL=LOC; if either passes, turn off PCI ACS or boot with iommu=pt. On CPUs, "
     "try another MPI transport, as with --mca pml ob1."},
    {"versions", false, other_versions,
     "Install the same software on all nodes, and pass PATH and LD_LIBRARY_PATH on with mpirun "
     "-x."},
    {"devices", false, other_device,
     "Ranks get equal shares, so give them equal devices; on CPUs, a rank count that divides the "
     "cores, or --threads."},
    {"peer_access", false, no_peer_access,
     "Choose GPUs that nvidia-smi topo -p2p r shows as OK, with CUDA_VISIBLE_DEVICES. NVSwitch "
     "needs nvidia-fabricmanager to run; most GeForce cards have no peer access."},
    {"hidden_peers", false, hidden_peers,
     "Show every rank all of its node's GPUs: one CUDA_VISIBLE_DEVICES for all, or Slurm's "
     "--gpus-per-node with --gpu-bind=none in the place of --gpus-per-task."},
    {"shared_gpu", false, shared_gpu, "Run doctor without --share-gpu, with a GPU for each rank."},
    {"sockets", false, socket_fallback,
     "Between nodes, make ibv_devinfo show an active port in the job (rdma-core, /dev/infiniband) "
     "or install the network's NCCL plugin. Unset NCCL_IB_DISABLE, NCCL_NET, NCCL_P2P_DISABLE and "
     "NCCL_SHM_DISABLE. With only Ethernet, keep a model on one node."},
    {"transports", false, unknown_transports,
     "Run doctor without NCCL_DEBUG, or with NCCL_DEBUG=INFO look for \"via NET/Socket\"."},
    {"slow_memory", false, slow_memory,
     "Look for other processes on its cores or GPU, for throttling (nvidia-smi -q -d PERFORMANCE), "
     "and in the map for cores that it shares."},
};

/* Adds `rank` to the finding that has this text, and creates the finding if it is new. */
static void add_finding(json_t *findings, const rule *matched, const char *text, size_t rank) {
    json_t *finding = NULL;
    for (size_t i = 0; !finding && i < json_array_size(findings); i++)
        if (strcmp(text_at(json_array_get(findings, i), "text"), text) == 0)
            finding = json_array_get(findings, i);
    if (!finding) {
        finding = json_pack("{ss ss s[] so ss}", "name", matched->name, "severity",
                            matched->fails ? "failure" : "warning", "ranks", "text",
                            text_value(text), "fix", matched->fix);
        json_array_append_new(findings, finding);
    }
    json_array_append_new(json_object_get(finding, "ranks"), json_integer((json_int_t)rank));
}

json_t *build_doctor_report(json_t *records) {
    json_t *findings = json_array();
    bool failed = false;
    for (const rule *each = rules; each < rules + LS_COUNT(rules); each++) {
        for (size_t rank = 0; rank < json_array_size(records); rank++) {
            char *text = each->find(json_array_get(records, rank), records);
            if (text)
                add_finding(findings, each, text, rank);
            failed |= text && each->fails;
            free(text);
        }
    }
    const char *verdict = "healthy";
    if (failed)
        verdict = "failed";
    else if (json_array_size(findings) > 0)
        verdict = "warnings";
    return json_pack("{ss so sO}", "verdict", verdict, "findings", findings, "ranks", records);
}
