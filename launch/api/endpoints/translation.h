/* Builds a chat request from the body of another API, such as OpenAI's Responses or Anthropic's
 * Messages, and then reads it as any other chat.
 *
 * Those APIs have finer items than a chat's messages, and many chat templates insist that the turns
 * alternate. So items of one role that follow each other become one message. */
#ifndef LOCKSTEP_LAUNCH_API_ENDPOINTS_TRANSLATION_H
#define LOCKSTEP_LAUNCH_API_ENDPOINTS_TRANSLATION_H

#include "launch/api/call.h"
#include "launch/api/common/objects.h"

/* The fields that mean the same in a chat, and that start_translation copies. Most are this
 * server's or vLLM's additions. */
#define COMMON_FIELDS                                                                              \
    " stream temperature top_p top_k min_p seed repetition_penalty frequency_penalty"              \
    " presence_penalty logit_bias stop_token_ids ignore_eos min_tokens bad_words priority"         \
    " skip_special_tokens truncate_prompt_tokens structured_outputs chat_template_kwargs"          \
    " cache_salt "

typedef enum { NO_ROLE, SYSTEM_ROLE, USER_ROLE, ASSISTANT_ROLE, TOOL_ROLE } chat_role;

typedef struct {
    api_call *call;
    json_t *chat; /* the request so far */
    json_t *messages, *tools;
    json_t *origins; /* for each message, the name of the client's field where it begins */
    char origin[40]; /* the name of the field that is being read */
    size_t items;    /* how many of the client's messages or items have been read */
    chat_role role;  /* of the one that is being read */

    /* The last of the messages, whose text is still being collected. */
    chat_role open_role;
    ls_buffer text, reasoning;
} translation;

/* Starts a chat with the body's COMMON_FIELDS. */
translation start_translation(api_call *call, json_t *body);
/* Says that the next item of the client's list `key` is now being read. */
void start_item_of(translation *self, const char *key);

/* Sets the chat's field `chat_key` to the field `key`, if there is one. */
void copy_field(translation *self, const ls_fields *fields, const char *key, const char *chat_key);
/* Sets a field of the chat, and takes over the reference to its value. */
void set_chat_field(translation *self, const char *key, json_t *value);
/* Constrains the content to the JSON schema in the required field `schema`. */
void set_schema(translation *self, ls_fields *fields);
/* Requires a call of the tool with this name. */
void require_tool(translation *self, json_t *name);
/* Offers a function, which has its schema in the field `schema_key`. It takes over the references
 * to `name` and to `description`, which may be NULL. */
void add_tool(translation *self, ls_fields *fields, json_t *name, json_t *description,
              const char *schema_key);

/* Adds a text of the current `role`. Few templates take system text once the conversation has
 * begun, so it then becomes the user's. */
void add_text(translation *self, ls_span text);
/* Adds the field `key`, which is a string or a list of parts that `read_part` reads. */
void add_content(translation *self, ls_fields *fields, const char *key, object_reader *read_part);
/* These two add to the assistant's message. `arguments` is an object or JSON text. */
void add_reasoning(translation *self, ls_span text);
void add_tool_call(translation *self, json_t *id, json_t *name, json_t *arguments);
/* Starts a tool's result. It sets the `role`, so that the next texts become that result. */
void start_tool_result(translation *self, json_t *call_id);

/* Reads the chat into the call with `read`, unless `fields`, the client's body, has failed. Then it
 * frees the translation. An error gets the client's names for the chat's fields and messages. */
bool finish_translation(translation *self, const ls_fields *fields,
                        bool (*read)(api_call *call, json_t *chat));

#endif
