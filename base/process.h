/* What Linux says about processes: above all, what this one may use of its host within the limits
 * of its container or batch job. */
#ifndef LOCKSTEP_BASE_PROCESS_H
#define LOCKSTEP_BASE_PROCESS_H

#include <stddef.h>
#include <sys/types.h>

#include "lockstep/error.h"

/* Memory that can be taken without swapping or being killed; the file cache counts as free. */
size_t ls_available_host_bytes(void);

/* The cores' worth of processor time that the control group allows; INFINITY without a limit. */
double ls_core_quota(void);

/* Empty if it is not known. Free the result. */
char *ls_processor_name(void);

/* The process that started this rank under mpirun; 0 without mpirun. */
pid_t ls_launcher(void);

/* setenv for a process that has threads: those that read the environment meanwhile see the old one
 * or the new one, and never freed memory. For one thread at a time, and for rare use. */
void ls_set_variable(const char *name, const char *value);

/* Up to 256 bytes that nobody can guess. */
bool ls_random_bytes(void *bytes, size_t count, ls_error *error);

#endif
