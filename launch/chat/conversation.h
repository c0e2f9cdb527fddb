/* The messages of a conversation, and the request for its next reply. */
#ifndef LOCKSTEP_LAUNCH_CHAT_CONVERSATION_H
#define LOCKSTEP_LAUNCH_CHAT_CONVERSATION_H

#include "launch/api/request.h"

typedef struct {
    json_t *system; /* the system message, or NULL */
    json_t *turns;  /* a list of turns, each a list of the user's message and the reply */
} conversation;

/* `system_prompt` may be NULL. Free the conversation afterwards, also after a failure. */
bool start_conversation(conversation *self, const char *system_prompt, ls_error *error);
void free_conversation(conversation *self);

/* Reads the request for a reply to `message`. If the context would leave too little room for the
 * reply, the request leaves out the oldest turns, and *dropped_turns is their number. The caller
 * frees `request`, also after a failure. */
bool request_reply(const conversation *self, request_reader *reader, ls_span message,
                   parsed_request *request, size_t *dropped_turns, ls_error *error);
/* Adds a turn, and forgets the turns that its request has left out. */
void add_turn(conversation *self, ls_span message, ls_span reply, size_t dropped_turns);

#endif
