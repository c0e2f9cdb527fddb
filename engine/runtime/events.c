#include "engine/runtime/events.h"

#include <stdlib.h>

#include "base/host.h"
#include "engine/runtime/engine.h"

ls_event_stream ls_event_stream_create(const ls_request *request) {
    return (ls_event_stream){.choices = LS_MAX(request->choices, 1),
                             .unfinished_choices = LS_MAX(request->choices, 1),
                             .on_event = request->on_event,
                             .context = request->context};
}

ls_event_stream ls_event_stream_create_with_text(const ls_engine *engine,
                                                 const ls_request *request) {
    ls_event_stream stream = ls_event_stream_create(request);
    stream.wants_text = request->tokenizer != NULL;
    stream.keeps_stop_token = request->keeps_stop_string;
    int request_stop_count = stream.request_stop_count = request->stop_count;
    int stop_count = request_stop_count + ls_checkpoint_stop_string_count(engine, request);
    if (!request->tokenizer && stop_count == 0)
        return stream;
    const char **stop_strings = ls_alloc(stop_count, sizeof(char *));
    for (int i = 0; i < stop_count; i++)
        stop_strings[i] = i < request_stop_count
                              ? request->stops[i]
                              : engine->config.stop_strings[i - request_stop_count];
    const ls_tokenizer *tokenizer = request->tokenizer ? request->tokenizer : engine->tokenizer;
    stream.detokenizers = ls_alloc(stream.choices, sizeof(ls_detokenizer *));
    stream.detokenizers[0] = ls_detokenizer_create(tokenizer, stop_strings, stop_count);
    ls_detokenizer_set_options(
        stream.detokenizers[0],
        (ls_detokenizer_options){.keeps_stop_string = request->keeps_stop_string,
                                 .keeps_special_tokens = request->keeps_special_tokens,
                                 .min_tokens = request->min_tokens});
    for (int i = 1; i < stream.choices; i++)
        stream.detokenizers[i] = ls_detokenizer_fork(stream.detokenizers[0]);
    free((void *)stop_strings);
    return stream;
}

void ls_event_stream_free(ls_event_stream *stream) {
    for (int i = 0; stream->detokenizers && i < stream->choices; i++)
        ls_detokenizer_destroy(stream->detokenizers[i]);
    free((void *)stream->detokenizers);
}

/* Detokenises the event's token into its text, and marks the event as stopped if the text completes
 * a stop string. A choice's last event also gets the text that the
 * detokeniser held back. Returns a buffer for the caller to free after the event, or NULL. */
static char *add_text(const ls_event_stream *stream, ls_event *event) {
    ls_detokenizer *detokenizer = stream->detokenizers[event->choice];
    ls_text_delta piece = {.text = ""};
    if (event->token != LS_NO_TOKEN && (event->state != LS_STOPPED || stream->keeps_stop_token))
        piece = ls_detokenizer_push(detokenizer, event->token);
    char *joined = NULL;
    if (event->state != LS_RUNNING && !piece.stopped) {
        joined = ls_copy(piece.text, piece.bytes, 1);
        ls_text_delta held_back = ls_detokenizer_finish(detokenizer);
        joined = ls_resize(joined, piece.bytes + held_back.bytes, 1);
        if (held_back.bytes > 0)
            memcpy(joined + piece.bytes, held_back.text, held_back.bytes);
        piece = (ls_text_delta){
            .text = joined, .bytes = piece.bytes + held_back.bytes, .stopped = held_back.stopped};
    }
    event->text = piece.text;
    event->text_bytes = piece.bytes;
    event->state = piece.stopped ? LS_STOPPED : event->state;
    int stop = ls_detokenizer_matched_stop(detokenizer);
    event->matched_stop = stop < stream->request_stop_count ? stop + 1 : 0;
    return joined;
}

ls_state ls_emit_event(ls_event_stream *stream, ls_event event) {
    event.text = "";
    bool has_text = stream->detokenizers && !event.of_prompt && event.state != LS_BROKEN;
    char *text_to_free = has_text ? add_text(stream, &event) : NULL;
    if (!stream->wants_text)
        event.text_bytes = 0;
    if (event.state == LS_BROKEN)
        stream->unfinished_choices = 0;
    else if (event.state != LS_RUNNING)
        stream->unfinished_choices--;
    event.last = stream->unfinished_choices == 0;
    if (!stream->cancelled)
        stream->on_event(stream->context, &event);
    free(text_to_free);
    return event.state;
}
