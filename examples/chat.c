/* Offers a chat model one tool, and prints the content, reasoning and tool calls of its reply:
 *
 *     mpirun -np 2 ./chat Qwen/Qwen3-0.6B
 *
 * To go on with the conversation, a program would run the tool, add the assistant's message and a
 * message with the role "tool" to `messages_json`, and build the next prompt in the same way. */
#include <stdio.h>
#include <stdlib.h>

#include <lockstep/chat.h>
#include <lockstep/group.h>
#include <lockstep/lockstep.h>

static const ls_chat_request conversation = {
    .messages_json = "[{\"role\": \"user\", \"content\": \"What is the weather in Oslo?\"}]",
    .tools_json = "[{\"type\": \"function\", \"function\": {"
                  "\"name\": \"get_weather\", \"description\": \"Tells the weather in a city.\", "
                  "\"parameters\": {\"type\": \"object\", \"required\": [\"city\"], "
                  "\"properties\": {\"city\": {\"type\": \"string\"}}}}}]",
    .add_generation_prompt = true};

/* Prints a part of the reply, under a heading if it starts a new section. */
static void print_part(void *context, const ls_reply_part *part) {
    int *previous_kind = context;
    if (part->kind == LS_PART_TOOL_CALL)
        printf("\n[call %.*s]\n", (int)part->name_bytes, part->name);
    else if ((int)part->kind != *previous_kind)
        printf("\n[%s]\n", part->kind == LS_PART_REASONING ? "reasoning" : "content");
    *previous_kind = (int)part->kind;
    fwrite(part->text, 1, part->text_bytes, stdout);
    fflush(stdout);
}

static void parse_event(void *parser, const ls_event *event) {
    ls_reply_parser_push(parser, event->text, event->text_bytes, event->state != LS_RUNNING);
}

/* Runs on rank 0, while the other ranks follow. */
static bool run_chat(ls_engine *engine, ls_error *error) {
    const char *folder = ls_engine_summary(engine)->folder;
    ls_tokenizer *tokenizer = ls_tokenizer_open(folder, error);
    ls_chat *chat = tokenizer ? ls_chat_load(folder, tokenizer, error) : NULL;
    ls_tokens prompt = {0};
    ls_reply_format format = {0};
    bool ok = chat && ls_chat_build_prompt(chat, &conversation, &prompt, &format, error);
    if (ok && format.tool_calls == LS_TOOL_CALLS_NONE)
        fputs("This model has no known format of tool calls, so expect only content.\n", stderr);

    int previous_kind = -1;
    ls_reply_parser *parser = ls_reply_parser_create(format, print_part, &previous_kind);
    ls_request request = {.prompt = prompt.ids,
                          .prompt_tokens = prompt.count,
                          .max_tokens = 512,
                          .tokenizer = tokenizer,
                          .on_event = parse_event,
                          .context = parser};
    ok = ok && ls_engine_submit(engine, &request, error);
    while (ok && ls_engine_requests(engine) > 0)
        ok = ls_engine_step(engine, error);
    putchar('\n');

    ls_reply_parser_destroy(parser);
    ls_reply_format_free(&format);
    free(prompt.ids);
    ls_chat_destroy(chat);
    ls_tokenizer_destroy(tokenizer);
    return ok;
}

int main(int count, char **arguments) {
    if (count != 2) {
        fputs("Usage: chat MODEL\n", stderr);
        return 2;
    }
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &(int){0});
    ls_error error;
    ls_settings settings = {.model = arguments[1]};
    ls_group *group = ls_group_create(MPI_COMM_WORLD, NULL, &error);
    ls_engine *engine = group ? ls_engine_create(group, &settings, &error) : NULL;
    bool ok = engine && ls_engine_load(engine, &error);
    if (ok && ls_group_rank(group) == 0)
        ok = run_chat(engine, &error);
    else if (ok)
        ok = ls_engine_follow(engine, &error);
    if (!ok) {
        fprintf(stderr, "%s\n", error.message);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    ls_engine_destroy(engine);
    ls_group_destroy(group);
    MPI_Finalize();
    return 0;
}
