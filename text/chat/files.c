/* Reads a checkpoint's chat templates and special tokens from the files that transformers and vLLM
 * use. `templates` maps a template's name to its source. */
#include "text/chat/files.h"

#include "base/fields.h"
#include "base/numbers.h"
#include "text/jinja/template.h"
#include "text/tokenizer/config.h"

/* Stores a template unless there already is one of that name. An editor's byte-order mark is
 * dropped, also where it was saved into a JSON string; the model was not trained on it. */
static void add_template(json_t *templates, const char *name, ls_span source) {
    source = ls_skip_byte_order_mark(source);
    if (!json_object_get(templates, name))
        json_object_set_new(templates, name, json_stringn_nocheck(source.text, source.bytes));
}

static bool read_template_file(json_t *templates, const char *name, const char *path,
                               ls_error *error) {
    ls_buffer text = {0};
    /* Reading past the limit lets the template parser refuse a file that is too long. */
    bool ok = ls_read_text_file(path, 2 * (size_t)LS_MAX_TEMPLATE_BYTES, &text, error);
    add_template(templates, name, ls_contents(&text));
    free(text.text);
    return ok;
}

/* Reads the templates that have files of their own. */
static bool read_template_files(json_t *templates, const char *folder, ls_error *error) {
    static const struct {
        const char *name, *file;
    } files[] = {{"default", "additional_chat_templates/default.jinja"},
                 {"default", "chat_template.jinja"},
                 {"tool_use", "additional_chat_templates/tool_use.jinja"}};
    bool ok = true;
    for (int i = 0; ok && i < LS_COUNT(files); i++) {
        if (!ls_file_exists(folder, files[i].file))
            continue;
        char *path = ls_format("%s/%s", folder, files[i].file);
        ok = read_template_file(templates, files[i].name, path, error);
        free(path);
    }
    return ok;
}

/* Reads the `chat_template` field of a JSON file: one template, an object of templates by name, or
 * a list of objects with a name and a template. */
static bool read_template_field(json_t *templates, const json_t *file, const char *file_name,
                                ls_error *error) {
    json_t *field = json_object_get(file, "chat_template"), *source;
    bool ok = !json_is_number(field) && !json_is_boolean(field);
    if (json_is_string(field))
        add_template(templates, "default", ls_string_span(field));
    const char *name;
    json_object_foreach (field, name, source) {
        ok = ok && json_is_string(source);
        add_template(templates, name, ls_string_span(source));
    }
    for (size_t i = 0; ok && i < json_array_size(field); i++) {
        name = json_string_value(json_object_get(json_array_get(field, i), "name"));
        source = json_object_get(json_array_get(field, i), "template");
        ok = name && json_is_string(source);
        if (ok)
            add_template(templates, name, ls_string_span(source));
    }
    return ok || ls_fail(error,
                         "`chat_template` in %s must be a string, an object of strings, or a list "
                         "of objects with `name` and `template`",
                         file_name);
}

static bool has_default(const json_t *templates) {
    return json_object_get(templates, "default") != NULL;
}

/* A multimodal checkpoint may have its template only in the files of its processor. */
static bool read_processor_templates(json_t *templates, const char *folder, ls_error *error) {
    static const char *const names[] = {"processor_config.json", "chat_template.json"};
    bool ok = true;
    for (int i = 0; ok && i < LS_COUNT(names) && !has_default(templates); i++) {
        json_t *file = ls_load_optional_json(folder, names[i], error);
        ok = file && read_template_field(templates, file, names[i], error);
        json_decref(file);
    }
    return ok;
}

/* Each place is read only if those before it had no default template. */
bool ls_chat_files_read(ls_chat_files *files, const char *folder, const char *template_path,
                        ls_error *error) {
    json_t *config = ls_load_tokenizer_config(folder, error), *templates = json_object();
    *files = (ls_chat_files){templates, ls_named_special_tokens(config)};
    bool ok = config &&
              (template_path ? read_template_file(templates, "default", template_path, error)
                             : read_template_files(templates, folder, error)) &&
              (has_default(templates) ||
               read_template_field(templates, config, "tokenizer_config.json", error)) &&
              read_processor_templates(templates, folder, error);
    json_decref(config);
    return ok;
}

void ls_chat_files_free(ls_chat_files *files) {
    json_decref(files->templates);
    json_decref(files->special_tokens);
}
