#include "text/tokenizer/fields.h"

#include <errno.h>
static size_t read_block(void *block, size_t bytes, void *file) {
    return fread(block, 1, bytes, file);
}

/* json_load_file would take a lock for every byte in a process that has threads. */
json_t *ls_parse_file(const char *path, size_t flags, ls_error *error) {
    FILE *file = fopen(path, "rbe");
    json_error_t complaint;
    json_t *root = file ? json_load_callback(read_block, file, flags, &complaint) : NULL;
    if (!root && (!file || ferror(file)))
        ls_error_set(error, "%s", strerror(errno));
    else if (!root)
        ls_error_set(error, "bad JSON in line %d: %s", complaint.line, complaint.text);
    if (file)
        fclose(file);
    return root;
}

bool ls_unpack(json_t *object, ls_error *error, const char *format, ...) {
    json_error_t complaint;
    va_list arguments;
    va_start(arguments, format);
    int status = json_vunpack_ex(object, &complaint, 0, format, arguments);
    va_end(arguments);
    return status == 0 || ls_fail(error, "%s", complaint.text);
}

bool ls_read_components(json_t *component, const char *members, const ls_component *kinds,
                        void *target, ls_error *error) {
    const char *type;
    if (ls_is_absent(component))
        return true;
    if (!ls_unpack(component, error, "{s:s}", "type", &type))
        return false;
    if (strcmp(type, "Sequence") == 0) {
        json_t *list = json_object_get(component, members);
        if (!json_is_array(list))
            return ls_fail(error, "a Sequence has no list of %s", members);
        for (size_t i = 0; i < json_array_size(list); i++)
            if (!ls_read_components(json_array_get(list, i), members, kinds, target, error))
                return false;
        return true;
    }
    for (; kinds->type; kinds++)
        if (strcmp(type, kinds->type) == 0)
            return kinds->read(target, component, error) || ls_fail_in(type, error);
    return ls_fail(error, "%s is not supported", type);
}
