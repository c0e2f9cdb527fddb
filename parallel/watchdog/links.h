/* The watchdog's links: a TCP connection from each rank to rank 0, separate from MPI. Unlike MPI, a
 * link works while the ranks are stuck in a collective, can be waited on without spinning, and
 * closes when a process dies. */
#ifndef LOCKSTEP_PARALLEL_WATCHDOG_LINKS_H
#define LOCKSTEP_PARALLEL_WATCHDOG_LINKS_H

#include "parallel/group/group.h"

/* Collective. Connects the ranks, and sets sockets[rank] for each rank that this one is linked to:
 * all others on rank 0, and only rank 0 elsewhere. The other entries become -1. No listening port
 * stays open. */
bool ls_link_ranks(ls_group *group, int *sockets, ls_error *error);

/* Sends or receives a small message. Returns false unless all of it is transferred within a second.
 */
bool ls_link_send(int socket, const void *message, size_t bytes);
bool ls_link_receive(int socket, void *message, size_t bytes);

/* Whether sent data is still unacknowledged by the other host. A stopped process's kernel still
 * acknowledges, so data that stays unacknowledged means that the host is unreachable. */
bool ls_link_is_unacknowledged(int socket);

#endif
