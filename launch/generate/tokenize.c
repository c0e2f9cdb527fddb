/* The `tokenize` command: it prints the token ids that `generate` would feed to the model. */
#include "launch/commands.h"
#include "launch/generate/answers.h"
#include "lockstep/hub.h"

/* Tokenizes one request, and prints its token ids and its `id`, if it has one, as a JSON line. */
static bool print_tokens(request_reader *reader, json_t *body, ls_error *error) {
    parsed_request parsed;
    bool ok = read_request(reader, body, FOR_TOKENIZE, &parsed, error);
    if (ok)
        write_json_line(stdout, json_pack("{s:O*, s:o}", "id", json_object_get(body, "id"),
                                          "token_ids", prompt_ids_json(parsed.prompts)));
    free_request(&parsed);
    return ok;
}

/* Prints a JSON line for each request of the file: its token ids or its error. Returns false if any
 * request had an error. */
static bool print_tokens_of_file(request_reader *reader, const input *file, ls_error *error) {
    size_t failed = 0;
    for (size_t i = 0; i < file->count; i++) {
        ls_error problem;
        json_t *body = parse_line(file->lines[i], &problem);
        if (!body || !print_tokens(reader, body, &problem)) {
            write_json_line(stdout, error_answer(body, file->lines[i], &problem));
            failed++;
        }
        json_decref(body);
    }
    return check_none_failed(failed, file, error);
}

/* Tokenizes --prompt, or each request in --input. Only the tokenizer's files are downloaded. */
bool run_tokenize(const options *given, ls_error *error) {
    ls_location location = {0};
    request_reader reader = {.folder = location.folder}; /* which ls_hub_locate fills in */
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
