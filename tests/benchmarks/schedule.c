/* Times what the host does for a decode step of 256 sequences, with no device: scheduling it,
 * broadcasting it until every rank has it, and committing its tokens. */
#include <stdio.h>
#include <stdlib.h>

#include "base/host.h"
#include "engine/schedule/scheduler.h"
#include "parallel/group/group.h"
#include "parallel/group/world.h"

enum { SEQUENCES = 256, STEPS = 512, VOCABULARY = 32000 };

static void add_jobs(ls_scheduler *scheduler, int context) {
    int32_t *prompt = ls_alloc(context, sizeof *prompt);
    ls_request request = {.prompt = prompt,
                          .prompt_tokens = context,
                          .max_tokens = 2 * STEPS,
                          .sampler = {.temperature = 1, .top_p = 0.9F, .repetition_penalty = 1}};
    for (int job = 0; job < SEQUENCES; job++) {
        for (int i = 0; i < context; i++)
            prompt[i] = (int32_t)(ls_random(ls_mix(job), i) % VOCABULARY);
        ls_scheduler_add(scheduler, &request, (ls_namespace){{1, 0}}, 0, NULL);
    }
    free(prompt);
}

static ls_step_shape run_step(ls_group *group, ls_scheduler *scheduler, void *step) {
    ls_step_shape shape = {0};
    if (scheduler)
        ls_schedule(scheduler, 0, step, &shape);
    ls_group_broadcast(group, &shape, sizeof shape);
    ls_group_broadcast(group, step, ls_step_at(NULL, &shape).bytes);
    ls_group_barrier(group);
    for (int sample = 0; scheduler && sample < shape.samples; sample++)
        ls_commit(scheduler, 0, sample, sample, true);
    return shape;
}

static void measure(ls_group *group, int context) {
    int width = ls_pages_for_tokens(context + 2 * STEPS);
    ls_schedule_settings settings = {.limits = {.slots = SEQUENCES,
                                                .rows = 4096,
                                                .samples = SEQUENCES + 1,
                                                .table_width = width,
                                                .vocabulary = VOCABULARY,
                                                .cp_size = 1,
                                                .tables = {.count = 1, .full_attention_tables = 1}},
                                     .pages = SEQUENCES * (width + 1),
                                     .prefix_caching = true};
    ls_step_shape shape = ls_largest_step(&settings.limits);
    void *step = ls_alloc(ls_step_at(NULL, &shape).bytes, 1);
    ls_scheduler *scheduler =
        ls_group_self(group)->rank == 0 ? ls_scheduler_create(&settings) : NULL;
    if (scheduler) {
        ls_scheduler_set_trial(scheduler, (ls_trial){.prefill_first = true});
        add_jobs(scheduler, context);
    }
    while (run_step(group, scheduler, step).decode_spans < SEQUENCES)
        continue;

    double start_s = ls_seconds();
    for (int i = 0; i < STEPS; i++)
        shape = run_step(group, scheduler, step);
    double step_s = (ls_seconds() - start_s) / STEPS;
    if (scheduler)
        printf("%d sequences of %d tokens on %d ranks: %.1f us a step of %s\n", shape.spans,
               context, ls_group_self(group)->ranks, 1e6 * step_s,
               ls_size(ls_step_at(NULL, &shape).bytes).text);
    while (scheduler && ls_scheduler_oldest_group(scheduler))
        ls_scheduler_remove(scheduler, ls_scheduler_oldest_group(scheduler));
    ls_scheduler_destroy(scheduler);
    free(step);
}

int main(void) {
    ls_group *group = ls_world_join(&(ls_watch){0});
    measure(group, 1000);
    measure(group, 100000);
    ls_world_leave(group, &(ls_watch){0});
    return 0;
}
