/* A step's masks, which a replica's leader works out from its requests' constraints while the
 * forward pass runs. */
#ifndef LOCKSTEP_ENGINE_RUNTIME_MASKS_H
#define LOCKSTEP_ENGINE_RUNTIME_MASKS_H

#include "engine/schedule/scheduler.h"

/* The scheduler's view of the constraints, for drafting. */
extern const ls_constraint_hooks ls_request_constraint_hooks;

/* Before a step is scheduled: pauses the sequences whose masks have taken too long, resumes those
 * that have waited enough (mask_budget.h), and renews each grammar's budget of work. */
void ls_pause_slow_sequences(ls_engine *engine);
/* Gives a mask index to each sample of the staged step that needs one, and returns how many do. */
int ls_assign_masks(const ls_engine *engine, int fence, const ls_step_shape *shape);
/* Writes those masks, as [mask][ls_mask_words(vocabulary)]. All earlier steps must be committed. */
void ls_fill_masks(ls_engine *engine, int fence, const ls_step_shape *shape, uint32_t *masks);

#endif
