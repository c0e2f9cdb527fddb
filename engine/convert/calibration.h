/* The tokens on which the method aligned watches a model. */
#ifndef LOCKSTEP_ENGINE_CONVERT_CALIBRATION_H
#define LOCKSTEP_ENGINE_CONVERT_CALIBRATION_H

#include "engine/config/config.h"
#include "engine/convert/convert.h"

/* Windows of one length, each a sequence of its own. */
typedef struct {
    int32_t *tokens; /* to free, also after a failure */
    int count, window_tokens;
    const char *source; /* in words */
} ls_calibration;

/* Windows from all over the conversion's text, or else a built-in one. */
bool ls_choose_calibration(const ls_conversion *asked, const char *folder, const ls_config *config,
                           ls_calibration *result, ls_error *error);

#endif
