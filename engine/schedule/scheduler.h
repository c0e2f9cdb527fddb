/* Continuous batching: which sequences run in a step, and with which pages. Integers in, integers
 * out; no device and no MPI.
 *
 * Jobs start in the order of their arrival, when the pages for their prompts can be promised. Each
 * step gives every decoding sequence its token and shares the remaining rows among the prompts.
 * When pages run out the youngest sequence gives its own up, so the oldest always advances. It
 * later gets back what is still in the cache or on the host, and recomputes the rest.
 *
 * A step may be scheduled while the one before it is still in flight. Devices work in order, so
 * pages and slots that a flight uses may be handed on at once. */
#ifndef LOCKSTEP_ENGINE_SCHEDULE_SCHEDULER_H
#define LOCKSTEP_ENGINE_SCHEDULE_SCHEDULER_H

#include <sys/queue.h>

#include "engine/cache/pages.h"
#include "engine/schedule/step.h"
#include "lockstep/measure.h"

enum { LS_STEPS_IN_FLIGHT = 2 };

typedef struct ls_job ls_job;

typedef struct ls_sequence {
    ls_job *job;
    /* A dormant one waits for a sibling to get through the prompt, and then forks from it. */
    enum { LS_DORMANT, LS_WAITING, LS_ACTIVE, LS_ENDED } stage;
    int32_t *tokens; /* the prompt, then those committed */
    int count;
    int drawn;   /* tokens that steps in flight are choosing */
    bool parked; /* a beam between its draw and the next ls_scheduler_branch */
    int slot;
    int frequency_set; /* that its cached keys were rotated with */
    ls_pages pages;

    /* Its part in the step being composed. */
    bool considered, samples;
    int rows, first_scored, scored_rows;
    TAILQ_ENTRY(ls_sequence) link;
} ls_sequence;

/* A request: one prompt, and its samples or beams. */
struct ls_job {
    void *owner;
    int prompt_count, max_count;
    ls_sampling_params sample;
    uint64_t seed;
    ls_bias *biases;
    int bias_count;
    ls_namespace name_space;
    bool of_beams;
    int top_count;     /* the length of its draws' shortlists, or 0 */
    int scored;        /* rows of the prompt whose next token has been, or need not be, scored */
    int reached;       /* the most tokens that a sequence has had in the cache */
    int cached_tokens; /* of the prompt, that it never had to compute */
    int dormant;
    TAILQ_ENTRY(ls_job) link;
    int size;
    ls_sequence sequences[];
};

typedef struct {
    ls_step_limits limits;
    int pages, host_pages; /* of each member; the longest sequence fits */
    uint64_t hash_key;
    bool shares_prefixes; /* among jobs of one name space */
    bool pads;            /* decode steps, to ls_padded_batch */
} ls_schedule_settings;

typedef struct ls_scheduler ls_scheduler;

ls_scheduler *ls_scheduler_create(const ls_schedule_settings *settings);
/* It holds no jobs. Accepts NULL. */
void ls_scheduler_destroy(ls_scheduler *scheduler);

void ls_scheduler_set_trial(ls_scheduler *scheduler, ls_trial trial);

/* The pages that each member must have for a beam search, whose beams all run at once. */
int64_t ls_beam_pages(const ls_step_limits *limits, int prompt_tokens, int max_tokens, int beams);

/* Queues a valid request, of which it copies the prompt and all that sampling needs. */
ls_job *ls_scheduler_add(ls_scheduler *scheduler, const ls_request *request,
                         ls_namespace name_space, int top_count, void *owner);
/* Both at any time; tokens that flights draw for them are dropped. The first ends one sample, the
 * second frees a whole job. */
void ls_scheduler_end(ls_scheduler *scheduler, ls_sequence *sample);
void ls_scheduler_remove(ls_scheduler *scheduler, ls_job *job);

/* Once all of a job's beams are parked: beam i goes on from beam parents[i] with tokens[i], and
 * a beam that is a parent is its own. A beam search that has to give up its pages starts again from
 * its prompt. */
void ls_scheduler_branch(ls_scheduler *scheduler, ls_job *job, const int *parents,
                         const int32_t *tokens);

/* NULL if there is none. The others follow by their links. */
ls_job *ls_scheduler_oldest(const ls_scheduler *scheduler);
const ls_pool *ls_scheduler_pool(const ls_scheduler *scheduler);
ls_counters ls_scheduler_counters(const ls_scheduler *scheduler);

/* Writes the next step to `base` as a flight that is not in use. False if it would do nothing. */
bool ls_schedule(ls_scheduler *scheduler, int flight, void *base, ls_step_shape *shape);

typedef struct {
    ls_sequence *sequence; /* NULL if the draw has no taker */
    bool scores_prompt;
} ls_sample_owner;

/* Commits a flight's draw, oldest flight first. A sample gets the token appended. */
ls_sample_owner ls_commit(ls_scheduler *scheduler, int flight, int sample, int32_t token);

#endif
