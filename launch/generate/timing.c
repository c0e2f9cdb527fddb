#include "launch/generate/timing.h"

#include "launch/api/request_output.h"

reply_timing start_timing(void) {
    return (reply_timing){.start_s = ls_seconds()};
}

void time_event(reply_timing *self, const ls_event *event) {
    if (self->tokens++ == 0)
        self->first_token_s = ls_seconds();
    self->state = event->state;
}

bool check_not_broken(const reply_timing *self, ls_error *error) {
    return self->state != LS_BROKEN || ls_fail(error, NON_FINITE_LOGITS_MESSAGE);
}

void show_timing(const reply_timing *self, const ls_request *request, const char *ending) {
    double end_s = ls_seconds();
    if (request->beam_width > 1 || self->tokens < 2) /* all tokens came at once */
        fprintf(stderr, "Done     %zu prompt tokens and %zu new in %.0f ms%s\n",
                request->prompt_tokens, self->tokens, 1e3 * (end_s - self->start_s), ending);
    else
        fprintf(stderr, "Done     %zu prompt tokens in %.0f ms; %zu new at %.1f tokens/s%s\n",
                request->prompt_tokens, 1e3 * (self->first_token_s - self->start_s), self->tokens,
                (double)(self->tokens - 1) / (end_s - self->first_token_s), ending);
}
