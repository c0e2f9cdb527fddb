/* The jobs of render.c that are about a conversation's reply. */
#ifndef LOCKSTEP_TESTS_TEXT_REPLIES_H
#define LOCKSTEP_TESTS_TEXT_REPLIES_H

#include <jansson.h>

#include "lockstep/chat.h"

/* Adds to `answer` what the job asks for:
 *
 *   "replies", a list of texts, which go through the tokenizer as generated text does. They give
 *   "generated", the texts after that, and "whole" and "streamed", their parts with calls taken
 *   whole or in pieces.
 *   "constraint" gives "accepted", which tells for each reply whether the grammar matches it, or is
 *   null if there is no grammar.
 *   "samples", a count, takes that many random texts of the grammar as the replies. They are mostly
 * made of the list "phrases".
 *
 * It fails if a reply has other parts when it comes a byte at a time, or with "every_cut" when it
 * is cut in two at any byte. */
bool answer_about_replies(const ls_tokenizer *tokenizer, const ls_chat *chat,
                          ls_reply_format format, json_t *job, json_t *answer, ls_error *error);

#endif
