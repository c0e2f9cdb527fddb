/* `for`, and the variable `loop`. */
#include "text/jinja/evaluate.h"

enum { ATTRIBUTE_STEPS = 8 };

/* A condition may read a namespace that the body changes, so items are tested only when the body or
 * an attribute of the loop asks for them. */
struct ls_loop {
    ls_frame *frame;
    const ls_node *condition; /* a scope, or NULL */
    ls_value source, passed;
    size_t tested, index;
    bool testing;
};

static bool has_item(ls_run *r, ls_loop *loop, size_t index) {
    if (!loop->condition)
        return index < loop->passed.count;
    if (loop->testing)
        ls_raise(r, "the condition of a loop asks for that loop's items");
    loop->testing = true;
    while (index >= loop->passed.count && loop->tested < loop->source.count) {
        ls_value item = ls_item_at(loop->source, loop->tested++);
        ls_assign(loop->frame, loop->condition->a, item);
        ls_execute_scope(loop->frame, loop->condition);
        if (ls_truth(ls_evaluate(loop->frame, loop->condition->c)))
            ls_add_item(r, &loop->passed, item);
    }
    loop->testing = false;
    return index < loop->passed.count;
}

ls_flow ls_execute_loop(ls_frame *f, const ls_node *node) {
    ls_run *r = f->run;
    ls_value iterable = ls_evaluate(f, node->a), source = ls_items_of(r, iterable);
    ls_loop *loop = ls_run_alloc(r, 1, sizeof *loop);
    *loop = (ls_loop){.frame = f,
                      .condition = node->d,
                      .source = source,
                      .passed = node->d ? ls_empty(LS_LIST) : source};
    const ls_node *body = node->b;
    bool completed_once = false;
    ls_flow flow = LS_FLOW_ON;
    for (size_t index = 0; flow != LS_FLOW_BREAK && has_item(r, loop, index); index++) {
        loop->index = index;
        r->line = node->line;
        f->slots[body->a->slot] = (ls_value){.kind = LS_LOOP, .loop = loop};
        ls_assign(f, body->a->next, ls_item_at(loop->passed, index));
        flow = ls_execute_scope(f, body);
        completed_once |= flow == LS_FLOW_ON;
    }
    if (flow == LS_FLOW_BREAK && iterable.kind == LS_ITERATOR)
        *iterable.rest =
            ls_items_between(source, node->d ? loop->tested : loop->index + 1, source.count);
    /* In Jinja a round that ends in `break` or `continue` does not keep `else` from running. */
    return node->c && !completed_once ? ls_execute_scope(f, node->c) : LS_FLOW_ON;
}

static bool is(ls_span name, const char *word) {
    return ls_spans_equal(name, ls_span_of(word));
}

ls_value ls_loop_attribute(ls_run *r, ls_loop *loop, ls_span name) {
    ls_spend(r, ATTRIBUTE_STEPS);
    size_t index = loop->index;
    if (is(name, "index0") || is(name, "index"))
        return ls_integer((int64_t)index + is(name, "index"));
    if (is(name, "first") || is(name, "last"))
        return ls_boolean(is(name, "first") ? index == 0 : !has_item(r, loop, index + 1));
    if (is(name, "previtem"))
        return index ? ls_item_at(loop->passed, index - 1) : ls_undefined(name);
    if (is(name, "nextitem"))
        return has_item(r, loop, index + 1) ? ls_item_at(loop->passed, index + 1)
                                            : ls_undefined(name);
    if (is(name, "depth0") || is(name, "depth"))
        return ls_integer(is(name, "depth"));
    if (!is(name, "length") && !is(name, "revindex") && !is(name, "revindex0"))
        return (ls_value){0};
    has_item(r, loop, SIZE_MAX);
    size_t behind = is(name, "length") ? 0 : index + is(name, "revindex0");
    return ls_integer((int64_t)(loop->passed.count - behind));
}

static ls_value cycle(const ls_call *c) {
    if (!c->count || c->unnamed_count < c->count)
        ls_raise(c->run, "`cycle` needs values to go through");
    return c->arguments[c->self.loop->index % (size_t)c->count];
}

const ls_builtin ls_loop_methods[] = {{"cycle", cycle, NULL, 0}, {0}};
