/* The schema compiler's error messages, budget and memory. */
#include "text/grammar/schema/compiler.h"

#include <stdio.h>
#include <stdlib.h>

enum { BYTES_PER_UNIT_OF_WORK = 16, MAX_PATH_BYTES = 400 };

static void append_pointer_step(ls_buffer *path, const char *key) {
    ls_append(path, ls_span_of("/"));
    for (; *key; key++)
        ls_append(path, *key == '~'   ? ls_span_of("~0")
                        : *key == '/' ? ls_span_of("~1")
                                      : (ls_span){key, 1});
}

/* Appends the JSON Pointer from `value` to `target`, or returns false if it is not in there. */
static bool append_path(ls_buffer *path, const json_t *value, const json_t *target) {
    if (value == target)
        return true;
    size_t start = path->bytes, index;
    const char *key;
    json_t *child;
    json_object_foreach ((json_t *)value, key, child) {
        append_pointer_step(path, key);
        if (append_path(path, child, target))
            return true;
        path->bytes = start;
    }
    json_array_foreach (value, index, child) {
        char number[24];
        snprintf(number, sizeof number, "%zu", index);
        append_pointer_step(path, number);
        if (append_path(path, child, target))
            return true;
        path->bytes = start;
    }
    return false;
}

void ls_schema_fail(ls_schema_compiler *compiler, ls_keyword keyword, const char *format, ...) {
    if (compiler->failed)
        return;
    compiler->failed = true;
    va_list arguments;
    va_start(arguments, format);
    char *problem = ls_vformat(format, arguments);
    va_end(arguments);
    if (keyword.schema) {
        ls_buffer path = {0};
        append_path(&path, compiler->root, keyword.schema);
        ls_span shown = ls_slice(ls_contents(&path), 0, LS_MIN(path.bytes, MAX_PATH_BYTES));
        ls_error_set(compiler->error, "the schema's \"%s\" at #%.*s%s %s", keyword.keyword,
                     (int)ls_utf8_valid_bytes(shown), shown.text,
                     shown.bytes < path.bytes ? "..." : "", problem);
        free(path.text);
    } else {
        ls_error_set(compiler->error, "the schema %s", problem);
    }
    free(problem);
    /* A long message may have been cut within a character. */
    char *message = compiler->error->message;
    message[ls_utf8_valid_bytes(ls_span_of(message))] = '\0';
}

void ls_schema_reject(ls_schema_compiler *compiler, const char *expected) {
    ls_schema_fail(compiler, compiler->keyword, "must be %s", expected);
}

bool ls_schema_spend(ls_schema_compiler *compiler, size_t work) {
    ls_error error;
    if (!compiler->failed && !ls_grammar_builder_spend(compiler->builder, work) &&
        !ls_grammar_builder_check(compiler->builder, &error))
        ls_schema_fail(compiler, compiler->keyword, "cannot be compiled: %s", error.message);
    return !compiler->failed && !compiler->proof_abandoned;
}

void *ls_schema_alloc(ls_schema_compiler *compiler, size_t count, size_t size) {
    ls_schema_spend(compiler, 2 + count * size / BYTES_PER_UNIT_OF_WORK);
    compiler->allocations = ls_reserve(compiler->allocations, &compiler->allocation_capacity,
                                       compiler->allocation_count + 1, sizeof(void *));
    return compiler->allocations[compiler->allocation_count++] = ls_alloc(count, size);
}

void *ls_schema_concatenate(ls_schema_compiler *compiler, const void *first, size_t first_count,
                            const void *second, size_t second_count, size_t size) {
    if (first_count + second_count == 0)
        return NULL;
    char *items = ls_schema_alloc(compiler, first_count + second_count, size);
    if (first_count)
        memcpy(items, first, first_count * size);
    if (second_count)
        memcpy(items + first_count * size, second, second_count * size);
    return items;
}
