/* The `tokenize` command: it prints the token ids that `generate` would feed to the model. */
#include <limits.h>

#include "launch/commands.h"
#include "launch/generate/answers.h"
#include "launch/generate/line_request.h"
#include "lockstep/hub.h"

/* Tokenizes the request of --prompt, and prints its token ids as a JSON line. */
static bool print_tokens(request_reader *reader, json_t *body, ls_error *error) {
    parsed_request parsed;
    bool ok = read_request(reader, body, FOR_TOKENIZE, &parsed, error);
    if (ok)
        write_json_line(stdout, json_pack("{s:o}", "token_ids", prompt_ids_json(parsed.prompts)));
    free_request(&parsed);
    return ok;
}

/* Prints a JSON line with a request's `id` or `custom_id`, and its token ids or its error. Returns
 * false for an error. */
static bool print_tokens_of_line(const line_reader *lines, size_t index) {
    line_request request;
    api_call *call = &request.call;
    bool ok = read_line_request(lines, index, &request) &&
              (call->parsed.prompt_count > 0 || ls_fail(&call->error, "it has no prompt"));
    json_t *answer = json_incref(request.id_object);
    if (ok)
        json_object_set_new(answer, "token_ids", prompt_ids_json(call->parsed.prompts));
    else if (request.is_batch_line)
        json_object_set_new(answer, "error", line_error_json(request.line, &call->error));
    else
        json_object_update_new(answer, error_answer(answer, request.line, &call->error));
    write_json_line(stdout, answer);
    free_line_request(&request);
    return ok;
}

/* Prints a JSON line for each request of the file. Returns false if any request had an error. */
static bool print_tokens_of_file(request_reader *reader, const input *file, ls_error *error) {
    line_reader lines = make_line_reader(file, /*engine=*/NULL, reader, /*model=*/"");
    size_t failed = 0;
    for (size_t i = 0; i < file->count; i++)
        failed += !print_tokens_of_line(&lines, i);
    free_line_reader(&lines);
    return check_none_failed(failed, file, error);
}

/* Tokenizes --prompt, or each request in --input. Only the tokenizer's files are downloaded. */
bool run_tokenize(const options *given, ls_error *error) {
    ls_location location = {0};
    /* ls_hub_locate fills in the folder. Only the engine knows the context, so nothing is cut to
     * fit it. */
    request_reader reader = {.folder = location.folder, .max_context = INT_MAX};
    input file = {0};
    json_t *body = given->prompt ? read_prompt_option(given->prompt, given->chat, error) : NULL;
    bool ok =
        (given->prompt ? body != NULL : read_input(given->input, &file, error)) &&
        ls_hub_locate(given->settings.model, LS_HUB_TOKENIZER, /*refresh=*/false,
                      given->settings.progress, &location, error) &&
        get_tokenizer(&reader, error) && use_chat_template(&reader, given->chat_template, error) &&
        (body ? print_tokens(&reader, body, error) : print_tokens_of_file(&reader, &file, error));
    json_decref(body);
    free_input(&file);
    free_reader(&reader);
    return ok;
}
