/* Makes sure that what rank 0 prints on standard output really reaches its file.
 *
 * Under mpirun, a rank's standard output is a pseudo-terminal. mpirun copies from there to its own
 * standard output, and if that fails, it drops the text and still exits with 0. So when mpirun runs
 * on rank 0's node, rank 0 writes to its pipe or device directly, or reads its regular file back.
 * Neither is possible with srun, with an mpirun on another node, or through a wrapper's pipe. */
#ifndef LOCKSTEP_LAUNCH_CLI_STANDARD_OUTPUT_H
#define LOCKSTEP_LAUNCH_CLI_STANDARD_OUTPUT_H

#include "lockstep/error.h"

/* Call it on rank 0, before anything is printed. From then on, writes to `stdout` fail if mpirun
 * has left earlier text unwritten for `timeout_s`, or for a second on a full disk. */
void watch_standard_output(double timeout_s);

/* Tells whether watch_standard_output has found a launcher whose writes it cannot check. */
bool is_standard_output_unchecked(void);

/* Flushes `stdout`, and waits for mpirun to write it. Fails if any of the output has been lost, or
 * if the command has failed already; its error is then kept, unless mpirun has lost output. */
bool finish_standard_output(bool command_ok, ls_error *error);

#endif
