/* The `chat` command: a conversation in the terminal. Replies go to standard output. Everything
 * else goes to standard error, including the model's reasoning. Only rank 0 handles the
 * conversation. */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "launch/chat/conversation.h"
#include "launch/chat/terminal.h"
#include "launch/cli/display.h"
#include "launch/cli/output.h"
#include "launch/commands.h"
#include "launch/generate/timing.h"
#include "launch/job.h"

typedef struct {
    ls_group *group;
    const options *given;
    request_reader reader;
    conversation history;
} chat_state;

/* One reply, while it is being generated. */
typedef struct {
    ls_reply_parser *parser;
    ls_buffer content;
    bool is_reasoning; /* the latest part was reasoning */
    reply_timing timing;
} reply_state;

/* Reasoning comes under a heading, and is dimmed on a terminal. */
static void set_reasoning(reply_state *reply, bool is_reasoning) {
    if (is_reasoning != reply->is_reasoning)
        fputs(is_reasoning ? "Thinking\n" : "\nAnswer\n", stderr);
    reply->is_reasoning = is_reasoning;
}

static void print_dimmed(ls_span text) {
    bool dims = ends_at_terminal(STDERR_FILENO) && !getenv("NO_COLOR");
    fputs(dims ? "\033[2m" : "", stderr);
    print_untrusted(stderr, text);
    fputs(dims ? "\033[0m" : "", stderr);
}

/* The reply parser's callback. A request without tools gets only reasoning and content. */
static void print_part(void *context, const ls_reply_part *part) {
    reply_state *reply = context;
    ls_span text = {part->text, part->text_bytes};
    set_reasoning(reply, part->kind == LS_PART_REASONING);
    if (reply->is_reasoning) {
        print_dimmed(text);
        return;
    }
    ls_append(&reply->content, text);
    print_untrusted(stdout, text);
    fflush(stdout);
}

static void on_event(void *context, const ls_event *event) {
    reply_state *reply = context;
    time_event(&reply->timing, event);
    ls_reply_parser_push(reply->parser, event->text, event->text_bytes, event->last);
}

/* Returns the words that end the line of timings, if the reply did not come to its own end. */
static const char *describe_end(const chat_state *self, const ls_request *request, ls_state state) {
    if (state == LS_RUNNING)
        return ", stopped by Ctrl-C";
    if (state != LS_AT_LENGTH)
        return "";
    return (int)request->prompt_tokens + request->max_tokens == self->reader.max_context
               ? ", cut at the end of the context"
               : ", cut at --max-tokens";
}

/* Generates and prints a reply, until it ends, Ctrl-C is pressed or the output fails. */
static bool generate_reply(const chat_state *self, ls_engine *engine, const parsed_request *parsed,
                           reply_state *reply, ls_error *problem) {
    ls_request request = make_engine_request(parsed, 0, on_event, reply);
    reply->timing = start_timing();
    if (!ls_engine_submit(engine, &request, problem))
        return false;
    reply->parser = ls_reply_parser_create(parsed->reply_format, print_part, reply);
    while (ls_engine_requests(engine) > 0 && !is_interrupted() && !ferror(stdout))
        step_or_abort(self->group, engine);
    if (reply->timing.state == LS_RUNNING) {
        ls_engine_cancel(engine, reply);
        ls_reply_parser_push(reply->parser, "", 0, /*last=*/true);
    }
    ls_reply_parser_destroy(reply->parser);
    if (reply->is_reasoning)
        fputc('\n', stderr);
    putchar('\n');
    if (!flush_output(stdout, problem) || !check_not_broken(&reply->timing, problem))
        return false;
    show_timing(&reply->timing, &request, describe_end(self, &request, reply->timing.state));
    return true;
}

/* Answers a message. A message that gets no reply leaves the conversation as it was. */
static bool answer_message(chat_state *self, ls_engine *engine, ls_span message,
                           ls_error *problem) {
    parsed_request request;
    reply_state reply = {0};
    size_t dropped_turns = 0;
    bool ok =
        request_reply(&self->history, &self->reader, message, &request, &dropped_turns, problem);
    if (ok && dropped_turns > 0)
        fprintf(
            stderr,
            "Context  is nearly full, so the model no longer sees the oldest %zu of %zu turns\n",
            dropped_turns, json_array_size(self->history.turns));
    ok = ok && generate_reply(self, engine, &request, &reply, problem);
    if (ok && reply.content.bytes > 0)
        add_turn(&self->history, message, ls_contents(&reply.content), dropped_turns);
    free(reply.content.text);
    free_request(&request);
    return ok;
}

/* Answers messages until the input ends. If they are piped in, any that fails makes the command
 * fail in the end. */
static bool converse(void *context, ls_engine *engine, ls_error *error) {
    chat_state *self = context;
    terminal *input = open_terminal();
    ls_buffer message = {0};
    size_t failed = 0;
    bool ok = true;
    while (ok && read_message(input, &message)) {
        if (ls_spans_equal(ls_contents(&message), ls_span_of("/clear"))) {
            json_array_clear(self->history.turns);
        } else if (!answer_message(self, engine, ls_contents(&message), error)) {
            ok = !ferror(stdout);
            if (ok)
                show_error(error);
            failed += !is_interactive(input);
        }
    }
    if (ok && ferror(stdin))
        ok = ls_fail(error, "cannot read standard input: %s", strerror(errno));
    free(message.text);
    close_terminal(input);
    return ok && (failed == 0 || ls_fail(error, "%zu of the messages got no reply", failed));
}

/* Runs before the weights are loaded, so that a model which cannot chat is refused early. */
static bool prepare_conversation(void *context, const ls_engine *engine, ls_error *error) {
    chat_state *self = context;
    const options *given = self->given;
    self->reader = make_reader(engine, &given->settings, given->defaults);
    return start_conversation(&self->history, given->system_prompt, error) &&
           use_chat_template(&self->reader, given->chat_template, error) &&
           (get_chat_template(&self->reader, error) ||
            ls_fail(error, "%s; give --chat-template, or use generate --prompt", error->message));
}

bool run_chat(ls_group *group, const options *given, ls_error *error) {
    chat_state self = {.group = group, .given = given};
    ls_settings settings = given->settings;
    settings.most_sequences = 1;
    job work = {.prepare = prepare_conversation, .lead = converse, .context = &self};
    bool ok = run_job(group, &settings, work, error);
    free_conversation(&self.history);
    free_reader(&self.reader);
    return ok;
}
