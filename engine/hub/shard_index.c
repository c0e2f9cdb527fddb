#include "engine/hub/shard_index.h"

#include <stdlib.h>
#include <string.h>

#include "base/fields.h"
#include "base/host.h"

/* Fills `index` with the distinct file names in `weight_map`, which maps each tensor to its file.
 * `folder` is only for error messages. */
static bool list_files(const char *folder, json_t *weight_map, ls_shard_index *index,
                       ls_error *error) {
    if (json_object_size(weight_map) == 0)
        return ls_fail(error, "%s/%s has no valid weight_map", folder, LS_SHARD_INDEX_FILE);
    index->files = ls_alloc(json_object_size(weight_map), sizeof *index->files);
    json_t *listed = json_object(), *value = NULL;
    const char *tensor = NULL;
    bool ok = true;
    json_object_foreach (weight_map, tensor, value) {
        const char *file = json_is_string(value) ? json_string_value(value) : "";
        if (!*file || strchr(file, '/')) {
            ok =
                ls_fail(error, "%s/%s puts the tensor %s in \"%s\", which is not a plain file name",
                        folder, LS_SHARD_INDEX_FILE, tensor, file);
            break;
        }
        if (json_object_get(listed, file))
            continue;
        json_object_set_new(listed, file, json_true());
        index->files[index->count++] = ls_format("%s", file);
    }
    json_decref(listed);
    return ok;
}

bool ls_shard_index_read(const char *folder, ls_shard_index *index, ls_error *error) {
    *index = (ls_shard_index){0};
    json_t *object = ls_load_object(folder, LS_SHARD_INDEX_FILE, error);
    bool ok = object && list_files(folder, json_object_get(object, "weight_map"), index, error);
    json_decref(object);
    return ok;
}

void ls_shard_index_free(ls_shard_index *index) {
    for (size_t i = 0; i < index->count; i++)
        free(index->files[i]);
    free((void *)index->files);
}
