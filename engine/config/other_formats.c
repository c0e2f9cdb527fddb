#include "engine/config/other_formats.h"

#include <dirent.h>
#include <fnmatch.h>

#include "base/fields.h"

static bool has_gguf_file(const char *folder) {
    DIR *listing = opendir(folder);
    if (!listing)
        return false;
    bool found = false;
    for (const struct dirent *entry; !found && (entry = readdir(listing));)
        found = fnmatch("*.gguf", entry->d_name, FNM_CASEFOLD) == 0;
    closedir(listing);
    return found;
}

bool ls_check_no_adapter_or_gguf(const char *folder, ls_error *error) {
    if (ls_file_exists(folder, "adapter_config.json")) {
        json_t *adapter = ls_load_object(folder, "adapter_config.json", &(ls_error){0});
        const char *base = json_string_value(json_object_get(adapter, "base_model_name_or_path"));
        ls_error_set(error,
                     "%s is a LoRA adapter, not a whole model; merge it into its base model%s%s "
                     "first, with PEFT's merge_and_unload",
                     folder, base ? " " : "", base ? base : "");
        json_decref(adapter);
        return false;
    }
    return !has_gguf_file(folder) ||
           ls_fail(error,
                   "%s holds GGUF files, which Lockstep does not read; use the model's safetensors "
                   "checkpoint",
                   folder);
}
