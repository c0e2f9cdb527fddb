/* draft_logits DEVICE LAYOUT MODEL DRAFTER DRAFTS PROMPT_TOKEN...
 *
 * Continues a prompt twice, the second time from the prefix cache. For each step with drafts, it
 * prints a line of JSON: the position of the latest token, the drafts, and the first logits of the
 * last draft. It also prints each new token. The temperature is so high that the noise alone
 * chooses the tokens, so every back end takes the same steps. */
#include <stdio.h>
#include <stdlib.h>

#include "base/host.h"
#include "engine/runtime/engine.h"
#include "lockstep/group.h"

enum { PRINTED_LOGITS = 16, NEW_TOKENS = 14, FIRST_PROMPT_ARGUMENT = 6 };

typedef struct {
    float logits[PRINTED_LOGITS];
    int32_t slot_tokens[LS_MAX_DECODE_ROWS];
} results;

static ls_engine *engine;
static const ls_kernels *real_kernels;
static ls_kernels watched_kernels;
static results *staging;
static ls_error error;

static void require(bool holds) {
    if (holds)
        return;
    fprintf(stderr, "%s\n", error.message);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void print_token(void *context, const ls_event *event) {
    (void)context;
    printf("{\"token\": %d}\n", event->token);
}

/* Stands in for the device's `signal`, so that every step also downloads the drafter's results. */
static void download_and_signal(ls_device *device, int fence) {
    const ls_pass *pass = &engine->shard.drafter.pass;
    real_kernels->download(device, staging->logits, pass->logits, sizeof staging->logits);
    real_kernels->download(device, staging->slot_tokens, pass->last_sampled,
                           sizeof staging->slot_tokens);
    real_kernels->signal(device, fence);
}

/* If the latest step had drafts, it has been committed by now. */
static void print_drafts(void) {
    int fence = (engine->next_fence + LS_FENCES - 1) % LS_FENCES;
    const ls_step_shape *shape = &engine->shapes[fence];
    if (shape->model_drafts == 0)
        return;
    ls_row_span span = ls_step_at(engine->shard.runner.staged_steps[fence], shape).spans[0];
    printf("{\"position\": %d, \"drafts\": [", span.position);
    for (int draft = 1; draft <= shape->model_drafts; draft++)
        printf("%s%d", draft > 1 ? ", " : "", staging->slot_tokens[draft]);
    fputs("], \"logits\": [", stdout);
    for (int i = 0; i < PRINTED_LOGITS; i++)
        printf("%s%.9g", i > 0 ? ", " : "", staging->logits[i]);
    puts("]}");
}

static void lead(char **prompt_words, int length) {
    ls_device *device = engine->placement.device;
    staging = (results *)engine->shard.runner.staged_top_logits[0]; /* no request wants those */
    real_kernels = device->kernels;
    watched_kernels = *real_kernels;
    watched_kernels.signal = download_and_signal;
    device->kernels = &watched_kernels;
    int32_t *prompt = ls_alloc(length, sizeof *prompt);
    for (int i = 0; i < length; i++)
        prompt[i] = (int32_t)strtol(prompt_words[i], NULL, 10);
    ls_request request = {.prompt = prompt,
                          .prompt_tokens = length,
                          .max_tokens = NEW_TOKENS,
                          .sampler.temperature = 1000,
                          .ignore_eos = true,
                          .on_event = print_token};
    for (int round = 0; round < 2; round++) {
        require(ls_engine_submit(engine, &request, &error));
        while (ls_engine_requests(engine) > 0) {
            require(ls_engine_step(engine, &error));
            print_drafts();
        }
    }
    free(prompt);
    device->kernels = real_kernels;
}

int main(int count, char **arguments) {
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &(int){0});
    require(count > FIRST_PROMPT_ARGUMENT || ls_fail(&error, "too few arguments"));
    ls_settings settings = {
        .device = strcmp(arguments[1], "cpu") == 0 ? LS_DEVICE_CPU : LS_DEVICE_CUDA,
        .kv_layout = strcmp(arguments[2], "stripe") == 0 ? LS_STRIPE : LS_REPLICATE,
        .model = arguments[3],
        .draft = arguments[4],
        .draft_tokens = (int)strtol(arguments[5], NULL, 10),
        .share_gpu = strcmp(arguments[1], "gpu") == 0,
        .determinism = LS_DETERMINISM_OFF,
        .threads = 1,
        .max_context = 128,
        .max_batch = 1,
        .max_step_tokens = 13,
        .sequence_parallel_tokens = 4};
    ls_group *group = ls_group_create(MPI_COMM_WORLD, NULL, &error);
    engine = group ? ls_engine_create(group, &settings, &error) : NULL;
    require(engine && ls_engine_load(engine, &error));
    if (ls_group_rank(group) == 0)
        lead(arguments + FIRST_PROMPT_ARGUMENT, count - FIRST_PROMPT_ARGUMENT);
    else
        require(ls_engine_follow(engine, &error));
    ls_engine_destroy(engine);
    ls_group_destroy(group);
    MPI_Finalize();
    return 0;
}
