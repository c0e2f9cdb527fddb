#include "launch/chat/conversation.h"

#include "base/numbers.h"
#include "launch/api/request_output.h"
#include "text/unicode.h"

/* Old turns are dropped unless the reply has this many tokens of room, or a quarter of the context.
 */
enum { REPLY_ROOM_TOKENS = 4096 };

static json_t *message_json(const char *role, ls_span text) {
    return json_pack("{s:s, s:o}", "role", role, "content", to_json_string(text));
}

static bool is_utf8(ls_span text) {
    return ls_utf8_valid_bytes(text) == text.bytes;
}

bool start_conversation(conversation *self, const char *system_prompt, ls_error *error) {
    *self = (conversation){.turns = json_array()};
    if (!system_prompt)
        return true;
    self->system = message_json("system", ls_span_of(system_prompt));
    return is_utf8(ls_span_of(system_prompt)) || ls_fail(error, "--system is not UTF-8 text");
}

void free_conversation(conversation *self) {
    json_decref(self->system);
    json_decref(self->turns);
}

/* Reads a request with the system message, the turns from `first_turn` on, and the new message. */
static bool read_from_turn(const conversation *self, request_reader *reader, size_t first_turn,
                           ls_span message, parsed_request *request, ls_error *error) {
    json_t *messages = json_pack("[O*]", self->system);
    for (size_t turn = first_turn; turn < json_array_size(self->turns); turn++)
        json_array_extend(messages, json_array_get(self->turns, turn));
    json_array_append_new(messages, message_json("user", message));
    json_t *body = json_pack("{s:o}", "messages", messages);
    free_request(request);
    bool ok = read_request(reader, body, FOR_CHAT, request, error);
    json_decref(body);
    return ok;
}

/* Returns the tokens that the context leaves for the reply, which may be negative. */
static int64_t reply_room(const request_reader *reader, const parsed_request *request) {
    return reader->max_context - (int64_t)request->prompts->tokens.count;
}

/* Finds, by binary search, the fewest turns to drop so that the reply has `room_tokens`, or else
 * all of them. Dropping none is known to leave less. */
static bool find_turns_to_drop(const conversation *self, request_reader *reader, ls_span message,
                               int room_tokens, size_t *dropped_turns, ls_error *error) {
    size_t too_few = 0, enough = json_array_size(self->turns);
    parsed_request trial = {0};
    bool ok = true;
    while (ok && too_few + 1 < enough) {
        size_t middle = (too_few + enough) / 2;
        ok = read_from_turn(self, reader, middle, message, &trial, error);
        if (ok && reply_room(reader, &trial) >= room_tokens)
            enough = middle;
        else
            too_few = middle;
    }
    free_request(&trial);
    *dropped_turns = enough;
    return ok;
}

bool request_reply(const conversation *self, request_reader *reader, ls_span message,
                   parsed_request *request, size_t *dropped_turns, ls_error *error) {
    *request = (parsed_request){0};
    *dropped_turns = 0;
    if (!is_utf8(message))
        return ls_fail(error, "the message is not UTF-8 text");
    if (!read_from_turn(self, reader, 0, message, request, error))
        return false;
    int room_tokens = LS_MAX(LS_MIN(REPLY_ROOM_TOKENS, reader->max_context / 4), 1);
    /* Dropping turns makes the prefix cache miss, so it makes twice the room, to happen seldom. */
    if (reply_room(reader, request) < room_tokens && json_array_size(self->turns) > 0 &&
        !(find_turns_to_drop(self, reader, message, 2 * room_tokens, dropped_turns, error) &&
          read_from_turn(self, reader, *dropped_turns, message, request, error)))
        return false;
    if (reply_room(reader, request) < 1)
        return ls_fail(error,
                       "the message is too long: its prompt alone has %zu tokens, and the context "
                       "holds %d with the reply",
                       request->prompts->tokens.count, reader->max_context);
    request->prompts->max_tokens =
        (int)LS_MIN(request->prompts->max_tokens, reply_room(reader, request));
    return true;
}

void add_turn(conversation *self, ls_span message, ls_span reply, size_t dropped_turns) {
    for (size_t i = 0; i < dropped_turns; i++)
        json_array_remove(self->turns, 0);
    json_array_append_new(self->turns, json_pack("[o, o]", message_json("user", message),
                                                 message_json("assistant", reply)));
}
