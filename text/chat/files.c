/* Reads a checkpoint's chat templates and special tokens from the files that transformers uses. */
#include "text/chat/files.h"

#include <errno.h>

#include "base/fields.h"
#include "text/jinja/template.h"

/* Loads a file with a JSON object; a missing file counts as an empty object. Integers are read as
 * reals, because `model_max_length` is often 10^30. */
static json_t *load_optional_json(const char *folder, const char *name, ls_error *error) {
    if (!ls_file_exists(folder, name))
        return json_object();
    char *path = ls_format("%s/%s", folder, name);
    json_t *object = ls_load_json(path, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, error);
    free(path);
    return object;
}

/* Stores the file's text as `templates[key]`, if the file exists. */
static bool read_template_file(json_t *templates, const char *key, const char *folder,
                               const char *name, ls_error *error) {
    if (!ls_file_exists(folder, name))
        return true;
    char *path = ls_format("%s/%s", folder, name);
    /* Reading one byte past the limit lets the template parser refuse a file that is too long. */
    char *text = ls_alloc(LS_MAX_TEMPLATE_BYTES + 1, 1);
    FILE *file = fopen(path, "rbe");
    size_t bytes = file ? fread(text, 1, LS_MAX_TEMPLATE_BYTES + 1, file) : 0;
    bool ok = (file && !ferror(file)) || ls_fail(error, "%s: %s", path, strerror(errno));
    json_object_set_new(templates, key, json_stringn_nocheck(text, bytes));
    if (file)
        fclose(file);
    free(text);
    free(path);
    return ok;
}

/* Reads `chat_template` of tokenizer_config.json: one template, or a list of named ones. */
static bool read_configured_templates(json_t *templates, json_t *field, ls_error *error) {
    bool ok = ls_is_absent(field) || json_is_string(field) || json_is_array(field);
    if (json_is_string(field))
        json_object_set(templates, "default", field);
    for (size_t i = 0; ok && i < json_array_size(field); i++) {
        json_t *name = json_object_get(json_array_get(field, i), "name");
        json_t *text = json_object_get(json_array_get(field, i), "template");
        ok = json_is_string(name) && json_is_string(text);
        if (ok)
            json_object_set(templates, json_string_value(name), text);
    }
    return ok || ls_fail(error, "`chat_template` in tokenizer_config.json must be a string, or a "
                                "list of objects with `name` and `template`");
}

/* Copies into `tokens` the settings whose names end in "_token", or with `any_name` all of them.
 * A token is given as a string, or as an object with the string as its `content`. */
static void collect_special_tokens(json_t *tokens, json_t *settings, bool any_name) {
    const char *name;
    json_t *value;
    json_object_foreach (settings, name, value) {
        const char *suffix = strrchr(name, '_');
        json_t *text = json_is_object(value) ? json_object_get(value, "content") : value;
        if (json_is_string(text) && (any_name || (suffix && strcmp(suffix, "_token") == 0)))
            json_object_set(tokens, name, text);
    }
}

/* Template files take precedence over `chat_template` in tokenizer_config.json. */
bool ls_chat_files_read(ls_chat_files *files, const char *folder, ls_error *error) {
    *files = (ls_chat_files){json_object(), json_object()};
    json_t *config = load_optional_json(folder, "tokenizer_config.json", error);
    bool ok =
        config &&
        read_template_file(files->templates, "default", folder, "chat_template.jinja", error) &&
        read_template_file(files->templates, "tool_use", folder,
                           "additional_chat_templates/tool_use.jinja", error) &&
        (json_object_size(files->templates) ||
         read_configured_templates(files->templates, json_object_get(config, "chat_template"),
                                   error));
    /* In older checkpoints, special_tokens_map.json overrides the config. */
    if (ok && !json_object_get(config, "added_tokens_decoder")) {
        json_t *map = load_optional_json(folder, "special_tokens_map.json", error);
        ok = map && json_object_update(config, map) == 0;
        json_decref(map);
    }
    collect_special_tokens(files->special_tokens, config, /*any_name=*/false);
    collect_special_tokens(files->special_tokens, json_object_get(config, "extra_special_tokens"),
                           /*any_name=*/true);
    json_decref(config);
    return ok;
}

void ls_chat_files_free(ls_chat_files *files) {
    json_decref(files->templates);
    json_decref(files->special_tokens);
}
