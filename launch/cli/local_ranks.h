/* Starts the ranks on this machine, for --tensor-parallel-size without a launcher.
 *
 * The process that the user has started becomes the "supervisor": it runs mpirun, and waits for it.
 * To the user, the job behaves like a single process. Rank 0 takes over the supervisor's open
 * files, including a terminal, and gets its signals. The arguments reach the ranks in the
 * environment, because mpirun would show API keys in its command line, and take words such as ":"
 * for its own. */
#ifndef LOCKSTEP_LAUNCH_CLI_LOCAL_RANKS_H
#define LOCKSTEP_LAUNCH_CLI_LOCAL_RANKS_H

#include "lockstep/error.h"

/* Returns a deep copy of main's arguments, which ends with NULL. */
char **copy_arguments(int count, char **arguments);
void free_arguments(char **arguments);

/* Runs this program with these arguments as a job of `ranks` ranks. Returns the job's exit status,
 * after printing the error if the job cannot be started. */
int supervise_ranks(int ranks, char **arguments);

/* Tells whether supervise_ranks has started this process. */
bool has_supervisor(void);
/* Replaces main's arguments by the supervisor's, and on rank 0 takes over its open files. Call it
 * before any file is opened. */
bool join_supervisor(int *count, char ***arguments, ls_error *error);

#endif
