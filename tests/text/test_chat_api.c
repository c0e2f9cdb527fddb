/* The public calls of lockstep/chat.h and lockstep/text.h, as a library user makes them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/host.h"
#include "lockstep/chat.h"
#include "tests/support/suite.h"
#include "tests/text/fixture.h"

static const char template[] =
    "<s>{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %};{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if think %}<think>{% endif %}{% endif %}";

#define QUESTION "{\"role\": \"user\", \"content\": \"a\"}"
static const char question[] = "[" QUESTION "]";
static const char tools[] = "[{\"type\": \"function\", \"function\": {\"name\": \"add\"}}]";

static char folder[] = "/tmp/lockstep-chat-XXXXXX";
static ls_tokenizer *tokenizer;
static ls_chat *chat;

/* Builds the request's prompt, compares it with `expected`, and returns the reply's format. */
static ls_reply_format check_prompt(ls_chat_request request, const char *expected) {
    ls_tokens tokens = {0};
    ls_reply_format format = {0};
    ls_error error = {""};
    CHECK(ls_chat_build_prompt(chat, &request, &tokens, &format, &error), "%s", error.message);
    char *text = ls_tokenizer_bytes(tokenizer, tokens.ids, tokens.count, false, NULL);
    CHECK(strcmp(text, expected) == 0, "got %s, expected %s", text, expected);
    free(text);
    free(tokens.ids);
    return format;
}

static void builds_a_round_trip_with_a_tool(void) {
    ls_chat_request request = {
        .messages_json = "[" QUESTION ", {\"role\": \"assistant\", \"tool_calls\": [{\"id\": \"1\","
                         " \"function\": {\"name\": \"add\", \"arguments\": \"{\\\"x\\\":1}\"}}]},"
                         " {\"role\": \"tool\", \"tool_call_id\": \"1\", \"content\": \"2\"}]",
        .tools_json = tools,
        .add_generation_prompt = true};
    ls_reply_format format = check_prompt(
        request, "<s>[add]user:a;assistant:<tool_call>{\"name\": \"add\", \"arguments\": "
                 "{\"x\": 1}}</tool_call>;tool:2;assistant:");
    CU_ASSERT(format.tool_calls == LS_TOOL_CALLS_HERMES);
    CU_ASSERT(format.may_reason && !format.starts_in_reasoning);
    ls_reply_format_free(&format);
}

static void passes_variables_and_flags(void) {
    ls_chat_request request = {.messages_json = question, .tools_json = "[]"};
    CU_ASSERT(check_prompt(request, "<s>user:a;").tool_calls == LS_TOOL_CALLS_NONE);
    request.continue_final_message = true;
    check_prompt(request, "<s>user:a");
    request = (ls_chat_request){.messages_json = question,
                                .variables_json = "{\"think\": true}",
                                .add_generation_prompt = true};
    CU_ASSERT(check_prompt(request, "<s>user:a;assistant:<think>").starts_in_reasoning);
}

static void appends_the_ids_of_the_simple_call_and_keeps_control_tokens_as_text(void) {
    ls_chat_request request = {.messages_json = "[{\"role\": \"user\", \"content\": \"<s>\"}]",
                               .add_generation_prompt = true};
    ls_tokens tokens = {0};
    ls_error error;
    CU_ASSERT_FATAL(ls_chat_prompt(chat, &(ls_message){"user", "<s>"}, 1, &tokens, &error));
    size_t count = tokens.count;
    CU_ASSERT_FATAL(ls_chat_build_prompt(chat, &request, &tokens, NULL, &error));
    CU_ASSERT_FATAL(tokens.count == 2 * count);
    for (size_t i = 0; i < count; i++)
        CU_ASSERT(tokens.ids[i] == tokens.ids[count + i] && (tokens.ids[i] == BEGIN) == (i == 0));
    free(tokens.ids);
}

/* The request must fail with `words` in its error, and leave the ids and the format alone. */
static void check_refusal(ls_chat_request request, const char *words) {
    ls_tokens tokens = {0};
    ls_reply_format format = {.tool_calls = LS_TOOL_CALLS_LLAMA3};
    ls_error error = {""};
    CU_ASSERT_FATAL(ls_tokenizer_encode_no_special(tokenizer, "b", 1, &tokens, &error));
    CU_ASSERT_FALSE(ls_chat_build_prompt(chat, &request, &tokens, &format, &error));
    CHECK(strstr(error.message, words), "expected %s in: %s", words, error.message);
    CU_ASSERT(tokens.count == 1 && tokens.ids[0] == B);
    CU_ASSERT(format.tool_calls == LS_TOOL_CALLS_LLAMA3 && !format.may_reason);
    free(tokens.ids);
}

static void refuses_bad_requests_and_changes_nothing(void) {
    check_refusal((ls_chat_request){0}, "`messages` must be a list");
    check_refusal((ls_chat_request){.messages_json = "["}, "messages_json is not valid JSON");
    check_refusal((ls_chat_request){.messages_json = "[\"\xff\"]"}, "messages_json is not valid");
    check_refusal((ls_chat_request){.messages_json = "[" QUESTION ", 1]"}, "`messages[1]`");
    check_refusal((ls_chat_request){.messages_json = question, .tools_json = ""}, "tools_json");
    check_refusal((ls_chat_request){.messages_json = question, .tools_json = "1"}, "`tools`");
    check_refusal((ls_chat_request){.messages_json = question, .variables_json = "{"},
                  "variables_json");
    check_refusal((ls_chat_request){.messages_json = question,
                                    .add_generation_prompt = true,
                                    .continue_final_message = true},
                  "`add_generation_prompt` to be false");
}

static void describes_the_template(void) {
    CU_ASSERT(ls_chat_exists(folder));
    CU_ASSERT(ls_chat_mentions(chat, true, "tools"));
    CU_ASSERT_FALSE(ls_chat_mentions(chat, false, "reasoning_effort"));
}

static void write_part(void *stream, const ls_reply_part *part) {
    static const char *const labels[] = {[LS_PART_CONTENT] = "content",
                                         [LS_PART_REASONING] = "reasoning",
                                         [LS_PART_TOOL_CALL] = "call "};
    CU_ASSERT((part->name != NULL) == (part->kind == LS_PART_TOOL_CALL));
    fprintf(stream, "%s%.*s(%.*s)", labels[part->kind], (int)part->name_bytes,
            part->name ? part->name : "", (int)part->text_bytes, part->text);
}

static void parses_the_reply_to_a_prompt(void) {
    ls_chat_request request = {.messages_json = question,
                               .tools_json = tools,
                               .variables_json = "{\"think\": true}",
                               .add_generation_prompt = true};
    ls_reply_format format = check_prompt(request, "<s>[add]user:a;assistant:<think>");
    static const char *const pieces[] = {"Hm.</th", "ink>Wait.<tool_call>{\"name\": \"add\", ",
                                         "\"arguments\": {\"x\": 1.50}}", NULL};
    char seen[256] = "";
    FILE *stream = fmemopen(seen, sizeof seen, "w");
    ls_reply_parser *parser = ls_reply_parser_create(format, write_part, stream);
    for (const char *const *piece = pieces; *piece; piece++)
        ls_reply_parser_push(parser, *piece, strlen(*piece), false);
    fputs("|", stream); /* the call has no closing tag, so only the end releases it */
    ls_reply_parser_push(parser, NULL, 0, true);
    ls_reply_parser_destroy(parser);
    ls_reply_parser_destroy(NULL);
    ls_reply_format_free(&format);
    fclose(stream);
    CHECK(strcmp(seen, "reasoning(Hm.)content(Wait.)|call add({\"x\": 1.50})") == 0, "%s", seen);
}

static void gives_the_raw_bytes_of_tokens(void) {
    const int32_t ids[] = {BEGIN, MARK_A, 0, ID_COUNT, -1, 0xc3};
    size_t bytes = 0;
    char *all = ls_tokenizer_bytes(tokenizer, ids, 6, false, &bytes);
    CU_ASSERT(bytes == 7 && memcmp(all, "<s> a\0\xc3", 8) == 0);
    char *generated = ls_tokenizer_bytes(tokenizer, ids, 6, true, &bytes);
    CU_ASSERT(bytes == 4 && memcmp(generated, " a\0\xc3", 5) == 0);
    char *none = ls_tokenizer_bytes(tokenizer, NULL, 0, false, &bytes);
    CU_ASSERT(bytes == 0 && *none == '\0');
    free(all);
    free(generated);
    free(none);
}

static void loads_a_template_from_another_file(void) {
    char *path = ls_format("%s/other.jinja", folder);
    ls_error error = {""};
    CU_ASSERT_PTR_NULL(ls_chat_load_template(folder, path, tokenizer, &error));
    CHECK(strstr(error.message, path), "%s", error.message);
    FILE *file = fopen(path, "w");
    CU_ASSERT_FATAL(file && fputs("other", file) >= 0 && fclose(file) == 0);
    ls_chat *other = ls_chat_load_template(folder, path, tokenizer, &error);
    CU_ASSERT(other && ls_chat_mentions(other, true, "other") && !ls_chat_takes_tools(other));
    ls_chat_destroy(other);
    unlink(path);
    free(path);
}

int main(void) {
    if (!mkdtemp(folder))
        return EXIT_FAILURE;
    char path[64];
    snprintf(path, sizeof path, "%s/chat_template.jinja", folder);
    bool found_in_empty_folder = ls_chat_exists(folder);
    FILE *file = fopen(path, "w");
    if (!file || fputs(template, file) < 0 || fclose(file) != 0)
        return EXIT_FAILURE;

    ls_error error = {"an empty folder seems to have a chat template"};
    tokenizer = load_file(fixture_file(), &error);
    chat = tokenizer ? ls_chat_load(folder, tokenizer, &error) : NULL;
    int status = EXIT_FAILURE;
    if (chat && !found_in_empty_folder)
        status =
            RUN_SUITE(TEST(builds_a_round_trip_with_a_tool), TEST(passes_variables_and_flags),
                      TEST(appends_the_ids_of_the_simple_call_and_keeps_control_tokens_as_text),
                      TEST(refuses_bad_requests_and_changes_nothing), TEST(describes_the_template),
                      TEST(parses_the_reply_to_a_prompt), TEST(gives_the_raw_bytes_of_tokens),
                      TEST(loads_a_template_from_another_file));
    else
        fprintf(stderr, "%s\n", error.message);
    ls_chat_destroy(chat);
    ls_tokenizer_destroy(tokenizer);
    unlink(path);
    rmdir(folder);
    return status;
}
