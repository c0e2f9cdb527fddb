/* The `for` statement and its `loop` variable.
 *
 * A "frame" holds the variables of the template or of one macro call, each in a numbered slot. An
 * ls_flow tells whether statements ended normally or with `break` or `continue`. `run` is the
 * context of one rendering: ls_raise ends it with an error, and ls_charge_* count work against its
 * step limit. */
#include "text/jinja/evaluate.h"

enum { ATTRIBUTE_STEPS = 8 };

/* A running `for` loop. Its filter (`for x in xs if ...`) is applied lazily, only when the body or
 * an attribute of `loop` needs another item, because it may read a namespace that the body
 * changes. */
struct ls_loop {
    ls_frame *frame;
    const ls_node *filter; /* a scope node, or NULL */
    ls_value source;       /* all items */
    ls_value accepted;     /* the items that have passed the filter so far */
    size_t filtered_count; /* how many of `source` the filter has seen */
    size_t index;          /* the current item's index in `accepted` */
    bool filter_running;
};

/* Returns whether the loop has an item at `index`. If the loop has a filter (`for x in xs if ...`),
 * runs it on further items until `accepted` is that long or none is left. */
static bool has_item(ls_run *run, ls_loop *loop, size_t index) {
    if (!loop->filter)
        return index < loop->accepted.count;
    if (loop->filter_running)
        ls_raise(run, "a loop's `if` filter cannot use that loop's own length or later items");
    loop->filter_running = true;
    while (index >= loop->accepted.count && loop->filtered_count < loop->source.count) {
        ls_value item = ls_item_at(loop->source, loop->filtered_count++);
        ls_assign(loop->frame, loop->filter->parameters, item);
        ls_execute_scope(loop->frame, loop->filter); /* only initialises its variables */
        if (ls_is_truthy(ls_evaluate(loop->frame, loop->filter->expression)))
            ls_list_append(run, &loop->accepted, item);
    }
    loop->filter_running = false;
    return index < loop->accepted.count;
}

ls_flow ls_execute_loop(ls_frame *frame, const ls_node *node) {
    ls_run *run = frame->run;
    ls_value iterable = ls_evaluate(frame, node->iterable);
    ls_value source = ls_items_of(run, iterable);
    ls_loop *loop = ls_run_alloc(run, 1, sizeof *loop);
    *loop = (ls_loop){.frame = frame,
                      .filter = node->loop_filter,
                      .source = source,
                      .accepted = node->loop_filter ? ls_empty_sequence(LS_LIST) : source};
    const ls_node *body = node->body;
    /* The body's parameters are the variable `loop`, and then the target for each item. */
    const ls_node *loop_variable = body->parameters, *target = loop_variable->next;
    bool completed_once = false;
    ls_flow flow = LS_FLOW_NORMAL;
    for (size_t index = 0; flow != LS_FLOW_BREAK && has_item(run, loop, index); index++) {
        loop->index = index;
        run->line = node->line;
        frame->slots[loop_variable->slot] = (ls_value){.kind = LS_LOOP, .loop = loop};
        ls_assign(frame, target, ls_item_at(loop->accepted, index));
        flow = ls_execute_scope(frame, body);
        completed_once |= flow == LS_FLOW_NORMAL;
    }
    /* After `break`, an iterator keeps the items that the loop did not consume. */
    if (flow == LS_FLOW_BREAK && iterable.kind == LS_ITERATOR)
        *iterable.remaining = ls_subsequence(
            source, node->loop_filter ? loop->filtered_count : loop->index + 1, source.count);
    /* In Jinja, `else` runs unless some iteration ended without `break` or `continue`. */
    return node->else_branch && !completed_once ? ls_execute_scope(frame, node->else_branch)
                                                : LS_FLOW_NORMAL;
}

static bool name_is(ls_span name, const char *word) {
    return ls_spans_equal(name, ls_span_of(word));
}

ls_value ls_loop_attribute(ls_run *run, ls_loop *loop, ls_span name) {
    ls_charge_steps(run, ATTRIBUTE_STEPS);
    size_t index = loop->index;
    if (name_is(name, "index0"))
        return ls_integer((int64_t)index);
    if (name_is(name, "index"))
        return ls_integer((int64_t)index + 1);
    if (name_is(name, "first"))
        return ls_boolean(index == 0);
    if (name_is(name, "last"))
        return ls_boolean(!has_item(run, loop, index + 1));
    if (name_is(name, "previtem"))
        return index ? ls_item_at(loop->accepted, index - 1) : ls_undefined(name);
    if (name_is(name, "nextitem"))
        return has_item(run, loop, index + 1) ? ls_item_at(loop->accepted, index + 1)
                                              : ls_undefined(name);
    if (name_is(name, "depth0") || name_is(name, "depth"))
        return ls_integer(name_is(name, "depth") ? 1 : 0); /* recursive loops are not supported */
    if (!name_is(name, "length") && !name_is(name, "revindex") && !name_is(name, "revindex0"))
        return ls_absent();
    has_item(run, loop, SIZE_MAX); /* filters all remaining items, so that the length is known */
    int64_t length = loop->accepted.count, remaining = length - (int64_t)index;
    if (name_is(name, "length"))
        return ls_integer(length);
    return ls_integer(name_is(name, "revindex") ? remaining : remaining - 1);
}

/* loop.cycle(a, b, ...): returns the arguments in turn, one for each iteration. call->self is the
 * loop. */
static ls_value cycle(const ls_call *call) {
    if (!call->count || call->positional_count < call->count)
        ls_raise(call->run, "`cycle` needs at least one value, and takes no keyword arguments");
    return call->arguments[call->self.loop->index % (size_t)call->count];
}

const ls_builtin ls_loop_methods[] = {{"cycle", cycle, NULL, 0}, {0}};
