/* Queries about this process and its host on Linux, mainly the memory and CPU time that its
 * container or batch job (its cgroup) allows. */
#ifndef LOCKSTEP_BASE_PROCESS_H
#define LOCKSTEP_BASE_PROCESS_H

#include <stddef.h>
#include <sys/types.h>

#include "lockstep/error.h"

/* Finds the first line of the file folder/name that contains `label`, and returns the rest of that
 * line, or "" if there is no such line or file. It is meant for /proc and /sys. Free the result. */
char *ls_text_after(const char *folder, const char *name, const char *label);

/* Returns how much more memory this process can use without swapping or being killed. The file
 * cache counts as free. */
size_t ls_available_host_bytes(void);

/* Returns the cgroup's CPU quota in cores, or INFINITY if there is none. */
double ls_core_quota(void);

/* Returns the CPU's model name, or "" if it is unknown. Free the result. */
char *ls_processor_name(void);

/* Returns the id of the mpirun process that started this rank, or 0 if mpirun did not start it. */
pid_t ls_launcher_pid(void);
/* Tells whether `launcher`, an earlier result of ls_launcher_pid, has died since. */
bool ls_launcher_has_died(pid_t launcher);

/* Like setenv, but safe while other threads read the environment: they see the old or the new one,
 * never freed memory. Only one thread may call it at a time. Each call keeps a copy of the list of
 * variables forever, so call it rarely. */
void ls_setenv(const char *name, const char *value);

/* Fills `bytes` with cryptographically secure random bytes. `count` is at most 256. */
bool ls_random_bytes(void *bytes, size_t count, ls_error *error);

#endif
