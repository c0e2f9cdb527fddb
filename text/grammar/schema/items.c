/* Writes the items of an array. */
#include "text/grammar/schema/writer.h"

enum { MAX_UNIQUE_CHOICES = 12 };

static const ls_list_rule no_list = {false, LS_RULE_NOTHING};

/* Matches an item, and then the rest of the list. */
static ls_rule prepend(ls_schema_writer *writer, ls_rule item, ls_list_rule rest) {
    return LS_SEQUENCE(writer->builder, item,
                       ls_continue_list(writer->builder, writer->comma, rest));
}

/* Finds the rule of each different value that an item can have. Returns their number, or -1 if the
 * items are not from a short enum. */
static int find_choices(ls_schema_writer *writer, ls_subschema *items, ls_rule *rules) {
    ls_schema_compiler *compiler = writer->compiler;
    const json_t *listed = ls_expand(compiler, items)->listed;
    if (!listed || json_array_size(listed) > MAX_UNIQUE_CHOICES)
        return -1;
    int count = 0;
    for (size_t i = 0; i < json_array_size(listed); i++) {
        ls_subschema *value = ls_constant(compiler, json_array_get(listed, i));
        rules[count] = ls_write_subschema(writer, ls_both(compiler, items, value));
        count += rules[count] != LS_RULE_NOTHING;
        items = ls_both(compiler, items, ls_not(compiler, value)); /* an enum may repeat a value */
    }
    return count;
}

/* Writes one list for each subset of the values that has been used. */
static ls_list_rule write_unique_items(ls_schema_writer *writer, const ls_shape *array) {
    ls_rule choices[MAX_UNIQUE_CHOICES];
    int count = array->prefix_count || array->witness_count
                    ? -1
                    : find_choices(writer, array->rest, choices);
    if (count < 0) {
        ls_schema_fail(writer->compiler, array->unique_items,
                       "cannot be enforced unless the items are an enum of at most %d values",
                       MAX_UNIQUE_CHOICES);
        return no_list;
    }
    ls_list_rule *after = ls_schema_alloc(writer->compiler, 1U << count, sizeof *after);
    for (unsigned used = 1U << count; used--;) {
        int length = __builtin_popcount(used);
        after[used].may_be_empty = length >= array->least;
        for (int i = 0; i < count && length < array->most; i++)
            if (!(used >> i & 1))
                after[used].nonempty =
                    LS_CHOICE(writer->builder, after[used].nonempty,
                              prepend(writer, choices[i], after[used | 1U << i]));
    }
    return after[0];
}

/* Writes the items of an array in which some item must meet a condition. Up to the last position
 * that a constraint mentions, it keeps the lists with that item behind them and still ahead. */
static ls_list_rule write_items_with_witness(ls_schema_writer *writer, const ls_shape *array) {
    ls_schema_compiler *compiler = writer->compiler;
    ls_grammar_builder *builder = writer->builder;
    const ls_condition *witness = array->witnesses;
    int end = array->most;
    ls_list_rule met = {true, LS_RULE_NOTHING}, unmet = no_list;
    if (end == LS_UNBOUNDED) {
        end = LS_MAX((int)array->prefix_count, array->least - 1);
        ls_rule item = ls_write_subschema(writer, array->rest);
        ls_rule meeting =
            ls_write_subschema(writer, ls_both(compiler, array->rest, witness->value));
        ls_rule before =
            ls_rule_repeat(builder, LS_SEQUENCE(builder, item, writer->comma), 0, LS_UNBOUNDED);
        met = ls_repeated_list(builder, item, writer->comma, 0, LS_UNBOUNDED);
        unmet.nonempty = LS_SEQUENCE(builder, before, prepend(writer, meeting, met));
        met.may_be_empty = end >= array->least;
    }
    for (int i = end - 1; i >= 0 && ls_schema_spend(compiler, 1); i--) {
        ls_subschema *value = ls_item_subschema(array, (size_t)i);
        ls_rule item = ls_write_subschema(writer, value);
        ls_rule meeting =
            i < witness->first_index
                ? LS_RULE_NOTHING
                : ls_write_subschema(writer, ls_both(compiler, value, witness->value));
        unmet.nonempty =
            LS_CHOICE(builder, prepend(writer, meeting, met), prepend(writer, item, unmet));
        met = (ls_list_rule){i >= array->least, prepend(writer, item, met)};
    }
    return unmet;
}

ls_list_rule ls_write_items(ls_schema_writer *writer, const ls_shape *array) {
    if (array->unique_items.schema && array->most > 1)
        return write_unique_items(writer, array);
    if (array->witness_count > 1)
        ls_schema_fail(
            writer->compiler, array->witnesses[1].origin,
            "cannot be enforced, since the array would have to contain two kinds of item");
    if (array->witness_count)
        return write_items_with_witness(writer, array);
    int end = (int)LS_MIN(array->prefix_count, (size_t)array->most),
        room = ls_room_after(array, end);
    ls_rule rest = room ? ls_write_subschema(writer, array->rest) : LS_RULE_NOTHING;
    ls_list_rule list =
        ls_repeated_list(writer->builder, rest, writer->comma, array->least - end, room);
    for (int i = end - 1; i >= 0; i--)
        list = (ls_list_rule){i >= array->least,
                              prepend(writer, ls_write_subschema(writer, array->prefix[i]), list)};
    return list;
}
