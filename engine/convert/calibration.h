/* Chooses the calibration tokens, whose activations the `aligned` method fits the new weights to.
 */
#ifndef LOCKSTEP_ENGINE_CONVERT_CALIBRATION_H
#define LOCKSTEP_ENGINE_CONVERT_CALIBRATION_H

#include "engine/config/config.h"
#include "engine/convert/convert.h"

/* The tokens form consecutive sequences of `sequence_tokens` each. */
typedef struct {
    int32_t *tokens; /* the caller frees it, also after a failure */
    int count, sequence_tokens;
    const char *source; /* where the tokens came from, for the user */
} ls_calibration;

/* Takes evenly spaced sequences from the user's text or, without one, from the built-in text.
 * `folder` is the model's, for its tokenizer. */
bool ls_choose_calibration(const ls_conversion *request, const char *folder,
                           const ls_config *config, ls_calibration *result, ls_error *error);

#endif
