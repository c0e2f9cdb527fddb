/* Subschemas, their negations and conjunctions, and their expansion on demand. */
#include <search.h>

#include "text/grammar/schema/compiler.h"

enum { MAX_DEPTH = 200, MAX_PROOF_DEPTH = 8 };

static int compare_subschemas(const void *first, const void *second) {
    const ls_subschema *a = first, *b = second;
    if (a->kind != b->kind)
        return a->kind < b->kind ? -1 : 1;
    if (a->json != b->json)
        return (uintptr_t)a->json < (uintptr_t)b->json ? -1 : 1;
    if (a->part_count != b->part_count)
        return a->part_count < b->part_count ? -1 : 1;
    return a->part_count ? memcmp(a->parts, b->parts, a->part_count * sizeof(ls_subschema *)) : 0;
}

static ls_subschema *intern(ls_schema_compiler *compiler, ls_subschema wanted) {
    ls_schema_spend(compiler, 4);
    ls_subschema **found = tfind(&wanted, &compiler->subschemas, compare_subschemas);
    if (found)
        return *found;
    wanted.origin = compiler->keyword;
    ls_subschema *subschema = LS_SCHEMA_COPY(compiler, &wanted);
    tsearch(subschema, &compiler->subschemas, compare_subschemas);
    return subschema;
}

ls_subschema *ls_subschema_of(ls_schema_compiler *compiler, const json_t *json) {
    if (json_object_size(json))
        return intern(compiler, (ls_subschema){.kind = LS_KEYWORDS, .json = json});
    if (json && !json_is_object(json) && !json_is_boolean(json))
        ls_schema_fail(compiler, compiler->keyword,
                       "has something other than an object or a boolean where a schema belongs");
    return json_is_false(json) ? compiler->nothing : compiler->anything;
}

ls_subschema *ls_constant(ls_schema_compiler *compiler, const json_t *value) {
    return intern(compiler, (ls_subschema){.kind = LS_CONSTANT, .json = value});
}

ls_subschema *ls_not(ls_schema_compiler *compiler, ls_subschema *subschema) {
    if (subschema == compiler->anything)
        return compiler->nothing;
    if (subschema == compiler->nothing)
        return compiler->anything;
    if (subschema->kind == LS_NEGATION)
        return subschema->parts[0];
    ls_subschema **parts = ls_schema_alloc(compiler, 1, sizeof(ls_subschema *));
    parts[0] = subschema;
    return intern(compiler, (ls_subschema){.kind = LS_NEGATION, .parts = parts, .part_count = 1});
}

static bool negates(const ls_subschema *first, const ls_subschema *second) {
    return first->kind == LS_NEGATION && first->parts[0] == second;
}

/* Conjunctions are flat and have no part twice, so a recursive schema has finitely many. */
ls_subschema *ls_both(ls_schema_compiler *compiler, ls_subschema *first, ls_subschema *second) {
    if (first == second || first == compiler->nothing || second == compiler->anything)
        return first;
    if (second == compiler->nothing || first == compiler->anything)
        return second;
    bool first_is_list = first->kind == LS_CONJUNCTION;
    bool second_is_list = second->kind == LS_CONJUNCTION;
    size_t first_count = first_is_list ? first->part_count : 1;
    size_t second_count = second_is_list ? second->part_count : 1;
    if (!ls_schema_spend(compiler, first_count * second_count / 8))
        return compiler->nothing;
    ls_subschema **parts = ls_schema_concatenate(
        compiler, first_is_list ? first->parts : &first, first_count,
        second_is_list ? second->parts : &second, second_count, sizeof(ls_subschema *));
    size_t count = first_count;
    for (size_t j = first_count; j < first_count + second_count; j++) {
        bool is_new = true;
        for (size_t i = 0; i < first_count; i++) {
            if (negates(parts[i], parts[j]) || negates(parts[j], parts[i]))
                return compiler->nothing;
            is_new &= parts[i] != parts[j];
        }
        if (is_new)
            parts[count++] = parts[j];
    }
    return intern(compiler,
                  (ls_subschema){.kind = LS_CONJUNCTION, .parts = parts, .part_count = count});
}

static ls_value_set *values_of(ls_schema_compiler *compiler, const ls_subschema *subschema) {
    switch (subschema->kind) {
    case LS_KEYWORDS:
        return ls_read_schema(compiler, subschema->json);
    case LS_CONSTANT:
        return ls_constant_values(compiler, subschema->json);
    case LS_NEGATION:
        return ls_subtract(compiler, compiler->all_values,
                           ls_expand(compiler, subschema->parts[0]));
    default:
        return ls_intersect_all(compiler, subschema->parts, subschema->part_count);
    }
}

ls_value_set *ls_expand(ls_schema_compiler *compiler, ls_subschema *subschema) {
    if (subschema->values)
        return subschema->values;
    if (subschema->is_expanding || compiler->depth == MAX_DEPTH) {
        if (compiler->proof_depth)
            compiler->proof_abandoned = true;
        else if (subschema->is_expanding)
            ls_schema_fail(compiler, compiler->keyword,
                           "leads back to itself with no array or object in between");
        else
            ls_schema_fail(compiler, compiler->keyword,
                           "is reached through more than %d references and combinations",
                           MAX_DEPTH);
    }
    if (!ls_schema_spend(compiler, 8))
        return compiler->no_values;
    ls_keyword outer = compiler->keyword;
    compiler->keyword = subschema->origin;
    subschema->is_expanding = true;
    compiler->depth++;
    ls_value_set *values = values_of(compiler, subschema);
    compiler->depth--;
    subschema->is_expanding = false;
    compiler->keyword = outer;
    if (!ls_schema_spend(compiler, 0))
        return compiler->no_values;
    return subschema->values = values;
}

bool ls_is_empty(ls_schema_compiler *compiler, ls_subschema *subschema) {
    if (subschema->values)
        return ls_has_no_values(subschema->values);
    /* People seldom write an empty schema. It is their combinations that are worth a proof. */
    if (subschema->kind == LS_KEYWORDS || subschema->kind == LS_CONSTANT)
        return false;
    /* The expansion that asks is abandoned too, so that it gets its answer another time. */
    if (compiler->proof_depth == MAX_PROOF_DEPTH)
        compiler->proof_abandoned = true;
    if (compiler->proof_abandoned)
        return false;
    compiler->proof_depth++;
    bool empty = ls_has_no_values(ls_expand(compiler, subschema)) && !compiler->proof_abandoned;
    compiler->proof_depth--;
    compiler->proof_abandoned = false;
    return empty;
}
