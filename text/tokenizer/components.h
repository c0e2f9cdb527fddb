/* Reads the components of a tokenizer.json (its normalizers, pre-tokenizers, post-processors and
 * added tokens) and turns them into pipeline steps. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_COMPONENTS_H
#define LOCKSTEP_TEXT_TOKENIZER_COMPONENTS_H

#include "base/fields.h"
#include "text/tokenizer/pipeline.h"

/* Reads every section of the file except "decoder". The caller frees `pipeline` and `vocabulary`,
 * even after a failure. */
bool ls_read_pipeline(json_t *file, ls_pipeline *pipeline, ls_vocabulary *vocabulary,
                      ls_error *error);

/* Maps a component's "type" to the function that reads it. A table ends with a zeroed row. */
typedef struct {
    const char *type;
    bool (*read)(void *target, ls_fields *component);
} ls_component_reader;

/* Calls the reader that matches the component's type, passing `target` on. For a "Sequence", it
 * does so for each component in the list under `list_key`. An absent component is skipped. */
bool ls_read_components(json_t *component, const char *list_key, const ls_component_reader *readers,
                        void *target, ls_error *error);

#endif
