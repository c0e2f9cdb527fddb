#include "launch/bench/prompts.h"

#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"
#include "launch/api/request.h"
#include "launch/cli/input.h"

/* Sets `tokens` to the prompt of the request on a line. Its other fields are not used. */
static bool read_prompt(const ls_engine *engine, request_reader *reader, input_line line,
                        ls_tokens *tokens, ls_error *error) {
    ls_error problem;
    parsed_request parsed = {0};
    json_t *body = parse_line(line, &problem);
    bool ok = body && read_request(reader, body, FOR_TOKENIZE, &parsed, &problem);
    if (ok) {
        *tokens = parsed.prompts[0].tokens;
        parsed.prompts[0].tokens = (ls_tokens){0};
        ls_request request = {
            .prompt = tokens->ids, .prompt_tokens = tokens->count, .max_tokens = 1};
        ok = ls_engine_check(engine, &request, &problem);
    }
    free_request(&parsed);
    json_decref(body);
    return ok || ls_fail(error, "line %zu of --input: %s", line.number, problem.message);
}

bool read_prompt_list(const options *given, const ls_engine *engine, prompt_list *list,
                      ls_error *error) {
    input file = {0};
    request_reader reader = make_reader(engine, &given->settings, /* defaults */ NULL);
    bool ok = read_input(given->input, &file, error) &&
              (file.count > 0 || ls_fail(error, "%s has no requests", given->input));
    *list = (prompt_list){.count = (int)LS_MIN(file.count, (size_t)given->requests)};
    list->items = ls_alloc(list->count, sizeof *list->items);
    size_t total_tokens = 0;
    for (int i = 0; ok && i < list->count; i++) {
        ok = read_prompt(engine, &reader, file.lines[i], &list->items[i], error);
        total_tokens += list->items[i].count;
        list->most_tokens = LS_MAX(list->most_tokens, (int)list->items[i].count);
    }
    if (ok)
        list->mean_tokens = (int)LS_CEIL_DIV(total_tokens, list->count);
    free_reader(&reader);
    free_input(&file);
    return ok;
}

void free_prompt_list(prompt_list *list) {
    for (int i = 0; i < list->count; i++)
        free(list->items[i].ids);
    free(list->items);
}
