/* The `for` statement and its `loop` variable. */
#include "text/jinja/evaluate.h"

enum { ATTRIBUTE_STEPS = 8 };

/* A running `for` loop. Its filter (`for x in xs if ...`) is applied lazily, only when the body or
 * an attribute of `loop` needs another item, because it may read a namespace that the body changes.
 */
struct ls_loop {
    ls_frame *frame;
    const ls_node *filter; /* a scope node, or NULL */
    ls_value source;       /* all items */
    ls_value passed;       /* the items that have passed the filter so far */
    size_t tested;         /* how many of `source` the filter has seen */
    size_t index;          /* the current item's index in `passed` */
    bool testing;          /* the filter is running */
};

/* Returns whether the loop has an item at `index`, running the filter as far as is needed to
 * tell. */
static bool has_item(ls_run *run, ls_loop *loop, size_t index) {
    if (!loop->filter)
        return index < loop->passed.count;
    if (loop->testing)
        ls_raise(run, "a loop's `if` filter cannot use that loop's own length or later items");
    loop->testing = true;
    while (index >= loop->passed.count && loop->tested < loop->source.count) {
        ls_value item = ls_item_at(loop->source, loop->tested++);
        ls_assign(loop->frame, loop->filter->parameters, item);
        ls_execute_scope(loop->frame, loop->filter);
        if (ls_is_truthy(ls_evaluate(loop->frame, loop->filter->expression)))
            ls_add_item(run, &loop->passed, item);
    }
    loop->testing = false;
    return index < loop->passed.count;
}

ls_flow ls_execute_loop(ls_frame *frame, const ls_node *node) {
    ls_run *run = frame->run;
    ls_value iterable = ls_evaluate(frame, node->iterable);
    ls_value source = ls_items_of(run, iterable);
    ls_loop *loop = ls_run_alloc(run, 1, sizeof *loop);
    *loop = (ls_loop){.frame = frame,
                      .filter = node->loop_filter,
                      .source = source,
                      .passed = node->loop_filter ? ls_empty(LS_LIST) : source};
    const ls_node *body = node->body;
    const ls_node *loop_variable = body->parameters, *target = loop_variable->next;
    bool completed_once = false;
    ls_flow flow = LS_FLOW_NORMAL;
    for (size_t index = 0; flow != LS_FLOW_BREAK && has_item(run, loop, index); index++) {
        loop->index = index;
        run->line = node->line;
        frame->slots[loop_variable->slot] = (ls_value){.kind = LS_LOOP, .loop = loop};
        ls_assign(frame, target, ls_item_at(loop->passed, index));
        flow = ls_execute_scope(frame, body);
        completed_once |= flow == LS_FLOW_NORMAL;
    }
    /* After `break`, an iterator keeps the items that the loop did not consume. */
    if (flow == LS_FLOW_BREAK && iterable.kind == LS_ITERATOR)
        *iterable.rest = ls_items_between(
            source, node->loop_filter ? loop->tested : loop->index + 1, source.count);
    /* In Jinja, `else` runs unless some iteration ended without `break` or `continue`. */
    return node->else_branch && !completed_once ? ls_execute_scope(frame, node->else_branch)
                                                : LS_FLOW_NORMAL;
}

static bool equals(ls_span name, const char *word) {
    return ls_spans_equal(name, ls_span_of(word));
}

ls_value ls_loop_attribute(ls_run *run, ls_loop *loop, ls_span name) {
    ls_charge_steps(run, ATTRIBUTE_STEPS);
    size_t index = loop->index;
    if (equals(name, "index0"))
        return ls_integer((int64_t)index);
    if (equals(name, "index"))
        return ls_integer((int64_t)index + 1);
    if (equals(name, "first"))
        return ls_boolean(index == 0);
    if (equals(name, "last"))
        return ls_boolean(!has_item(run, loop, index + 1));
    if (equals(name, "previtem"))
        return index ? ls_item_at(loop->passed, index - 1) : ls_undefined(name);
    if (equals(name, "nextitem"))
        return has_item(run, loop, index + 1) ? ls_item_at(loop->passed, index + 1)
                                              : ls_undefined(name);
    if (equals(name, "depth0") || equals(name, "depth"))
        return ls_integer(equals(name, "depth") ? 1 : 0); /* recursive loops are not supported */
    if (!equals(name, "length") && !equals(name, "revindex") && !equals(name, "revindex0"))
        return ls_absent();
    has_item(run, loop, SIZE_MAX); /* filters all remaining items, so that the length is known */
    int64_t length = loop->passed.count, remaining = length - (int64_t)index;
    if (equals(name, "length"))
        return ls_integer(length);
    return ls_integer(equals(name, "revindex") ? remaining : remaining - 1);
}

static ls_value cycle(const ls_call *call) {
    if (!call->count || call->positional_count < call->count)
        ls_raise(call->run, "`cycle` needs at least one value, and takes no keyword arguments");
    return call->arguments[call->self.loop->index % (size_t)call->count];
}

const ls_builtin ls_loop_methods[] = {{"cycle", cycle, NULL, 0}, {0}};
