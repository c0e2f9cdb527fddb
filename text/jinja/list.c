/* Lists and tuples, and the conversion of any iterable value to a sequence of items. */
#include "text/jinja/text.h"

ls_value ls_empty(ls_kind kind) {
    static const ls_value no_items[1];
    return (ls_value){.kind = kind, .items = no_items};
}

void ls_extend(ls_run *run, ls_value *list, const ls_value *items, size_t count) {
    ls_charge_steps(run, count);
    size_t own_bytes = list->count * sizeof *items, more_bytes = count * sizeof *items;
    if (!ls_can_grow_in_place(list->store, list->items, own_bytes, more_bytes)) {
        ls_charge_steps(run, list->count);
        list->store = ls_new_store(run, 2 * own_bytes + more_bytes, false);
        list->items = memcpy(list->store->start, list->items, own_bytes);
        list->store->used_bytes = own_bytes;
    }
    memcpy(list->store->start + list->store->used_bytes, items, more_bytes);
    list->store->used_bytes += more_bytes;
    list->count += (uint32_t)count;
}

void ls_add_item(ls_run *run, ls_value *list, ls_value item) {
    ls_extend(run, list, &item, 1);
}

ls_value ls_iterator(ls_run *run, ls_value sequence) {
    ls_value *rest = ls_run_alloc(run, 1, sizeof *rest);
    *rest = sequence;
    return (ls_value){.kind = LS_ITERATOR, .rest = rest};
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
        items[i].safe = false;
    }
    return (ls_value){.kind = LS_LIST, .count = (uint32_t)count, .items = items};
}

ls_value ls_items_of(ls_run *run, ls_value value) {
    switch (value.kind) {
    case LS_UNDEFINED:
        return ls_empty(LS_LIST);
    case LS_STRING:
        return characters_of(run, value);
    case LS_LIST:
    case LS_TUPLE:
    case LS_VIEW:
    case LS_RANGE:
        return value;
    case LS_ITERATOR: {
        ls_value rest = *value.rest;
        *value.rest = ls_empty(LS_LIST);
        return rest;
    }
    case LS_DICT:
        return (ls_value){.kind = LS_LIST, .count = value.table->count, .items = value.table->keys};
    default:
        ls_raise_type_error(run, "an iterable value", value);
    }
}

ls_value ls_items_between(ls_value sequence, size_t begin, size_t end) {
    if (sequence.kind != LS_RANGE)
        sequence.items += begin;
    else if (begin < end)
        sequence.integer = ls_item_at(sequence, begin).integer;
    sequence.count = (uint32_t)(end - begin);
    return sequence;
}

ls_value ls_to_list(ls_run *run, ls_value value) {
    ls_value sequence = ls_items_of(run, value), list = ls_empty(LS_LIST);
    if (sequence.kind != LS_RANGE) {
        sequence.kind = LS_LIST;
        return sequence;
    }
    for (size_t i = 0; i < sequence.count; i++)
        ls_add_item(run, &list, ls_item_at(sequence, i));
    return list;
}
