/* Which cores and which device a rank works on. */
#ifndef LOCKSTEP_PARALLEL_PLACEMENT_PLACEMENT_H
#define LOCKSTEP_PARALLEL_PLACEMENT_PLACEMENT_H

#include "lockstep/lockstep.h"
#include "parallel/collectives/collectives.h"

/* Where a rank sits on its node. What is not known is empty. */
typedef struct {
    int gpu; /* among those that the rank sees; -1 on the CPU */
    ls_bus_id bus_id;
    char cpus[128], numa_nodes[32]; /* as Linux numbers them: "0-15,64-79" */
    char network_card[32];          /* "mlx5_0"; only after ls_find_network_card */
} ls_affinity;

typedef struct {
    ls_affinity affinity;
    ls_device *device;
    ls_collectives *collectives; /* NULL for a single rank */
    bool on_gpu;
    int sharers;     /* ranks that draw on this device's memory, this one included */
    ls_error reason; /* for the kind of device */
} ls_placement;

/* Collective. Opens the same kind of device on every rank, and the collectives between them,
 * which it tries out. */
bool ls_place_rank(ls_group *group, const ls_settings *settings, ls_placement *placement,
                   ls_error *error);
/* Accepts a half-built or zeroed placement. */
void ls_placement_close(ls_placement *placement);

/* Searches the node's buses, which is slow, for the card nearest to the seat. */
void ls_find_network_card(ls_affinity *affinity);

#endif
