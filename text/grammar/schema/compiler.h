/* The parts of the schema compiler, which works in two stages.
 *
 * First, a subschema is expanded into the set of values that it allows. A set has a regular
 * language for each scalar type, and a list of shapes for arrays and objects. Sets can be united,
 * intersected and subtracted exactly, and all keywords come down to those operations. A shape
 * refers to the subschemas of its members without expanding them, and so recursion ends.
 *
 * Second, writer.h turns sets into rules, in some notation.
 *
 * The first failure is kept. After it, every call returns quickly with an empty result. */
#ifndef LOCKSTEP_TEXT_GRAMMAR_SCHEMA_COMPILER_H
#define LOCKSTEP_TEXT_GRAMMAR_SCHEMA_COMPILER_H

#include "base/fields.h"
#include "base/numbers.h"
#include "text/grammar/builder.h"

typedef struct ls_subschema ls_subschema;

/* A keyword of the document, for error messages. */
typedef struct {
    const json_t *schema;
    const char *keyword;
} ls_keyword;

typedef struct {
    ls_span name;
    ls_subschema *value;
    bool required;
    bool declared; /* under "properties", which gives it its place in the order */
} ls_property;

/* A condition on the members whose names match `names`, or on the items from `first_index` on. */
typedef struct {
    ls_rule names;
    int first_index;
    ls_subschema *value;
    ls_keyword origin;
} ls_condition;

/* The arrays, or the objects, that meet all of these constraints. */
typedef struct {
    bool is_object;
    int least, most; /* items or members */
    /* Some item or member must meet each of these, as with "contains". */
    ls_condition *witnesses;
    size_t witness_count;

    /* For arrays. */
    ls_subschema **prefix, *rest;
    size_t prefix_count;
    ls_keyword unique_items; /* zero if items may repeat */

    /* For objects. The properties are in the order in which they are written. Every member that is
     * not among them must meet each of `others` that its name matches. */
    ls_property *properties, **by_name;
    ls_condition *others;
    size_t property_count, other_count;
    ls_keyword min_properties;
    /* A required property that is a constant string. It tells most branches of a oneOf apart. */
    ls_span tag_name;
    const json_t *tag;
    /* The names that unevaluatedProperties leaves alone. After anyOf there may be more. */
    ls_rule evaluated;
    bool may_evaluate_more;
} ls_shape;

typedef struct {
    const ls_shape **items;
    size_t count, capacity;
} ls_shapes;

enum { LS_NULLS, LS_BOOLEANS, LS_NUMBERS, LS_STRINGS, LS_SCALAR_TYPES };

typedef struct {
    /* The texts of each type's values, or LS_RULE_NOTHING if it has none. Numbers are decimals
     * without an exponent, and strings have neither quotes nor escapes. */
    ls_rule scalars[LS_SCALAR_TYPES];
    ls_shapes shapes;
    const json_t *listed; /* if set, an "enum" that has all of the values, and maybe more */
    /* The writer's progress with the shapes, and then their rule. */
    enum { LS_UNWRITTEN, LS_BEING_WRITTEN, LS_WRITTEN } progress;
    ls_rule written;
} ls_value_set;

/* Equal subschemas are one object, so each is expanded once. */
struct ls_subschema {
    enum { LS_KEYWORDS, LS_CONSTANT, LS_NEGATION, LS_CONJUNCTION } kind;
    const json_t *json;   /* the keywords, or the constant */
    ls_subschema **parts; /* what is negated, or all that must hold */
    size_t part_count;
    ls_keyword origin;
    ls_value_set *values; /* NULL until it is expanded */
    bool is_expanding;
};

typedef struct {
    ls_grammar_builder *builder;
    ls_error *error;
    bool failed;
    ls_keyword keyword; /* the one being read */
    void **allocations;
    size_t allocation_count, allocation_capacity;

    const json_t *root;
    json_t *targets;         /* maps the URI of each $id and $anchor to its schema */
    json_t *base_uris;       /* maps the address of each schema with a $ref to its base URI */
    bool ref_hides_siblings; /* as it does up to draft 7 */
    bool tracks_evaluated;   /* because the document has unevaluatedProperties */

    void *subschemas; /* a tsearch tree */
    ls_subschema *anything, *nothing;
    ls_value_set *all_values, *no_values;
    ls_shape any_array, any_object;
    ls_rule any_text, integers;
    int constant_digits;   /* the most that any numeric constant has */
    bool excludes_numbers; /* some set may lack a number, and yet have those right next to it */

    int depth, proof_depth; /* of nested calls to ls_expand and to ls_is_empty */
    /* An attempt of ls_is_empty has met a cycle or gone too deep. Its results are discarded. */
    bool proof_abandoned;
} ls_schema_compiler;

/* compiler.c: errors, the budget and memory. */

/* Fails with "the schema's KEYWORD at PATH ", followed by the formatted text. */
void ls_schema_fail(ls_schema_compiler *compiler, ls_keyword keyword, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Fails because the value of the keyword being read is not what is `expected`. */
void ls_schema_reject(ls_schema_compiler *compiler, const char *expected);
/* Counts work against the builder's limit. Returns whether to go on. */
bool ls_schema_spend(ls_schema_compiler *compiler, size_t work);
/* Returns zeroed memory, which counts as work and is freed with the compiler. */
void *ls_schema_alloc(ls_schema_compiler *compiler, size_t count, size_t size)
    __attribute__((returns_nonnull));
/* Returns the first array followed by the second, in such memory. */
void *ls_schema_concatenate(ls_schema_compiler *compiler, const void *first, size_t first_count,
                            const void *second, size_t second_count, size_t size);
#define LS_SCHEMA_COPY(compiler, pointer)                                                          \
    ls_schema_concatenate(compiler, pointer, 1, NULL, 0, sizeof *(pointer))

/* references.c */

/* Finds the document's draft and identifiers, and checks its nesting. */
void ls_index_document(ls_schema_compiler *compiler);
/* Returns what the schema's $ref refers to, or fails and returns NULL. */
const json_t *ls_resolve_ref(ls_schema_compiler *compiler, const json_t *schema);

/* subschemas.c */

/* Fails unless `json` is an object or a boolean. NULL allows anything. */
ls_subschema *ls_subschema_of(ls_schema_compiler *compiler, const json_t *json);
ls_subschema *ls_constant(ls_schema_compiler *compiler, const json_t *value);
ls_subschema *ls_not(ls_schema_compiler *compiler, ls_subschema *subschema);
ls_subschema *ls_both(ls_schema_compiler *compiler, ls_subschema *first, ls_subschema *second);
ls_value_set *ls_expand(ls_schema_compiler *compiler, ls_subschema *subschema);
/* Returns true only if it can prove that the subschema allows no value. */
bool ls_is_empty(ls_schema_compiler *compiler, ls_subschema *subschema);

/* keywords.c and applicators.c */

/* Returns the value of a keyword, or NULL if it is absent or null. Errors will now name it. */
json_t *ls_read_keyword(ls_schema_compiler *compiler, const json_t *schema, const char *keyword);
ls_rule ls_read_pattern(ls_schema_compiler *compiler, ls_span pattern, ls_regex_mode mode);
ls_value_set *ls_constant_values(ls_schema_compiler *compiler, const json_t *value);
/* Returns the objects that have all of the properties which a JSON array names. */
ls_shape *ls_read_required(ls_schema_compiler *compiler, const json_t *names);
/* Returns what a schema allows, leaving out the keywords that apply subschemas to the same value.
 * Its properties are marked as declared if `declare` is set. */
ls_value_set *ls_read_assertions(ls_schema_compiler *compiler, const json_t *schema, bool declare);
ls_value_set *ls_read_schema(ls_schema_compiler *compiler, const json_t *schema);

/* sets.c. No operation changes its operands, and any may return one of them. */

/* These return LS_RULE_NOTHING whenever no text is left. */
ls_rule ls_common_texts(ls_schema_compiler *compiler, ls_rule first, ls_rule second);
ls_rule ls_texts_except(ls_schema_compiler *compiler, ls_rule first, ls_rule second);
/* Ignores a NULL shape. */
void ls_add_shape(ls_schema_compiler *compiler, ls_shapes *shapes, const ls_shape *shape);
bool ls_has_no_values(const ls_value_set *set);
/* Returns a set with the shape, and with all values of other types. */
ls_value_set *ls_values_with_shape(ls_schema_compiler *compiler, const ls_shape *shape);
ls_value_set *ls_unite(ls_schema_compiler *compiler, ls_value_set *const *sets, size_t count);
/* The first set's properties come before the second's. */
ls_value_set *ls_intersect(ls_schema_compiler *compiler, ls_value_set *first, ls_value_set *second);
ls_value_set *ls_intersect_all(ls_schema_compiler *compiler, ls_subschema *const *parts,
                               size_t count);
ls_value_set *ls_subtract(ls_schema_compiler *compiler, ls_value_set *first, ls_value_set *second);
/* Returns the values that are in exactly one of the sets. */
ls_value_set *ls_exactly_one(ls_schema_compiler *compiler, ls_value_set *const *sets, size_t count);

/* shapes.c */

ls_subschema *ls_item_subschema(const ls_shape *array, size_t index);
/* Gives an object these properties, which must have different names. */
void ls_set_properties(ls_schema_compiler *compiler, ls_shape *object, ls_property *properties,
                       size_t count);
ls_shape *ls_object_with(ls_schema_compiler *compiler, ls_property property);
ls_shape *ls_object_with_others(ls_schema_compiler *compiler, ls_condition others);
/* Returns the names that are not among the object's properties. */
ls_rule ls_other_names(ls_schema_compiler *compiler, const ls_shape *object);
/* Returns what the object's `others` ask of a member with this name. */
ls_subschema *ls_other_value(ls_schema_compiler *compiler, const ls_shape *object, ls_span name);
/* Returns NULL if it can prove that no value has both shapes. */
const ls_shape *ls_intersect_shapes(ls_schema_compiler *compiler, const ls_shape *first,
                                    const ls_shape *second);
/* Adds shapes for the values that have the first shape but not the second. */
void ls_subtract_shape(ls_schema_compiler *compiler, const ls_shape *first, const ls_shape *second,
                       ls_shapes *result);

/* numbers.c. A rule that restricts numbers may match other texts too, so intersect it with them. */

ls_rule ls_all_numbers(ls_grammar_builder *builder);
ls_rule ls_all_integers(ls_grammar_builder *builder);
ls_rule ls_number_equal_to(ls_schema_compiler *compiler, const json_t *number);
ls_rule ls_numbers_within(ls_schema_compiler *compiler, const json_t *bound, bool is_maximum,
                          bool exclusive);
ls_rule ls_multiples_of(ls_schema_compiler *compiler, const json_t *number);
/* Returns how a model may write the numbers: with few digits, and integers without a fraction. */
ls_rule ls_write_numbers(ls_schema_compiler *compiler, ls_rule numbers);

/* formats.c */

/* Returns the strings of a format. One that no standard defines is an annotation, and has all. */
ls_rule ls_strings_of_format(ls_schema_compiler *compiler, const char *format);

#endif
