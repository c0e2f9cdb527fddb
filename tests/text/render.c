/* Renders templates and chats for the Python tests. Each line of input is a JSON object, and gets
 * one line of output:
 *
 *   {"template", "variables"} gives the text, and as "typed" its tainted bytes.
 *   {"tokenizer"} loads that file, and {"folder"} that folder's chat.
 *   {"messages", "tools", "variables", "generate", "continue"} gives the chat's text and ids,
 *   and the number of its form of calls. replies.h has further fields for such a job.
 */
#include <stdio.h>
#include <time.h>

#include "base/fields.h"
#include "tests/text/replies.h"
#include "text/chat/chat.h"
#include "text/jinja/template.h"

static ls_tokenizer *tokenizer;
static ls_chat *chat;

/* The linker replaces `time` with this fixed date: noon of 15 March 2026, UTC. */
time_t fixed_time(time_t *unused) __asm__("__wrap_time");
time_t fixed_time(time_t *unused) {
    (void)unused;
    return 1773576000;
}

static json_t *string_of(const ls_buffer *text) {
    return json_stringn(ls_contents(text).text, text->bytes);
}

static ls_value all_tainted(ls_run *r, const void *variables) {
    return ls_from_json(r, (json_t *)variables, true);
}

static json_t *render_template(json_t *job, ls_error *error) {
    ls_template *template =
        ls_template_parse(ls_string_span(json_object_get(job, "template")), error);
    ls_tainted_text output = {0};
    json_t *answer = NULL;
    if (template && ls_template_render(template, ls_default_template_limits, all_tainted,
                                       json_object_get(job, "variables"), &output, error)) {
        ls_buffer typed = {0};
        for (size_t i = 0; i < output.text.bytes; i++)
            ls_append(&typed, (ls_span){output.text.text + i, (size_t)output.taint.text[i]});
        answer =
            json_pack("{s:o, s:o}", "text", string_of(&output.text), "typed", string_of(&typed));
        free(typed.text);
    }
    ls_tainted_text_free(&output);
    ls_template_destroy(template);
    return answer;
}

static json_t *encode_chat(json_t *job, ls_error *error) {
    ls_conversation conversation = {
        .messages = json_object_get(job, "messages"),
        .tools = json_object_get(job, "tools"),
        .variables = json_object_get(job, "variables"),
        .json_bytes = json_dumpb(job, NULL, 0, JSON_COMPACT),
        .add_generation_prompt = !json_is_false(json_object_get(job, "generate")),
        .continue_final_message = json_is_true(json_object_get(job, "continue"))};
    ls_buffer text = {0};
    ls_tokens tokens = {0};
    json_t *answer = NULL;
    if (ls_chat_encode(chat, &conversation, &text, &tokens, error)) {
        json_t *ids = json_array();
        for (size_t i = 0; i < tokens.count; i++)
            json_array_append_new(ids, json_integer(tokens.ids[i]));
        ls_reply_format format = ls_chat_reply_format(chat, &conversation, ls_contents(&text));
        answer = json_pack("{s:o, s:o, s:i, s:b}", "text", string_of(&text), "ids", ids, "form",
                           format.tool_calls, "takes_tools", ls_chat_takes_tools(chat));
        bool about_replies = json_object_get(job, "replies") || json_object_get(job, "constraint");
        if (about_replies && !answer_about_replies(tokenizer, chat, format, job, answer, error)) {
            json_decref(answer);
            answer = NULL;
        }
        ls_reply_format_free(&format);
    }
    free(text.text);
    free(tokens.ids);
    return answer;
}

static json_t *run_job(json_t *job, ls_error *error) {
    const char *path = json_string_value(json_object_get(job, "tokenizer"));
    const char *folder = json_string_value(json_object_get(job, "folder"));
    if (path) {
        ls_tokenizer_destroy(tokenizer);
        return (tokenizer = ls_tokenizer_load(path, error)) ? json_object() : NULL;
    }
    if (folder && tokenizer) {
        ls_chat_destroy(chat);
        return (chat = ls_chat_load(folder, tokenizer, error)) ? json_object() : NULL;
    }
    if (json_object_get(job, "template"))
        return render_template(job, error);
    return chat ? encode_chat(job, error) : json_object();
}

int main(void) {
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, stdin) > 0;) {
        json_t *job = json_loads(line, JSON_ALLOW_NUL, NULL);
        ls_error error = {"the answer is not valid UTF-8"};
        json_t *answer = run_job(job, &error);
        if (!answer)
            answer = json_pack("{s:s}", "error", error.message);
        char *text = json_dumps(answer, JSON_COMPACT);
        puts(text);
        fflush(stdout);
        free(text);
        json_decref(answer);
        json_decref(job);
    }
    free(line);
    ls_chat_destroy(chat);
    ls_tokenizer_destroy(tokenizer);
    return 0;
}
