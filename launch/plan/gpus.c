/* Rates and links are NVIDIA's published peak figures. Memory is what CUDA reports, which is less
 * than the nominal size and varies a little with the driver, so it is rounded down. */
#include "launch/plan/gpus.h"

#include <ctype.h>

#include "base/numbers.h"
#include "kernels/cuda/peer_mailbox.h"

static const gpu_model gpus[] = {
    /* name, other names, GiB, GB/s, TFLOP/s, link GB/s, NVLink */
    {"H100", "H100-SXM H100-SXM5 H100-80GB H100-80GB-HBM3", 79.1, 3350, 989, 450, true},
    {"H100-PCIe", "", 79.1, 2000, 756, 64, false},
    {"H100-NVL", "", 93.0, 3900, 835, 64, false},
    {"H200", "H200-SXM", 139.7, 4800, 989, 450, true},
    {"B200", "", 178.3, 7700, 2250, 900, true},
    {"A100-80GB", "A100 A100-80 A100-SXM4-80GB", 79.1, 2039, 312, 300, true},
    {"A100-40GB", "A100-40 A100-SXM4-40GB", 39.3, 1555, 312, 300, true},
    {"A100-80GB-PCIe", "A100-PCIe-80GB", 79.1, 1935, 312, 32, false},
    {"A100-40GB-PCIe", "A100-PCIe-40GB", 39.3, 1555, 312, 32, false},
    {"L40S", "", 44.3, 864, 362, 32, false},
    {"L4", "", 21.9, 300, 121, 32, false},
    {"A40", "", 44.3, 696, 149.7, 32, false},
    {"A10", "", 21.9, 600, 125, 32, false},
    {"RTX-PRO-6000", "RTX-PRO-6000-Blackwell", 94.9, 1792, 503.8, 64, false},
    {"RTX-6000-Ada", "RTX-6000-Ada-Generation", 47.3, 960, 364, 32, false},
    {"RTX-A6000", "A6000", 47.4, 768, 154.8, 32, false},
    {"RTX-5090", "5090", 31.3, 1792, 209.5, 64, false},
    {"RTX-4090", "4090", 23.5, 1008, 165.2, 32, false},
    {"RTX-3090", "3090", 23.5, 936, 71, 32, false},
};

/* CUDA's context and the mailbox for peer memory are allocated before the engine sizes itself. */
static const double context_gib = 0.6;
static const size_t default_device_bytes = 80000000000;

/* A small all-reduce on eight H100s, as published for NCCL and for TensorRT-LLM's through peer
 * memory. Between nodes, NCCL is assumed to take twice as long, over 400 Gb/s for each GPU. */
static const double nccl_latency_s = 16.7e-6, peer_latency_s = 3.6e-6, network_bytes_per_s = 50e9;

/* Compares `typed` with the first `length` bytes of `name`, by their letters and digits alone. */
static bool is_same_name(const char *typed, const char *name, size_t length) {
    for (const char *end = name + length;; typed++, name++) {
        typed += strspn(typed, " -_");
        name += name < end && *name == '-';
        if (name == end || tolower((unsigned char)*typed) != tolower((unsigned char)*name))
            return name == end && !*typed;
    }
}

static bool is_name_of(const gpu_model *gpu, const char *typed) {
    for (const char *other = gpu->other_names; *other; other += strspn(other, " ")) {
        size_t length = strcspn(other, " ");
        if (is_same_name(typed, other, length))
            return true;
        other += length;
    }
    return is_same_name(typed, gpu->name, strlen(gpu->name));
}

static const char *skip_word(const char *text, const char *word) {
    text += strspn(text, " -_");
    return strncasecmp(text, word, strlen(word)) == 0 ? text + strlen(word) : text;
}

const gpu_model *find_gpu(const char *name, ls_error *error) {
    if (!name)
        return &gpus[0];
    const char *typed = skip_word(skip_word(name, "NVIDIA"), "GeForce"); /* as nvidia-smi has it */
    for (int i = 0; i < LS_COUNT(gpus); i++)
        if (is_name_of(&gpus[i], typed))
            return &gpus[i];
    ls_error_set(error, "--gpu \"%.64s\" is unknown; give --device-memory, or one of %s", name,
                 gpus[0].name);
    for (int i = 1; i < LS_COUNT(gpus); i++)
        ls_error_set(error, "%s, %s", error->message, gpus[i].name);
    return NULL;
}

size_t free_device_bytes(const options *given, const gpu_model *gpu) {
    if (given->device_bytes)
        return given->device_bytes;
    return given->gpu ? (size_t)((gpu->memory_gib - context_gib) * 0x1p30) : default_device_bytes;
}

bool spans_nodes(const options *given, int ranks, int replica_ranks) {
    return ranks > given->node_gpus && given->node_gpus % replica_ranks != 0;
}

ls_hardware describe_hardware(const options *given, const gpu_model *gpu, int ranks,
                              const ls_summary *replica) {
    double link_bytes_per_s = gpu->link_gb_per_s * 1e9;
    ls_links links = {.latency_s = nccl_latency_s,
                      .sum_bytes_per_s = link_bytes_per_s,
                      .exchange_bytes_per_s = link_bytes_per_s};
    if (spans_nodes(given, ranks, replica->ranks)) {
        /* A sum's rings leave the node through all its adapters. In an exchange, each rank sends to
         * those on other nodes through its own. */
        links.latency_s *= 2;
        links.sum_bytes_per_s = LS_MIN(link_bytes_per_s, given->node_gpus * network_bytes_per_s);
        double remote_share = 1 - (double)given->node_gpus / replica->team_ranks;
        if (remote_share > 0)
            links.exchange_bytes_per_s =
                LS_MIN(link_bytes_per_s, network_bytes_per_s / remote_share);
    } else if (gpu->has_nvlink && replica->ranks <= LS_MAX_PEERS &&
               given->settings.all_reduce != LS_ALL_REDUCE_NCCL) {
        links.peer_latency_s = peer_latency_s;
    }
    if (given->link_microseconds > 0) {
        links.latency_s = 1e-6 * given->link_microseconds;
        links.peer_latency_s = 0;
    }
    if (given->link_bytes)
        links.sum_bytes_per_s = links.exchange_bytes_per_s = (double)given->link_bytes;
    return (ls_hardware){
        .peak_rates = {.bytes = gpu->memory_gb_per_s * 1e9, .flops = gpu->bf16_tflops * 1e12},
        .links = links};
}
