/* Hands a sampled token to the caller: detokenises it, checks for stop strings, and calls the
 * request's on_event. Text is made only on rank 0, whichever replica has sampled the token. */
#ifndef LOCKSTEP_ENGINE_RUNTIME_EVENTS_H
#define LOCKSTEP_ENGINE_RUNTIME_EVENTS_H

#include "lockstep/lockstep.h"
#include "text/output/detokenizer.h"

/* The events of one request. */
typedef struct {
    int choices, unfinished_choices;
    ls_detokenizer **detokenizers; /* [choice]; NULL without a tokenizer */
    bool wants_text;        /* if not, any detokenisers serve only the checkpoint's stop strings */
    int request_stop_count; /* the detokenisers' first stop strings; the rest are the checkpoint's
                             */
    bool keeps_stop_token;  /* a stop token has text, like any other */
    void (*on_event)(void *context, const ls_event *event);
    void *context;
    bool cancelled; /* on_event is not called any more */
} ls_event_stream;

/* Returns a stream whose events have no text, and which knows no stop strings. */
ls_event_stream ls_event_stream_create(const ls_request *request);
/* Returns a stream that has text if the request has a tokenizer, and that ends a choice at the
 * request's and the checkpoint's stop strings. */
ls_event_stream ls_event_stream_create_with_text(const ls_engine *engine,
                                                 const ls_request *request);
void ls_event_stream_free(ls_event_stream *stream);

/* Adds to the event its text (a prompt token has none) and whether it is the request's last, and
 * passes it to on_event. Returns its state, which a stop string may have turned into LS_STOPPED. */
ls_state ls_emit_event(ls_event_stream *stream, ls_event event);

#endif
