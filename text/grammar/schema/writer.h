/* The second stage of the schema compiler, which turns sets of values into rules for their text. */
#ifndef LOCKSTEP_TEXT_GRAMMAR_SCHEMA_WRITER_H
#define LOCKSTEP_TEXT_GRAMMAR_SCHEMA_WRITER_H

#include "text/grammar/schema/compiler.h"
#include "text/grammar/schema/schema.h"

typedef struct {
    ls_schema_compiler *compiler;
    ls_grammar_builder *builder;
    const ls_notation *notation;
    ls_rule space;       /* after an opening bracket or a comma, and before a closing bracket */
    ls_rule comma;       /* with the space after it */
    ls_rule string_text; /* what the notation lets a string hold */
    int depth;
    /* The sets whose rules are declared and not yet defined. */
    ls_value_set **deferred;
    size_t deferred_count, deferred_capacity;
} ls_schema_writer;

/* writer.c */

/* Returns the rule of the values, or of just the objects among them. */
ls_rule ls_write_document(ls_schema_compiler *compiler, ls_value_set *values,
                          const ls_notation *notation, bool only_objects);
ls_rule ls_write_subschema(ls_schema_writer *writer, ls_subschema *subschema);
/* Returns the rule of members whose keys are `names`. They stand between the notation's tags if
 * `tagged` is set. */
ls_rule ls_write_member(ls_schema_writer *writer, ls_rule names, ls_subschema *value, bool tagged);
/* Returns those of the names that the notation can write when the schema does not declare them. */
ls_rule ls_writable_names(ls_schema_writer *writer, ls_rule names, bool tagged);

/* Lists of items or members, without their brackets. */
typedef struct {
    bool may_be_empty;
    ls_rule nonempty;
} ls_list_rule;

/* Matches what follows an element when the list is the rest. */
static inline ls_rule ls_continue_list(ls_grammar_builder *builder, ls_rule separator,
                                       ls_list_rule list) {
    ls_rule more = LS_SEQUENCE(builder, separator, list.nonempty);
    return LS_CHOICE(builder, list.may_be_empty ? LS_RULE_EMPTY : LS_RULE_NOTHING, more);
}

/* Returns the lists of `least` to `most` elements. `most` may be LS_UNBOUNDED. */
static inline ls_list_rule ls_repeated_list(ls_grammar_builder *builder, ls_rule element,
                                            ls_rule separator, int least, int most) {
    if (most < LS_MAX(least, 1))
        return (ls_list_rule){least <= 0 && most == 0, LS_RULE_NOTHING};
    ls_rule more = ls_rule_repeat(builder, LS_SEQUENCE(builder, separator, element),
                                  LS_MAX(least, 1) - 1, most - (most != LS_UNBOUNDED));
    return (ls_list_rule){least <= 0, LS_SEQUENCE(builder, element, more)};
}

/* Returns how many more elements fit after `count`. */
static inline int ls_room_after(const ls_shape *shape, int count) {
    return shape->most == LS_UNBOUNDED ? LS_UNBOUNDED : shape->most - count;
}

/* items.c and members.c */

ls_list_rule ls_write_items(ls_schema_writer *writer, const ls_shape *array);
ls_list_rule ls_write_members(ls_schema_writer *writer, const ls_shape *object, ls_rule separator,
                              bool tagged);

#endif
