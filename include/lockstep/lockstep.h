/* liblockstep: tensor-parallel decoding on the ranks of a group.
 *
 * Every rank creates a group (lockstep/group.h), and on it creates and loads an engine. Then rank 0
 * submits requests and steps, while the others follow, until rank 0 destroys its engine. A call out
 * of turn, or on the wrong rank, fails and changes nothing. An engine belongs to one thread: the
 * one that may call MPI. */
#ifndef LOCKSTEP_LOCKSTEP_H
#define LOCKSTEP_LOCKSTEP_H

#include <stddef.h>
#include <stdint.h>

#include "lockstep/error.h"
#include "lockstep/progress.h"
#include "lockstep/text.h"

LS_BEGIN_PUBLIC

typedef struct ls_group ls_group;
typedef struct ls_engine ls_engine;

typedef enum { LS_DEVICE_AUTO, LS_DEVICE_CPU, LS_DEVICE_CUDA } ls_device_choice;

typedef enum { LS_REPLICATE, LS_STRIPE } ls_layout;
typedef enum { LS_CACHE_BF16, LS_CACHE_FP8, LS_CACHE_INT8 } ls_cache_type;

/* Zeros keep the model's own. A latent makes its attention MLA, and KV heads make it the plain
 * kind. */
typedef struct {
    int layers, kv_heads, latent;
} ls_reshaping;

/* Zero is the default of each setting. */
typedef struct {
    const char *model; /* a folder or a hub name */
    ls_device_choice device;
    int threads;
    bool keep_binding;
    bool share_gpu;
    int max_context;                         /* tokens of a sequence */
    int max_batch;                           /* sequences that run at once */
    int max_step_tokens;                     /* of all sequences in one step */
    int most_sequences;                      /* if known; the default max_batch is no larger */
    int max_input_tokens, max_output_tokens; /* of a request */
    int max_queue;                           /* sequences that wait */
    size_t kv_bytes, kv_offload_bytes;       /* a rank */
    ls_layout kv_layout;
    ls_cache_type kv_type;
    bool no_prefix_cache;
    ls_progress progress;

    /* For measurements. */
    bool dummy_weights;
    ls_reshaping reshaping; /* of dummy weights */
    int position_limit;     /* in place of the model's */
    /* One rank holds the busiest shard of so many, and runs it without the others. */
    int shard_of;
} ls_settings;

typedef struct {
    int32_t token;
    float bias;
} ls_bias;

/* Zero turns each part off, so a zeroed sampler is greedy. */
typedef struct {
    float temperature;
    int top_k;
    float top_p, min_p;                        /* up to 1 */
    float repetition_penalty;                  /* above 1, against the tokens seen so far */
    float frequency_penalty, presence_penalty; /* off the logits of those generated */
} ls_sampler;

/* What one rank holds. */
typedef struct {
    char host[64], device[128];
    int gpu;                        /* among those that the rank sees; -1 on the CPU */
    char cpus[128], numa_nodes[32]; /* as Linux numbers them: "0-15,64-79" */
    int first_query_head, query_heads, first_kv_head, kv_heads;
    int copies; /* the most ranks that store one of its cached numbers */
    size_t weight_bytes, cache_bytes, scratch_bytes, offload_bytes;
    size_t streamed_bytes;          /* the weights that every decode step reads */
    size_t expert_bytes;            /* of which it reads those that are picked */
    double token_flops, draw_flops; /* in the layers' matrices, and in the output head */
    double token_bytes;             /* of cache, as a mean over the longest sequence */
} ls_rank_summary;

typedef struct {
    const char *folder, *family;
    uint64_t digest; /* tells checkpoints apart */
    int layers, query_heads, kv_heads, head_width, vocabulary;
    int latent_width;           /* that MLA caches in place of heads; else 0 */
    int window, experts, picks; /* 0 without any */
    bool fp8_weights;
    int64_t parameters;
    const char *rounded_from; /* the checkpoint's number type if that is not bf16, else NULL */
    ls_sampler sampler;       /* the checkpoint's defaults */
    bool samples;             /* it asks for sampling */
    int max_new_tokens;       /* its default; 0 without one */
    bool on_gpu;
    const char *device_reason;
    int max_context, max_batch, max_step_tokens;
    int64_t cache_tokens, offload_tokens;
    int64_t striped_tokens; /* that striping would hold, where replication makes copies; else 0 */
    int team_ranks;         /* that deal a sequence's pages round */
    int page_tokens;
    int ranks;
    const ls_rank_summary *rank;
} ls_summary;

typedef struct {
    /* Now. */
    int waiting, running;      /* sequences */
    int64_t held_pages, pages; /* of the cache; one that only keeps a prefix is not held */
    /* Since the start. */
    int64_t cached_tokens;   /* of prompts, that did not have to be computed */
    int64_t restored_tokens; /* that came back from the host */
    int64_t preemptions;
} ls_counters;

typedef enum { LS_RUNNING, LS_STOPPED, LS_AT_LENGTH, LS_BROKEN } ls_state;

enum { LS_MAX_TOP_LOGPROBS = 20 };

typedef struct {
    int32_t token;
    float logprob;
} ls_candidate;

/* The next token of one of a request's choices, which ends with a state other than LS_RUNNING.
 * LS_BROKEN ends the whole request: the model's logits were not finite. */
typedef struct {
    int choice;
    bool of_prompt;          /* it scores the prompt's next token, from the second on */
    int32_t token;           /* -1 if it is broken, or max_tokens is 0 */
    float logprob;           /* if asked for; under the model's unmodified distribution */
    float score;             /* of a beam, with its last token */
    const ls_candidate *top; /* the likeliest tokens, best first; valid during the call */
    int top_count;
    const char *text; /* UTF-8, not terminated, valid during the call */
    size_t text_bytes;
    int cached_tokens; /* of the prompt */
    ls_state state;
    bool last; /* the request is gone after this call */
} ls_event;

/* It needs a prompt, max_tokens and on_event. Zero is the default of the rest. */
typedef struct {
    const int32_t *prompt;
    size_t prompt_tokens;
    int max_tokens;
    ls_sampler sampler;
    uint64_t seed;
    int choices; /* samples, or the best beams; 0 is 1 */
    /* Above 1, a beam search, whose events all come at its end. It uses neither the sampler, nor
     * biases, nor stop strings. */
    int beam_width;
    float length_penalty; /* beams rank by logprob / length^this */
    const char *tenant;   /* only requests of one tenant share prefixes; NULL is one too */
    bool logprobs, prompt_logprobs, ignore_eos;
    int top_logprobs;      /* candidates beside each logprob */
    const ls_bias *biases; /* of distinct tokens */
    int bias_count;
    const int32_t *stop_tokens;
    int stop_token_count;
    const ls_tokenizer *tokenizer; /* NULL: no text, and no stop strings */
    const char *const *stops;
    int stop_count;
    /* Called from ls_engine_step. It may cancel requests, but must not destroy the engine. */
    void (*on_event)(void *context, const ls_event *event);
    void *context;
} ls_request;

/* Collective: both fail on all ranks or on none. `create` finds the model, checks it, opens the
 * devices and sizes their memory; `load` takes that memory and reads the weights. A group
 * has one engine at a time. */
ls_engine *ls_engine_create(ls_group *group, const ls_settings *settings, ls_error *error);
bool ls_engine_load(ls_engine *engine, ls_error *error);
/* Collective, and accepts NULL. On rank 0 it drops unfinished requests and releases the followers.
 * Another rank that has not followed yet does so first. */
void ls_engine_destroy(ls_engine *engine);

/* Lives as long as the engine. */
const ls_summary *ls_engine_summary(const ls_engine *engine);

/* Whether the engine could ever run the request; it need not be loaded yet. Any thread may
 * ask. */
bool ls_engine_check(const ls_engine *engine, const ls_request *request, ls_error *error);
/* Copies the request, except for the tokenizer, or refuses it and changes nothing. */
bool ls_engine_submit(ls_engine *engine, const ls_request *request, ls_error *error);
/* Drops the requests that have this context, and frees their pages. They get no more events. */
void ls_engine_cancel(ls_engine *engine, const void *context);
/* The requests that are waiting or running. While there are none, the other ranks sleep. */
int ls_engine_requests(const ls_engine *engine);
/* While it is, every request is refused. */
bool ls_engine_queue_is_full(const ls_engine *engine);
ls_counters ls_engine_counters(const ls_engine *engine);

/* If one of these two fails in its turn, the other ranks are stuck: call ls_group_abort. */

/* On rank 0: advances the requests, and calls their on_event. */
bool ls_engine_step(ls_engine *engine, ls_error *error);
/* On the other ranks: takes part in rank 0's steps, and returns when that destroys its engine. */
bool ls_engine_follow(ls_engine *engine, ls_error *error);

LS_END_PUBLIC

#endif
