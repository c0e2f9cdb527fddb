/* Python's values, as far as templates meet them. They live as long as their run, and only
 * namespaces, loops and iterators ever change. */
#ifndef LOCKSTEP_TEXT_JINJA_VALUE_H
#define LOCKSTEP_TEXT_JINJA_VALUE_H

#include <stdint.h>

#include "text/jinja/run.h"

typedef enum {
    LS_ABSENT,    /* no value: an argument that was not given, a key that is not there */
    LS_UNDEFINED, /* `text` may name what is missing */
    LS_NONE,
    LS_BOOLEAN,
    LS_INTEGER,
    LS_FLOAT,
    LS_STRING,
    LS_LIST,
    LS_TUPLE,
    LS_VIEW, /* of a dictionary's keys, values or items */
    LS_RANGE,
    LS_ITERATOR, /* can be gone through once */
    LS_DICT,
    LS_NAMESPACE,
    LS_LOOP,
    LS_MACRO,
    LS_BUILTIN,
} ls_kind;

/* The memory behind strings or lists. A value that ends where the used part does can grow in place,
 * so a template that adds piece after piece takes linear time. */
typedef struct {
    char *start, *marks;
    size_t used_bytes, capacity_bytes;
} ls_store;

typedef struct ls_value ls_value;
typedef struct ls_table ls_table;

struct ls_value {
    uint8_t kind;
    bool typed;     /* it came from the conversation; a string with a store has marks instead */
    bool safe;      /* a string that went through `safe` or `escape` */
    uint32_t count; /* of bytes or items */
    union {
        int64_t integer; /* also a boolean, and the start of a range */
        double real;
        const char *text;
        const ls_value *items;
        ls_value *rest; /* of an iterator */
        ls_table *table;
        struct ls_loop *loop;
        const struct ls_node *macro;
        const struct ls_builtin *builtin;
    };
    union {
        ls_store *store;        /* or NULL */
        int64_t step;           /* of a range */
        struct ls_frame *frame; /* in which a macro was defined */
        const ls_value *self;   /* of a method */
    };
};

/* Entries in the order of their insertion. */
struct ls_table {
    ls_value *keys, *values;
    uint32_t count, capacity;
    uint32_t *slots; /* in large tables: 1 + the index of an entry, by linear probing */
};

static inline ls_value ls_none(void) {
    return (ls_value){.kind = LS_NONE};
}

static inline ls_value ls_boolean(bool truth) {
    return (ls_value){.kind = LS_BOOLEAN, .integer = truth};
}

static inline ls_value ls_integer(int64_t integer) {
    return (ls_value){.kind = LS_INTEGER, .integer = integer};
}

static inline ls_value ls_float(double real) {
    return (ls_value){.kind = LS_FLOAT, .real = real};
}

/* Points to the text, which is valid UTF-8. */
static inline ls_value ls_string(ls_span text, bool typed) {
    return (ls_value){
        .kind = LS_STRING, .typed = typed, .count = (uint32_t)text.bytes, .text = text.text};
}

static inline ls_value ls_literal(const char *text) {
    return ls_string(ls_span_of(text), false);
}

static inline ls_span ls_bytes_of(ls_value string) {
    return (ls_span){string.text, string.count};
}

static inline ls_value ls_undefined(ls_span name) {
    return (ls_value){.kind = LS_UNDEFINED, .count = (uint32_t)name.bytes, .text = name.text};
}

static inline bool ls_is_whole(ls_value v) {
    return v.kind == LS_BOOLEAN || v.kind == LS_INTEGER;
}

static inline bool ls_is_number(ls_value v) {
    return ls_is_whole(v) || v.kind == LS_FLOAT;
}

static inline bool ls_is_array(ls_value v) {
    return v.kind == LS_LIST || v.kind == LS_TUPLE;
}

/* Neither absent nor none. */
static inline bool ls_is_given(ls_value v) {
    return v.kind != LS_ABSENT && v.kind != LS_NONE;
}

static inline double ls_real_of(ls_value number) {
    return number.kind == LS_FLOAT ? number.real : (double)number.integer;
}

/* value.c */

/* Raises: `wanted` is needed, and `v` is something else. */
void ls_mismatch(ls_run *r, const char *wanted, ls_value v) __attribute__((noreturn));
ls_value ls_need_string(ls_run *r, ls_value v);
int64_t ls_need_integer(ls_run *r, ls_value v);
void ls_need_defined(ls_run *r, ls_value v);

bool ls_truth(ls_value v);
bool ls_equal(ls_run *r, ls_value a, ls_value b);
/* -1, 0, 1, or LS_UNORDERED for a NaN. */
enum { LS_UNORDERED = 2 };
int ls_order(ls_run *r, ls_value a, ls_value b);

/* Reads `json` and changes nothing in it. It outlives the run. */
ls_value ls_from_json(ls_run *r, json_t *json, bool typed);

/* list.c */

ls_value ls_empty(ls_kind kind);
/* Adds to a list or tuple; other values that share its items stay as they are. */
void ls_extend(ls_run *r, ls_value *list, const ls_value *items, size_t count);
void ls_add_item(ls_run *r, ls_value *list, ls_value item);
ls_value ls_iterator(ls_run *r, ls_value sequence);

/* What a loop over `v` would visit, for ls_item_at and ls_items_between. Uses up an iterator. */
ls_value ls_items_of(ls_run *r, ls_value v);
ls_value ls_items_between(ls_value sequence, size_t begin, size_t end);
/* The same as a list. */
ls_value ls_list_of(ls_run *r, ls_value v);

static inline ls_value ls_item_at(ls_value sequence, size_t index) {
    return sequence.kind == LS_RANGE ? ls_integer(sequence.integer + (int64_t)index * sequence.step)
                                     : sequence.items[index];
}

/* table.c */

ls_value ls_dict(ls_run *r, size_t capacity);
ls_value ls_table_get(ls_run *r, const ls_table *table, ls_value key);
void ls_table_set(ls_run *r, ls_table *table, ls_value key, ls_value value);
void ls_table_update(ls_run *r, ls_table *table, const ls_table *other);
/* A list of (key, value). */
ls_value ls_table_pairs(ls_run *r, const ls_table *table);

#endif
