/* The emulated node: its GPUs, and their limits on a kernel launch.
 * LOCKSTEP_EMULATED_GPU=ARCHITECTURE,SMS selects the GPU model. With EMULATED_ONLY_GPU=N a
 * process sees only GPU N, as device 0. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include <map>
#include <string>

#include "tests/emulator/emulator.h"

namespace emulator {

constexpr int GPUS = 16;
constexpr int RESERVED_SHARED_BYTES = 1024, DEFAULT_SHARED_BYTES = 48 << 10;

static thread_local int selected_gpu;
static std::map<const void *, int> granted_shared_bytes;

static void print_message(const char *format, va_list arguments) {
    char message[1024];
    vsnprintf(message, sizeof message, format, arguments);
    fprintf(stderr, "emulator: %s\n", message);
}

cudaError_t refuse(cudaError_t status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_message(format, arguments);
    va_end(arguments);
    return status;
}

void fault(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_message(format, arguments);
    va_end(arguments);
    abort();
}

static FILE *open_trace() {
    const char *folder = getenv("EMULATED_TRACE"), *rank = getenv("OMPI_COMM_WORLD_RANK");
    return folder ? fopen((std::string(folder) + "/" + (rank ? rank : "0")).c_str(), "w") : nullptr;
}

void trace(const char *format, ...) {
    static FILE *const file = open_trace();
    if (!file)
        return;
    va_list arguments;
    va_start(arguments, format);
    vfprintf(file, format, arguments);
    va_end(arguments);
    fputc('\n', file);
}

/* The GPU model that the environment asks for, with its architecture's real amount of shared
 * memory. */
static gpu_model chosen_model() {
    const char *choice = getenv("LOCKSTEP_EMULATED_GPU");
    int architecture = 90, sm_count = 3;
    if (choice && (sscanf(choice, "%d,%d", &architecture, &sm_count) != 2 || sm_count < 1))
        fault("LOCKSTEP_EMULATED_GPU must be an architecture and a number of SMs, such as 80,4");
    int sm_kib = 100;
    if (architecture == 80)
        sm_kib = 164;
    else if (architecture == 90 || architecture == 100)
        sm_kib = 228;
    return {architecture, sm_count, sm_kib << 10, (sm_kib << 10) - RESERVED_SHARED_BYTES};
}

const gpu_model &gpu() {
    static const gpu_model model = chosen_model();
    return model;
}

static int visible_gpus() {
    return getenv("EMULATED_ONLY_GPU") ? 1 : GPUS;
}

/* The node's number for the GPU that this process sees as device `ordinal`. */
static int physical_index(int ordinal) {
    const char *only = getenv("EMULATED_ONLY_GPU");
    return only ? (int)strtol(only, nullptr, 10) : ordinal;
}

/* An ID that is the same in every process that uses this GPU, and differs between hosts. */
static size_t gpu_id(int ordinal) {
    static const size_t host_hash = [] {
        char host[256] = "";
        gethostname(host, sizeof host - 1);
        return std::hash<std::string>()(host);
    }();
    return host_hash + physical_index(ordinal);
}

size_t current_gpu() {
    return gpu_id(selected_gpu);
}

cudaError_t check_argument(const void *argument, size_t bytes) {
    for (size_t offset = 0; offset + sizeof(uintptr_t) <= bytes; offset += sizeof(uintptr_t)) {
        uintptr_t word;
        memcpy(&word, (const char *)argument + offset, sizeof word);
        if (points_to_pageable(word))
            return refuse(cudaErrorInvalidValue,
                          "byte %zu of a kernel's argument points to pageable memory", offset);
    }
    return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t *config, const void *kernel,
                   std::function<void()> thread) {
    dim3 blocks = config->gridDim, threads = config->blockDim;
    if (!blocks.x || !blocks.y || !blocks.z || blocks.x > INT32_MAX || blocks.y > 65535 ||
        blocks.z > 65535 || !threads.x || threads.x > 1024)
        return refuse(cudaErrorInvalidConfiguration,
                      "no GPU runs %u x %u x %u blocks of %u threads", blocks.x, blocks.y, blocks.z,
                      threads.x);
    if (threads.x % 32 || threads.y != 1 || threads.z != 1)
        fault("only one-dimensional blocks of whole warps are emulated");
    /* A kernel gets CUDA's default 48 KiB unless cudaFuncSetAttribute has allowed it more. */
    int granted = granted_shared_bytes.emplace(kernel, DEFAULT_SHARED_BYTES).first->second;
    if (config->dynamicSmemBytes > (size_t)granted)
        return refuse(cudaErrorInvalidValue,
                      "a kernel takes %zu bytes of shared memory, but may take only %d",
                      config->dynamicSmemBytes, granted);

    bool dependent = false;
    for (unsigned i = 0; i < config->numAttrs; i++) {
        if (config->attrs[i].id != cudaLaunchAttributeProgrammaticStreamSerialization)
            fault("launch attribute %d is not emulated", config->attrs[i].id);
        dependent = config->attrs[i].val.programmaticStreamSerializationAllowed;
    }
    if (dependent && gpu().architecture < 90)
        return refuse(cudaErrorNotSupported, "dependent launch needs sm_90");
    grid launched = {blocks, threads, config->dynamicSmemBytes, dependent, std::move(thread)};
    return submit(config->stream,
                  {COMPUTATION, nullptr, std::make_shared<grid>(std::move(launched))});
}

} // namespace emulator

using namespace emulator;

/* Fault injection: EMULATED_DRIVER is the newest CUDA version that the driver supports, such as
 * 11080 for 11.8, or 0 for no driver. */
cudaError_t cudaDriverGetVersion(int *version) {
    const char *driver = getenv("EMULATED_DRIVER");
    *version = driver ? (int)strtol(driver, nullptr, 10) : CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver / 1000 < CUDART_VERSION / 1000)
        return cudaErrorInsufficientDriver;
    *count = visible_gpus();
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int ordinal) {
    if (ordinal < 0 || ordinal >= visible_gpus())
        return cudaErrorInvalidDevice;
    selected_gpu = ordinal;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *ordinal) {
    *ordinal = selected_gpu;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int ordinal) {
    *properties = {};
    snprintf(properties->name, sizeof properties->name, "Emulated sm_%d", gpu().architecture);
    size_t id = gpu_id(ordinal);
    memcpy(properties->uuid.bytes, &id, sizeof id);
    properties->major = gpu().architecture / 10;
    properties->minor = gpu().architecture % 10;
    properties->multiProcessorCount = gpu().sm_count;
    properties->sharedMemPerMultiprocessor = gpu().sm_shared_bytes;
    properties->sharedMemPerBlockOptin = gpu().block_shared_bytes;
    properties->reservedSharedMemPerBlock = RESERVED_SHARED_BYTES;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *id, int bytes, int ordinal) {
    snprintf(id, bytes, "0000:%02X:00.0", 0x0a + 0x10 * physical_index(ordinal));
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *able, int ordinal, int peer) {
    *able = ordinal != peer && !getenv("EMULATED_NO_PEER_ACCESS");
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
    *attributes = {};
    attributes->ptxVersion = attributes->binaryVersion = gpu().architecture;
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute attribute, int value) {
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize)
        return cudaSuccess;
    if (value > gpu().block_shared_bytes)
        return refuse(cudaErrorInvalidValue, "sm_%d has no %d bytes of shared memory for a block",
                      gpu().architecture, value);
    granted_shared_bytes[kernel] = value;
    return cudaSuccess;
}

cudaError_t cudaGetLastError() {
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t status) {
    if (status == cudaErrorMemoryAllocation)
        return "out of memory";
    if (status == cudaErrorInvalidDevice)
        return "invalid device ordinal";
    return "the emulator refused it";
}
