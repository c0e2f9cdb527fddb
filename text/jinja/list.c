/* Lists and tuples, and the conversion of any iterable value to a sequence of items.
 *
 * `run` is the context of one rendering: ls_raise ends it with an error, and ls_charge_* count work
 * against its step limit. A "backing buffer" holds items that several lists may share; only a list
 * that ends where its used part ends can grow in place. */
#include "text/jinja/text.h"

ls_value ls_empty_sequence(ls_kind kind) {
    static const ls_value no_items[1];
    return (ls_value){.kind = kind, .items = no_items};
}

void ls_list_extend(ls_run *run, ls_value *list, const ls_value *items, size_t count) {
    ls_charge_steps(run, count);
    size_t own_bytes = list->count * sizeof *items, more_bytes = count * sizeof *items;
    if (!ls_can_grow_in_place(list->backing, list->items, own_bytes, more_bytes)) {
        ls_charge_steps(run, list->count);
        list->backing =
            ls_new_backing_buffer(run, 2 * own_bytes + more_bytes, /*with_taint=*/false);
        list->items = memcpy(list->backing->start, list->items, own_bytes);
        list->backing->used_bytes = own_bytes;
    }
    memcpy(list->backing->start + list->backing->used_bytes, items, more_bytes);
    list->backing->used_bytes += more_bytes;
    list->count += (uint32_t)count;
}

void ls_list_append(ls_run *run, ls_value *list, ls_value item) {
    ls_list_extend(run, list, &item, 1);
}

ls_value ls_new_iterator(ls_run *run, ls_value sequence) {
    ls_value *rest = ls_run_alloc(run, 1, sizeof *rest);
    *rest = sequence;
    return (ls_value){.kind = LS_ITERATOR, .remaining = rest};
}

/* Splits a string into a list of one-character strings. */
static ls_value characters_of(ls_run *run, ls_value string) {
    size_t count = ls_count_characters(run, string);
    ls_value *items = ls_run_alloc(run, count, sizeof *items);
    ls_charge_steps(run, count);
    for (size_t i = 0, end = 0; i < count; i++) {
        size_t begin = end;
        ls_next_character(ls_bytes_of(string), &end);
        items[i] = ls_substring(string, begin, end);
        items[i].is_markup = false; /* iterating over Python's Markup gives plain strings */
    }
    return (ls_value){.kind = LS_LIST, .count = (uint32_t)count, .items = items};
}

ls_value ls_items_of(ls_run *run, ls_value value) {
    switch (value.kind) {
    case LS_UNDEFINED:
        return ls_empty_sequence(LS_LIST);
    case LS_STRING:
        return characters_of(run, value);
    case LS_LIST:
    case LS_TUPLE:
    case LS_VIEW:
    case LS_RANGE:
        return value;
    case LS_ITERATOR: {
        ls_value rest = *value.remaining;
        *value.remaining = ls_empty_sequence(LS_LIST);
        return rest;
    }
    case LS_DICT:
        return (ls_value){.kind = LS_LIST, .count = value.table->count, .items = value.table->keys};
    default:
        ls_raise_type_error(run, "an iterable value", value);
    }
}

ls_value ls_subsequence(ls_value sequence, size_t begin, size_t end) {
    if (sequence.kind != LS_RANGE)
        sequence.items += begin;
    else if (begin < end) /* a range's `integer` is its start */
        sequence.integer = ls_item_at(sequence, begin).integer;
    sequence.count = (uint32_t)(end - begin);
    return sequence;
}

ls_value ls_to_list(ls_run *run, ls_value value) {
    ls_value sequence = ls_items_of(run, value), list = ls_empty_sequence(LS_LIST);
    if (sequence.kind != LS_RANGE) {
        sequence.kind = LS_LIST;
        return sequence;
    }
    for (size_t i = 0; i < sequence.count; i++)
        ls_list_append(run, &list, ls_item_at(sequence, i));
    return list;
}
