#include "parallel/placement/gpu_presence.h"

#include <errno.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/host.h"
#include "base/numbers.h"
#include "base/process.h"

/* Whether the user or Slurm has left this process without GPUs on purpose. Any other value of
 * CUDA_VISIBLE_DEVICES that selects no GPU is a mistake. */
static bool gpus_are_withheld(void) {
    static const char *const no_gpus[] = {"", "-1", "none", "NoDevFiles" /* from older Slurms */};
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!visible)
        return getenv("SLURM_JOB_ID") && !getenv("SLURM_GPUS_ON_NODE");
    for (int i = 0; i < LS_COUNT(no_gpus); i++)
        if (strcasecmp(visible, no_gpus[i]) == 0)
            return true;
    return false;
}

/* Returns the first path that matches `pattern` and passes `test`, or NULL. Free the result. */
static char *find_path(const char *pattern, bool (*test)(const char *path)) {
    glob_t matches = {0};
    char *found = NULL;
    glob(pattern, 0, NULL, &matches);
    for (size_t i = 0; !found && i < matches.gl_pathc; i++)
        if (test(matches.gl_pathv[i]))
            found = ls_format("%s", matches.gl_pathv[i]);
    globfree(&matches);
    return found;
}

static bool exists(const char *path) {
    return access(path, F_OK) == 0;
}

/* A cgroup that withholds a device gives EPERM. Wrong permissions on the file give EACCES, and
 * those are a fault to report. */
static bool cgroup_allows(const char *device_file) {
    return access(device_file, R_OK | W_OK) == 0 || errno != EPERM;
}

/* Whether `prefix` follows `label` in the file folder/name. With an empty label, the file must
 * start with it. */
static bool value_starts_with(const char *folder, const char *name, const char *label,
                              const char *prefix) {
    char *value = ls_text_after(folder, name, label);
    bool starts = strncmp(value, prefix, strlen(prefix)) == 0;
    free(value);
    return starts;
}

/* Whether a PCI device is a display controller (class 0x03) of NVIDIA's (vendor 0x10de), and not
 * set aside for a virtual machine (by the vfio driver). `folder` is the device's in /sys. */
static bool is_nvidia_gpu(const char *folder) {
    return value_starts_with(folder, "vendor", "", "0x10de") &&
           value_starts_with(folder, "class", "", "0x03") &&
           !value_starts_with(folder, "uevent", "DRIVER=", "vfio");
}

/* The host's /dev is the kernel's devtmpfs. A container has a /dev of its own, with only the
 * devices that it was given, although it sees the host's whole PCI bus. */
static bool sees_all_device_files(void) {
    return value_starts_with("/proc/self", "mounts", " /dev ", "devtmpfs");
}

char *ls_find_present_gpu(void) {
    static const char device_files[] = "/dev/nvidia[0-9]*";
    if (gpus_are_withheld())
        return NULL;
    char *any_device_file = find_path(device_files, exists);
    bool has_device_files = any_device_file;
    free(any_device_file);
    if (has_device_files)
        return find_path(device_files, cgroup_allows);
    /* Without a working driver, a GPU has no device file. */
    return sees_all_device_files() ? find_path("/sys/bus/pci/devices/*", is_nvidia_gpu) : NULL;
}
