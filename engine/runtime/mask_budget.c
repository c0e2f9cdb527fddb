#include "engine/runtime/mask_budget.h"

#include <math.h>
#include <stdlib.h>

static int compare_due(const void *left, const void *right) {
    double a = (*(ls_mask_debt *const *)left)->due, b = (*(ls_mask_debt *const *)right)->due;
    return (a > b) - (a < b);
}

void ls_repay_mask_debts(ls_mask_debt **debts, size_t count, double *granted) {
    double budget = LS_MASK_SECONDS_PER_STEP;
    *granted += budget;
    qsort((void *)debts, count, sizeof(ls_mask_debt *), compare_due);
    for (size_t i = 0; i < count; i++) {
        double payment = fmin(debts[i]->seconds, budget);
        debts[i]->seconds -= payment;
        budget -= payment;
    }
}
