#include "launch/bench/prompts.h"

#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"
#include "launch/generate/line_request.h"

/* Sets `tokens` to the first prompt of the file's request number `index`. Its other fields are not
 * used. */
static bool read_prompt(const line_reader *lines, size_t index, ls_tokens *tokens,
                        ls_error *error) {
    line_request request;
    ls_error *problem = &request.call.error;
    bool ok = read_line_request(lines, index, &request) &&
              (count_prompts(&request) > 0 || ls_fail(problem, "its endpoint generates nothing"));
    if (ok) {
        parsed_prompt *prompt = &request.call.parsed.prompts[0];
        *tokens = prompt->tokens;
        prompt->tokens = (ls_tokens){0};
        ls_request shortest = {
            .prompt = tokens->ids, .prompt_tokens = tokens->count, .max_tokens = 1};
        ok = ls_engine_check(lines->service.engine, &shortest, problem);
    }
    if (!ok)
        ls_error_set(error, "line %zu of --input: %s", request.line.number, problem->message);
    free_line_request(&request);
    return ok;
}

bool read_prompt_list(const options *given, const ls_engine *engine, prompt_list *list,
                      ls_error *error) {
    input file = {0};
    request_reader reader = make_reader(engine, &given->settings, /* defaults */ NULL);
    bool ok = read_input(given->input, &file, error) &&
              (file.count > 0 || ls_fail(error, "%s has no requests", given->input));
    line_reader lines = make_line_reader(&file, engine, &reader, given->settings.model);
    *list = (prompt_list){.count = (int)LS_MIN(file.count, (size_t)given->requests)};
    list->items = ls_alloc(list->count, sizeof *list->items);
    size_t total_tokens = 0;
    for (int i = 0; ok && i < list->count; i++) {
        ok = read_prompt(&lines, i, &list->items[i], error);
        total_tokens += list->items[i].count;
        list->most_tokens = LS_MAX(list->most_tokens, (int)list->items[i].count);
    }
    if (ok)
        list->mean_tokens = (int)LS_CEIL_DIV(total_tokens, list->count);
    free_line_reader(&lines);
    free_reader(&reader);
    free_input(&file);
    return ok;
}

void free_prompt_list(prompt_list *list) {
    for (int i = 0; i < list->count; i++)
        free(list->items[i].ids);
    free(list->items);
}
