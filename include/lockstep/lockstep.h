/* liblockstep: tensor-parallel LLM decoding on the ranks of an MPI job.
 *
 * Every rank creates a group (lockstep/group.h), creates an engine on it, and loads the engine.
 * Rank 0 then submits requests and calls ls_engine_step. The other ranks call ls_engine_follow,
 * which returns when rank 0 destroys its engine.
 *
 * A call that is made in the wrong order, or on the wrong rank, fails and changes nothing. An
 * engine must be used from one thread only: the thread that may call MPI.
 *
 * With several replicas the calls are the same, and rank 0 spreads the requests over them. It then
 * runs its own replica's steps on a second thread, which calls MPI while the engine has requests.
 * So MPI needs MPI_THREAD_SERIALIZED, or MPI_THREAD_MULTIPLE if rank 0 calls it meanwhile. */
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
typedef struct ls_grammar ls_grammar; /* see lockstep/grammar.h */

typedef enum { LS_DEVICE_AUTO, LS_DEVICE_CPU, LS_DEVICE_CUDA } ls_device_choice;

/* What happens when several ranks need the same KV head. With LS_REPLICATE each of them stores a
 * copy. With LS_STRIPE they split its tokens, page by page (context parallelism).
 *
 * LS_LAYOUT_AUTO replicates, unless only striping holds one sequence of the longest context, or the
 * load. The settings state a load if they give a context, and max_batch or most_sequences: it is
 * that many sequences of that length. With LS_DETERMINISM_ON it always replicates. */
typedef enum { LS_LAYOUT_AUTO, LS_REPLICATE, LS_STRIPE } ls_layout;
typedef enum { LS_CACHE_BF16, LS_CACHE_FP8, LS_CACHE_INT8 } ls_cache_type;
/* The format to which loading converts the weights. LS_WEIGHTS_AUTO keeps the checkpoint's. */
typedef enum { LS_WEIGHTS_AUTO, LS_WEIGHTS_BF16, LS_WEIGHTS_FP8, LS_WEIGHTS_INT4 } ls_weight_type;
/* How GPUs add up their partial sums. LS_ALL_REDUCE_AUTO takes the fastest way that works. */
typedef enum { LS_ALL_REDUCE_AUTO, LS_ALL_REDUCE_NCCL } ls_all_reduce_choice;
/* Whether tokens and logprobs must be the same, to the bit, at every rank count, batch size, chunk
 * size and cache state. LS_DETERMINISM_AUTO turns that on where it costs almost nothing. */
typedef enum { LS_DETERMINISM_AUTO, LS_DETERMINISM_ON, LS_DETERMINISM_OFF } ls_determinism;

/* Overrides the model's shape, for experiments. A zero keeps the model's own value. Setting
 * `latent` turns the attention into MLA of that width, and setting `kv_heads` turns it into MHA,
 * GQA or MQA. */
typedef struct {
    int layers, kv_heads, latent;
    /* The last of every so many layers has full attention, and the others are Gated DeltaNet
     * layers. 4 makes a hybrid like Qwen3.5, and 1 gives every layer full attention. */
    int full_attention_interval;
} ls_reshaping;

static inline bool ls_is_reshaped(ls_reshaping reshaping) {
    return reshaping.layers || reshaping.kv_heads || reshaping.latent ||
           reshaping.full_attention_interval;
}

/* Only `model` is required. A zero selects a setting's default. */
typedef struct {
    const char *model; /* a folder, or a name on the Hugging Face hub */
    ls_weight_type weights;
    ls_device_choice device;
    /* The ranks form this many equal tensor-parallel groups, each with a copy of the model, and
     * each within a node where it can be. The default is 1. */
    int replicas;
    ls_all_reduce_choice all_reduce;
    ls_determinism determinism;
    int sequence_parallel_tokens; /* the smallest prefill step in which GPUs exchange bf16 */
    int threads;                  /* of each CPU rank */
    bool keep_binding;            /* keep the CPU binding that the launcher has set */
    bool share_gpu;               /* let several ranks use one GPU; slow, and meant for tests */
    int max_context;              /* tokens in a sequence, prompt and output together */
    int max_batch;                /* sequences that run at once, in each replica */
    int max_step_tokens; /* the token budget of a step; longer prompts are prefilled in chunks */
    int most_sequences;  /* in the whole workload, if that is known; caps the default max_batch */
    int max_input_tokens, max_output_tokens; /* limits for each request */
    int max_queue;                           /* sequences that may wait, over all replicas */
    /* For each rank: the KV cache's size, and the host memory for pages evicted from it. */
    size_t kv_bytes, kv_offload_bytes;
    /* The most that the engine takes of a GPU's whole memory, or of the host's free memory, from 0
     * to 1. By default it may take all that is free. */
    float memory_share;
    ls_layout kv_layout;
    ls_cache_type kv_type;
    bool no_prefix_cache;
    /* Speculative decoding's drafter: "off", "ngram", "mtp", or the folder or hub name of a smaller
     * model or an EAGLE-3 head. */
    const char *draft;
    ls_weight_type draft_weights; /* as `weights`, for the drafter; "mtp" defaults to `weights` */
    int draft_tokens;             /* for each step of a sequence; by default the engine chooses */
    ls_progress progress;         /* of downloading and loading */

    /* The rest is for benchmarks. */
    bool dummy_weights;     /* use random weights, and read only config.json */
    ls_reshaping reshaping; /* needs dummy_weights */
    /* Needs dummy_weights. If positive, each draft is accepted with this probability, whatever its
     * token, as long as those before it were. */
    float draft_acceptance;
    int position_limit; /* overrides the model's maximum context */
    /* In a job of one rank: run only the largest shard of a job of this many, without collectives.
     */
    int shard_of;
} ls_settings;

/* An entry of OpenAI's logit_bias. */
typedef struct {
    int32_t token;
    float bias;
} ls_bias;

/* Sampling parameters. A zero turns each one off, so a zeroed sampler is greedy. */
typedef struct {
    float temperature;
    int top_k;
    float top_p, min_p;       /* at most 1 */
    float repetition_penalty; /* above 1 discourages the tokens of the prompt and the output */
    float frequency_penalty, presence_penalty; /* subtracted from generated tokens' logits */
} ls_sampler;

/* One rank's device and its shard of the model. */
typedef struct {
    int job_rank; /* in the group's communicator; only an engine's summary has it */
    char host[64], device[128];
    int gpu;                        /* its index among the rank's visible GPUs; -1 on the CPU */
    char cpus[128], numa_nodes[32]; /* as Linux lists them: "0-15,64-79" */
    int first_query_head, query_heads, first_kv_head, kv_heads;
    int copies; /* how many ranks store the most replicated of its KV heads */
    size_t weight_bytes, cache_bytes, scratch_bytes, offload_bytes;
    size_t drafter_weight_bytes; /* a model drafter's part of weight_bytes */
    size_t streamed_bytes;       /* weights that every decode step reads */
    size_t expert_bytes; /* weights of all experts; a step reads only those that it routes to */
    /* FLOPs for each token in the layers' matrices, and for each sampled token in the LM head. */
    double token_flops, draw_flops;
    double token_bytes; /* KV cache for each token, averaged over a sequence of the full context */
    size_t state_bytes; /* KV cache for each sequence's recurrent state; 0 if the model has none */
} ls_rank_summary;

/* The model, and the sizes that the engine has chosen for it. They hold for each replica. */
typedef struct {
    const char *folder, *family;
    uint64_t digest; /* of the configs and samples of the weights; see ls_engine_load_with_digest */
    int layers, query_heads, kv_heads, head_width, vocabulary;
    int linear_attention_layers; /* the Gated DeltaNet layers of a hybrid model; else 0 */
    int latent_width;            /* of MLA's cached latent; 0 for other kinds of attention */
    /* The sliding window, the number of experts, and the experts for each token; 0 without them. */
    int window, experts, picks;
    /* The format in which the devices hold most of the layers' weights: "bf16", "fp8", "int4" or
     * "mxfp4". */
    const char *weight_format;
    bool fp8_weights; /* whether that format is "fp8" */
    int64_t parameters;
    const char *rounded_from; /* the weights' stored type, if loading rounds it to bf16; or NULL */
    ls_sampler sampler;       /* the defaults of generation_config.json */
    bool samples;             /* its do_sample */
    int max_new_tokens;       /* its max_new_tokens; 0 if it has none */
    bool on_gpu;
    const char *device_reason; /* why this kind of device was chosen */
    const char *all_reduce;    /* which all-reduce was chosen, and why; or NULL */
    bool deterministic;        /* see ls_determinism */
    const char *drafter;       /* "off", "ngram", "mtp", "model" or "eagle3" */
    int most_draft_tokens;     /* for one step of a sequence */
    int max_context, max_batch, max_step_tokens;
    ls_layout kv_layout;                  /* the one in use, so never LS_LAYOUT_AUTO */
    int64_t cache_tokens, offload_tokens; /* the capacity of the KV cache and of its host memory */
    int64_t striped_tokens; /* what cache_tokens would be with LS_STRIPE, if that is more; else 0 */
    int team_ranks;         /* context-parallel size: ranks that split one KV head's tokens */
    int page_tokens;        /* tokens in a page (block) of the KV cache */
    int ranks;              /* of one replica: the tensor-parallel size */
    int replicas;
    const ls_rank_summary *rank; /* [replicas][ranks] */
} ls_summary;

typedef struct {
    /* The current state. */
    int waiting, running; /* sequences */
    /* KV cache pages in use, and in all. A page that only the prefix cache keeps counts as free. */
    int64_t held_pages, pages;
    /* Totals since the start. */
    int64_t requests;        /* that a replica has been given to run */
    int64_t cached_tokens;   /* prompt tokens that were found in the prefix cache */
    int64_t restored_tokens; /* tokens that were copied back from host memory */
    int64_t preemptions;
    /* Speculative decoding: the drafts that were verified, their tokens, and the accepted ones. */
    int64_t drafts, draft_tokens, accepted_tokens;
} ls_counters;

static inline ls_counters ls_add_counters(ls_counters a, ls_counters b) {
    a.waiting += b.waiting;
    a.running += b.running;
    a.held_pages += b.held_pages;
    a.pages += b.pages;
    a.requests += b.requests;
    a.cached_tokens += b.cached_tokens;
    a.restored_tokens += b.restored_tokens;
    a.preemptions += b.preemptions;
    a.drafts += b.drafts;
    a.draft_tokens += b.draft_tokens;
    a.accepted_tokens += b.accepted_tokens;
    return a;
}

/* LS_STOPPED and LS_AT_LENGTH are OpenAI's finish reasons "stop" and "length". LS_BROKEN ends all
 * choices of the request. Either the model's logits were NaN or infinite, or the event has a
 * `constraint_error`. */
typedef enum { LS_RUNNING, LS_STOPPED, LS_AT_LENGTH, LS_BROKEN } ls_state;

enum { LS_MAX_TOP_LOGPROBS = 20 };

typedef struct {
    int32_t token;
    float logprob;
} ls_candidate;

/* The next token of one choice of a request. The pointers are valid only during the callback. */
typedef struct {
    int choice;
    bool of_prompt; /* this is a prompt token's logprob; they start with the second token */
    int32_t token;  /* -1 if the choice ends without one, as with LS_BROKEN or max_tokens 0 */
    float logprob;  /* if requested; before temperature, penalties and filters */
    float score;    /* a beam's final score, which comes with its last token */
    const ls_candidate *top; /* the top logprobs, best first */
    int top_count;
    const char *text; /* the new text, in UTF-8 and without a terminating NUL */
    size_t text_bytes;
    int cached_tokens;                    /* prompt tokens that were found in the prefix cache */
    int accepted_drafts, rejected_drafts; /* the choice's draft tokens so far */
    float running_s;  /* the seconds since the request left the queue and began its prefill */
    int matched_stop; /* 1 + the index in `stops` of the string that has ended the choice, or 0 */
    /* With LS_BROKEN: why the grammar, bad_words and min_tokens left no token to choose. NULL if
     * the logits were at fault. */
    const char *constraint_error;
    ls_state state; /* anything but LS_RUNNING ends the choice */
    bool last;      /* this is the last event of the whole request */
} ls_event;

/* A run of tokens that must not be generated: its last token is banned after the others. */
typedef struct {
    const int32_t *tokens;
    int token_count;
} ls_bad_word;

/* The prompt, max_tokens and on_event are required. A zero selects the default of the others. */
typedef struct {
    const int32_t *prompt;
    size_t prompt_tokens;
    int max_tokens;
    ls_sampler sampler;
    uint64_t seed;
    int choices; /* OpenAI's n: the number of samples, or of best beams; 0 means 1 */
    /* Above 1, this selects beam search. Its events all come when the search ends. It ignores the
     * sampler, and cannot be combined with biases, stop strings, min_tokens, bad_words or a
     * grammar. */
    int beam_width;
    float length_penalty; /* beams are ranked by logprob / length^length_penalty */
    /* Only requests with the same tenant share cached prefixes. NULL counts as a tenant too. */
    const char *tenant;
    bool logprobs, prompt_logprobs;
    bool ignore_eos;       /* also ignores the checkpoint's own stop strings */
    int top_logprobs;      /* the number of likeliest tokens to report with each logprob */
    const ls_bias *biases; /* at most one for each token */
    int bias_count;
    const int32_t *stop_tokens;
    int stop_token_count;
    const ls_tokenizer *tokenizer; /* if NULL, events have no text and `stops` cannot be used */
    const char *const *stops;
    int stop_count;
    bool keeps_stop_string;    /* the text includes the stop string or stop token that ended it */
    bool keeps_special_tokens; /* the text spells out special tokens */
    int min_tokens;            /* no stop condition applies before this many tokens */
    const ls_bad_word *bad_words;
    int bad_word_count;
    const ls_grammar *grammar; /* constrains the output; the engine takes a reference of its own */
    int priority;              /* lower values start earlier, and are preempted later */
    /* Called from ls_engine_step. It may cancel requests, but must not destroy the engine. */
    void (*on_event)(void *context, const ls_event *event);
    void *context;
} ls_request;

/* Finds or downloads the model, checks it, opens the devices and plans their memory. A group has
 * one engine at a time. Collective: it returns NULL on all ranks, with the same error, or on none.
 */
ls_engine *ls_engine_create(ls_group *group, const ls_settings *settings, ls_error *error);
/* Allocates all device memory and reads the weights. Collective: it fails on all ranks or on none.
 */
bool ls_engine_load(ls_engine *engine, ls_error *error);
/* Does what ls_engine_load does, and also sets *digest to a hash of every byte of the tensors that
 * the model uses. That makes loading a few percent slower. The hash is the same at any rank count
 * and on any device, and is 0 with dummy weights. It is not cryptographic. A rank that does not
 * need the result may pass NULL, or call ls_engine_load. */
bool ls_engine_load_with_digest(ls_engine *engine, uint64_t *digest, ls_error *error);
/* Collective, and accepts NULL. On rank 0 it drops unfinished requests and makes the other ranks
 * return from ls_engine_follow. On a rank that has not called ls_engine_follow, it calls it first.
 */
void ls_engine_destroy(ls_engine *engine);

/* The result is valid until the engine is destroyed. */
const ls_summary *ls_engine_summary(const ls_engine *engine);

/* Checks that the request is valid and fits the engine's limits, without submitting it. The engine
 * need not be loaded yet, and any thread may call this. */
bool ls_engine_check(const ls_engine *engine, const ls_request *request, ls_error *error);
/* Queues a copy of the request. Only the tokenizer is not copied, and must outlive the request. If
 * the request is refused, nothing has changed. */
bool ls_engine_submit(ls_engine *engine, const ls_request *request, ls_error *error);
/* Drops the requests that have this context, and frees their pages. They get no more events. */
void ls_engine_cancel(ls_engine *engine, const void *context);
/* The number of waiting and running requests. While it is 0, the other ranks sleep. */
int ls_engine_requests(const ls_engine *engine);
/* While the queue is full, ls_engine_submit refuses every request. */
bool ls_engine_queue_is_full(const ls_engine *engine);
/* The sums over all replicas, and one replica's own counters. */
ls_counters ls_engine_counters(const ls_engine *engine);
ls_counters ls_engine_replica_counters(const ls_engine *engine, int replica);

/* If one of the next two fails although it was called correctly, the other ranks are left waiting
 * in a collective. End the job with ls_group_abort. */

/* On rank 0: runs one step of continuous batching, and calls on_event for the new tokens. Several
 * replicas step by themselves; the call then hands them requests and delivers the tokens that have
 * come back. It waits a few milliseconds at most, or, after the last request, for a step. */
bool ls_engine_step(ls_engine *engine, ls_error *error);
/* On the other ranks: takes part in rank 0's steps, and returns when rank 0 destroys its engine. */
bool ls_engine_follow(ls_engine *engine, ls_error *error);

LS_END_PUBLIC

#endif
