/* Turns the components that a tokenizer.json names into the steps of a pipeline. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_COMPONENTS_H
#define LOCKSTEP_TEXT_TOKENIZER_COMPONENTS_H

#include "text/tokenizer/pipeline.h"

/* Reads all of the file but its decoder. The caller frees both results, also after a failure. */
bool ls_read_pipeline(json_t *file, ls_pipeline *pipeline, ls_vocabulary *vocabulary,
                      ls_error *error);

#endif
