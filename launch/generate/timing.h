/* Times the reply to a single prompt, for `generate --prompt` and `chat`. */
#ifndef LOCKSTEP_LAUNCH_GENERATE_TIMING_H
#define LOCKSTEP_LAUNCH_GENERATE_TIMING_H

#include "lockstep/lockstep.h"

typedef struct {
    double start_s, first_token_s;
    size_t tokens;
    ls_state state; /* of the latest event */
} reply_timing;

/* Call it just before the request is submitted. */
reply_timing start_timing(void);
void time_event(reply_timing *self, const ls_event *event);
/* Fails if the reply has ended because the model's logits were not finite. */
bool check_not_broken(const reply_timing *self, ls_error *error);
/* Prints the numbers of tokens and the speed on standard error, followed by `ending`. */
void show_timing(const reply_timing *self, const ls_request *request, const char *ending);

#endif
