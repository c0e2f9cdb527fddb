/* The Python values that a template works with. An ls_value is passed by value; the memory that it
 * points to lives as long as its run. Only namespaces, loops and iterators are mutable.
 *
 * `run` is the context of one rendering; ls_raise ends it with an error and does not return. Text
 * is "tainted" if it came from the request, so that it may not become a control token. */
#ifndef LOCKSTEP_TEXT_JINJA_VALUE_H
#define LOCKSTEP_TEXT_JINJA_VALUE_H

#include <stdint.h>

#include "text/jinja/run.h"

/* The order matters: some code compares kinds with < and >. */
typedef enum {
    LS_ABSENT,    /* no value at all, as for an omitted argument or a missing key */
    LS_UNDEFINED, /* Jinja's Undefined; `text` may hold the name that was looked up */
    LS_NONE,
    LS_BOOLEAN,
    LS_INTEGER,
    LS_FLOAT,
    LS_STRING,
    LS_LIST,
    LS_TUPLE,
    LS_VIEW, /* the result of a dictionary's keys(), values() or items() */
    LS_RANGE,
    LS_ITERATOR, /* a generator, whose items can be consumed only once */
    LS_DICT,
    LS_NAMESPACE,
    LS_LOOP,
    LS_MACRO,
    LS_BUILTIN,
} ls_kind;

/* The backing buffer of strings or lists, which several values may share. A value that ends where
 * the used part ends can be appended to in place, so repeated concatenation takes linear time. */
typedef struct {
    char *start;
    char *taint; /* for strings: a taint flag for each byte */
    size_t used_bytes, capacity_bytes;
} ls_backing_buffer;

typedef struct ls_value ls_value;
typedef struct ls_table ls_table;

struct ls_value {
    uint8_t kind;   /* an ls_kind */
    bool tainted;   /* from the request; ignored if a backing buffer has per-byte flags */
    bool is_markup; /* a string that went through `safe` or `escape` (Python's Markup) */
    uint32_t count; /* a string's bytes, or a sequence's items */
    union {
        int64_t integer; /* also a boolean, and the start of a range */
        double real;
        const char *text;
        const ls_value *items;
        ls_value *remaining; /* an iterator's remaining items */
        ls_table *table;
        struct ls_loop *loop;
        const struct ls_node *macro;
        const struct ls_builtin *builtin;
    };
    union {
        ls_backing_buffer *backing; /* a string's or list's backing buffer, or NULL */
        int64_t step;               /* a range's step */
        struct ls_frame *frame;     /* the frame in which a macro was defined */
        const ls_value *self;       /* the object that a method is bound to */
    };
};

/* The entries of a dictionary or namespace, in insertion order. */
struct ls_table {
    ls_value *keys, *values;
    uint32_t count, capacity;
    uint32_t *hash_slots; /* a hash index of 1 + each entry's position; NULL in small tables */
};

static inline ls_value ls_absent(void) {
    return (ls_value){.kind = LS_ABSENT};
}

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

/* Makes a string value that points to `text` without copying it. The text must be valid UTF-8. */
static inline ls_value ls_string(ls_span text, bool tainted) {
    return (ls_value){
        .kind = LS_STRING, .tainted = tainted, .count = (uint32_t)text.bytes, .text = text.text};
}

/* Makes an untainted string value that points to a C string. */
static inline ls_value ls_literal_string(const char *text) {
    return ls_string(ls_span_of(text), false);
}

/* Returns a string's text, without copying it. */
static inline ls_span ls_bytes_of(ls_value string) {
    return (ls_span){string.text, string.count};
}

/* Makes Jinja's Undefined. `name`, which may be empty, is quoted in errors about the value. */
static inline ls_value ls_undefined(ls_span name) {
    return (ls_value){.kind = LS_UNDEFINED, .count = (uint32_t)name.bytes, .text = name.text};
}

static inline bool ls_is_integral(ls_value value) {
    return value.kind == LS_BOOLEAN || value.kind == LS_INTEGER;
}

static inline bool ls_is_number(ls_value value) {
    return ls_is_integral(value) || value.kind == LS_FLOAT;
}

static inline bool ls_is_list_or_tuple(ls_value value) {
    return value.kind == LS_LIST || value.kind == LS_TUPLE;
}

/* Returns whether the value is neither LS_ABSENT (omitted or missing) nor Python's None. */
static inline bool ls_is_given(ls_value value) {
    return value.kind != LS_ABSENT && value.kind != LS_NONE;
}

static inline double ls_as_double(ls_value number) {
    return number.kind == LS_FLOAT ? number.real : (double)number.integer;
}

/* value.c */

/* Raises "expected WANTED, not KIND", or says that `value` is undefined. */
void ls_raise_type_error(ls_run *run, const char *wanted, ls_value value) __attribute__((noreturn));
/* These raise a type error unless the value has the kind that they name, and otherwise return it. A
 * boolean counts as an integer. */
ls_value ls_require_string(ls_run *run, ls_value value);
int64_t ls_require_integer(ls_run *run, ls_value value);
/* Raises if the value is Jinja's Undefined. */
void ls_require_defined(ls_run *run, ls_value value);

/* Python's bool() and ==. */
bool ls_is_truthy(ls_value value);
bool ls_equal(ls_run *run, ls_value a, ls_value b);
/* Three-way comparison: returns -1, 0 or 1, or LS_UNORDERED for a NaN. Raises for types that Python
 * cannot order. */
enum { LS_UNORDERED = 2 };
int ls_compare_values(ls_run *run, ls_value a, ls_value b);

/* Converts JSON to a value, all of it with the given taint. Strings point into `json`, which must
 * outlive the run and is not modified. */
ls_value ls_from_json(ls_run *run, json_t *json, bool tainted);

/* list.c */

/* Returns an empty list or tuple. */
ls_value ls_empty_sequence(ls_kind kind);
/* Appends to a list or tuple. Other values that share its items are not affected. */
void ls_list_extend(ls_run *run, ls_value *list, const ls_value *items, size_t count);
void ls_list_append(ls_run *run, ls_value *list, ls_value item);
/* Returns an iterator over the items of `sequence`; each can be consumed only once. */
ls_value ls_new_iterator(ls_run *run, ls_value sequence);

/* Returns the items that a `for` loop over `value` would visit, as a sequence for ls_item_at and
 * ls_subsequence. An iterator is consumed. */
ls_value ls_items_of(ls_run *run, ls_value value);
/* Returns items [begin, end) of a list, tuple or range, without copying. */
ls_value ls_subsequence(ls_value sequence, size_t begin, size_t end);
/* Like ls_items_of, but the result is always a list, even for a range. */
ls_value ls_to_list(ls_run *run, ls_value value);

/* Returns an item of a list, tuple, view or range. A range computes it from its start (`integer`)
 * and step. */
static inline ls_value ls_item_at(ls_value sequence, size_t index) {
    return sequence.kind == LS_RANGE ? ls_integer(sequence.integer + (int64_t)index * sequence.step)
                                     : sequence.items[index];
}

/* table.c */

ls_value ls_new_dict(ls_run *run, size_t capacity);
/* Returns the key's value, or LS_ABSENT. */
ls_value ls_table_get(ls_run *run, const ls_table *table, ls_value key);
/* Replaces the key's value, or adds an entry at the end. */
void ls_table_set(ls_run *run, ls_table *table, ls_value key, ls_value value);
/* Sets every entry of `other` in `table`, as Python's dict.update does. */
void ls_table_update(ls_run *run, ls_table *table, const ls_table *other);
/* Returns a list of (key, value) tuples. */
ls_value ls_table_pairs(ls_run *run, const ls_table *table);

#endif
