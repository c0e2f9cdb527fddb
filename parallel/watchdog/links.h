/* A TCP connection from each rank to rank 0, apart from MPI: it still works while the ranks are
 * stuck in a collective, it can be slept on, and it closes when a process dies. */
#ifndef LOCKSTEP_PARALLEL_WATCHDOG_LINKS_H
#define LOCKSTEP_PARALLEL_WATCHDOG_LINKS_H

#include "parallel/group/group.h"

/* Collective. Fills sockets[rank] for the ranks that this one is linked to, and the rest with -1.
 * No port stays open. */
bool ls_link_ranks(ls_group *group, int *sockets, ls_error *error);

/* All of a small message or nothing, within a second. */
bool ls_link_send(int socket, const void *message, size_t bytes);
bool ls_link_receive(int socket, void *message, size_t bytes);

/* Whether the other end's kernel has yet to acknowledge something. That of a stopped process does.
 */
bool ls_link_is_unacknowledged(int socket);

#endif
