/* Continues a text on the ranks of an MPI job: mpirun -np 2 ./complete MODEL TEXT */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <lockstep/group.h>
#include <lockstep/lockstep.h>

static void print_piece(void *stream, const ls_event *event) {
    fwrite(event->text, 1, event->text_bytes, stream);
    fputs(event->last ? "\n" : "", stream);
    fflush(stream);
}

static bool lead(ls_engine *engine, const char *text, ls_error *error) {
    ls_tokens prompt = {0};
    ls_tokenizer *tokenizer = ls_tokenizer_open(ls_engine_summary(engine)->folder, error);
    bool ok = tokenizer && ls_tokenizer_encode(tokenizer, text, strlen(text), &prompt, error);
    ls_request request = {.prompt = prompt.ids,
                          .prompt_tokens = prompt.count,
                          .max_tokens = 32,
                          .tokenizer = tokenizer,
                          .on_event = print_piece,
                          .context = stdout};
    ok = ok && ls_engine_submit(engine, &request, error);
    while (ok && ls_engine_requests(engine) > 0)
        ok = ls_engine_step(engine, error);
    free(prompt.ids);
    ls_tokenizer_destroy(tokenizer);
    return ok;
}

int main(int count, char **arguments) {
    if (count != 3) {
        fputs("Usage: complete MODEL TEXT\n", stderr);
        return 2;
    }
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &(int){0});
    ls_error error;
    ls_settings settings = {.model = arguments[1]};
    ls_group *group = ls_group_create(MPI_COMM_WORLD, NULL, &error);
    ls_engine *engine = group ? ls_engine_create(group, &settings, &error) : NULL;
    if (!engine || !ls_engine_load(engine, &error) ||
        !(ls_group_rank(group) == 0 ? lead(engine, arguments[2], &error)
                                    : ls_engine_follow(engine, &error))) {
        fprintf(stderr, "%s\n", error.message);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    ls_engine_destroy(engine);
    ls_group_destroy(group);
    MPI_Finalize();
    return 0;
}
