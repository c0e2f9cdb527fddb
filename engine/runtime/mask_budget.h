/* Keeps slow masks from slowing down other sequences. The time that a sequence's masks take is its
 * debt. Each step repays a fixed budget of all debts, and a sequence sits out until it owes
 * nothing. Usually the budget covers everything, and nobody sits out.
 *
 * Debts are repaid in the order of weighted fair queueing: by the time at which they arose plus
 * their size. So a small one goes before a large one, but not for ever. */
#ifndef LOCKSTEP_ENGINE_RUNTIME_MASK_BUDGET_H
#define LOCKSTEP_ENGINE_RUNTIME_MASK_BUDGET_H

#include <stddef.h>

#define LS_MASK_SECONDS_PER_STEP 0.02

typedef struct {
    double seconds;
    double due; /* in budget that will have been granted by then */
} ls_mask_debt;

/* Returns the debt for masks that took `seconds`. `granted` is the budget of all steps so far. */
static inline ls_mask_debt ls_new_mask_debt(double seconds, double granted) {
    return (ls_mask_debt){.seconds = seconds, .due = granted + seconds};
}

/* Repays one step's budget, and adds that to *granted. It reorders the list. */
void ls_repay_mask_debts(ls_mask_debt **debts, size_t count, double *granted);

#endif
