/* Writes the members of an object: its properties in their order, and then any others.
 *
 * It works back from the last property. For each position it has one list of the members from there
 * on for each state: the number of members so far, as far as the limits need it, and the set of
 * witness conditions that they have met. Most objects have one state. */
#include <stdlib.h>
#include <strings.h>

#include "text/grammar/schema/writer.h"

enum { MAX_WITNESSES = 6 };

typedef struct {
    ls_schema_writer *writer;
    const ls_shape *object;
    ls_rule separator;
    bool tagged;
    int highest_count;   /* larger counts have the same lists */
    unsigned subsets;    /* the number of sets of witness conditions */
    ls_list_rule *lists; /* [highest_count + 1][subsets] */
} object_writer;

/* Some names, whose members all have the same subschema. */
typedef struct {
    ls_rule names;
    ls_subschema *value;
} name_class;

/* Divides the names that are not properties by the conditions that they match. Free the result. */
static name_class *classify_other_names(const object_writer *state, size_t *count) {
    ls_schema_compiler *compiler = state->writer->compiler;
    const ls_shape *object = state->object;
    size_t capacity = 0;
    name_class *classes = ls_reserve(NULL, &capacity, 1, sizeof *classes);
    classes[0] = (name_class){compiler->any_text, compiler->anything};
    *count = 1;
    for (size_t i = 0; i < object->other_count; i++) {
        const ls_condition *condition = &object->others[i];
        for (size_t j = 0, end = *count; j < end && ls_schema_spend(compiler, 1); j++) {
            ls_rule matched = ls_common_texts(compiler, classes[j].names, condition->names);
            if (matched == LS_RULE_NOTHING)
                continue;
            name_class inside = {matched, ls_both(compiler, classes[j].value, condition->value)};
            classes[j].names = ls_texts_except(compiler, classes[j].names, condition->names);
            if (inside.value == compiler->nothing)
                continue;
            classes = ls_reserve(classes, &capacity, *count + 1, sizeof *classes);
            classes[classes[j].names == LS_RULE_NOTHING ? j : (*count)++] = inside;
        }
    }
    ls_rule writable = LS_RULE_NOTHING;
    for (size_t j = 0; j < *count; j++) {
        if (writable == LS_RULE_NOTHING && classes[j].names != LS_RULE_NOTHING)
            writable =
                ls_writable_names(state->writer, ls_other_names(compiler, object), state->tagged);
        classes[j].names = ls_common_texts(compiler, classes[j].names, writable);
    }
    return classes;
}

/* Returns the rule of members that also meet a set of the witness conditions. */
static ls_rule write_witness(const object_writer *state, name_class member, unsigned conditions) {
    ls_schema_compiler *compiler = state->writer->compiler;
    for (size_t i = 0; i < state->object->witness_count; i++)
        if (conditions >> i & 1) {
            const ls_condition *witness = &state->object->witnesses[i];
            member.names = ls_common_texts(compiler, member.names, witness->names);
            member.value = ls_both(compiler, member.value, witness->value);
        }
    return ls_write_member(state->writer, member.names, member.value, state->tagged);
}

/* Sets others[set] to the members that are not properties and meet that set of conditions. */
static void write_other_members(const object_writer *state, ls_rule *others) {
    size_t count;
    name_class *classes = classify_other_names(state, &count);
    for (unsigned set = 0; set < state->subsets; set++)
        for (size_t i = 0; i < count && ls_schema_spend(state->writer->compiler, 1); i++)
            others[set] = LS_CHOICE(state->writer->builder, others[set],
                                    write_witness(state, classes[i], set));
    free(classes);
}

/* Fills in the lists that follow the last property. A grammar cannot keep these members from
 * repeating a name, so only the last one counts towards the minimum or as a witness. */
static void start_lists(object_writer *state, const ls_rule *others) {
    ls_grammar_builder *builder = state->writer->builder;
    const ls_shape *object = state->object;
    for (int count = LS_MAX(object->least - 1, 0); count <= state->highest_count; count++) {
        ls_list_rule *lists = &state->lists[count * state->subsets];
        int room = ls_room_after(object, count);
        unsigned all = state->subsets - 1;
        lists[all] =
            ls_repeated_list(builder, others[0], state->separator, object->least - count, room);
        for (unsigned met = 0; met < all && room; met++) {
            ls_rule before =
                ls_rule_repeat(builder, LS_SEQUENCE(builder, others[0], state->separator), 0,
                               room - (room != LS_UNBOUNDED));
            lists[met].nonempty = LS_SEQUENCE(builder, before, others[all & ~met]);
        }
    }
}

/* Turns the lists that follow a property into those that may begin with it. */
static void prepend_property(object_writer *state, const ls_property *property) {
    ls_grammar_builder *builder = state->writer->builder;
    name_class member = {ls_rule_text(builder, property->name), property->value};
    ls_rule meeting[1 << MAX_WITNESSES];
    for (unsigned set = 0; set < state->subsets; set++)
        meeting[set] = write_witness(state, member, set);
    /* A state leads only to itself and to later ones, so the lists can change in place. */
    for (int count = 0; count <= state->highest_count; count++)
        for (unsigned met = 0; met < state->subsets; met++) {
            if (!ls_schema_spend(state->writer->compiler, state->subsets))
                return;
            const ls_list_rule *next =
                &state->lists[LS_MIN(count + 1, state->highest_count) * state->subsets];
            ls_rule present = LS_RULE_NOTHING;
            for (unsigned set = 0; set < state->subsets && count < state->object->most; set++)
                if (!(set & met) && meeting[set] != LS_RULE_NOTHING) {
                    ls_rule rest = ls_continue_list(builder, state->separator, next[met | set]);
                    present = LS_CHOICE(builder, present, LS_SEQUENCE(builder, meeting[set], rest));
                }
            ls_list_rule *list = &state->lists[count * state->subsets + met];
            if (property->required)
                *list = (ls_list_rule){false, present};
            else
                list->nonempty = LS_CHOICE(builder, present, list->nonempty);
        }
}

static int compare_as_dictsort(const void *first, const void *second) {
    const char *a = ((const ls_property *)first)->name.text;
    const char *b = ((const ls_property *)second)->name.text;
    int order = strcasecmp(a, b);
    return order ? order : strcmp(a, b);
}

ls_list_rule ls_write_members(ls_schema_writer *writer, const ls_shape *object, ls_rule separator,
                              bool tagged) {
    ls_schema_compiler *compiler = writer->compiler;
    const ls_list_rule no_list = {false, LS_RULE_NOTHING};
    if (object->witness_count > MAX_WITNESSES) {
        ls_schema_fail(compiler, object->witnesses[MAX_WITNESSES].origin,
                       "cannot be enforced, since more than %d of its objects overlap; give them a "
                       "required property that tells them apart",
                       MAX_WITNESSES + 1);
        return no_list;
    }
    object_writer state = {writer, object, separator, tagged,
                           .subsets = 1U << object->witness_count};
    ls_rule others[1 << MAX_WITNESSES] = {LS_RULE_NOTHING};
    write_other_members(&state, others);
    int property_count = (int)object->property_count;
    bool has_others = others[0] != LS_RULE_NOTHING;
    if (object->least > property_count + has_others) {
        if (has_others)
            ls_schema_fail(compiler, object->min_properties,
                           "cannot be enforced, since names that are not under \"properties\" "
                           "could repeat");
        return no_list;
    }
    bool may_overflow = has_others ? object->most != LS_UNBOUNDED : object->most < property_count;
    state.highest_count = may_overflow ? LS_MIN(object->most, property_count) : object->least;
    state.lists =
        ls_schema_alloc(compiler, (state.highest_count + 1) * state.subsets, sizeof *state.lists);
    start_lists(&state, others);

    ls_property *properties = object->properties;
    if (writer->notation->sorted_keys && property_count) {
        properties = ls_schema_concatenate(compiler, properties, object->property_count, NULL, 0,
                                           sizeof *properties);
        qsort(properties, object->property_count, sizeof *properties, compare_as_dictsort);
    }
    for (int i = property_count - 1; i >= 0 && ls_schema_spend(compiler, 1); i--)
        prepend_property(&state, &properties[i]);
    return state.lists[0];
}
