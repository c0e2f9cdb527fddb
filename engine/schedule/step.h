/* A step: all that the ranks need to know for one forward pass, in one flat block. Rank 0's
 * scheduler writes it, MPI broadcasts it, and each rank copies it to its device as it is. Its size
 * follows what changed, not the length of the contexts. */
#ifndef LOCKSTEP_ENGINE_SCHEDULE_STEP_H
#define LOCKSTEP_ENGINE_SCHEDULE_STEP_H

#include "engine/cache/tables.h"
#include "kernels/sampling.h"

typedef struct {
    int rows, spans, decode_spans, samples;
    int page_writes, cleared_slots, penalty_writes;
    int copies, loads, stores;
    int top_count;      /* the length of the shortlists; 0 if no draw wants one */
    unsigned passes;    /* bit i: some draw takes sampling pass i */
    bool filters;       /* some draw has a filter */
    bool hollow, timed; /* see ls_trial */
} ls_step_shape;

/* The first four arrays lie where rows, spans and draws alone put them, so graphs find them. The
 * others name pages and tokens of the whole job, and each rank keeps and renumbers its own. */
typedef struct {
    ls_row *rows;
    ls_row_span *spans;
    ls_sampling_params *samples;
    int32_t *sample_rows;
    ls_write *page_writes;    /* into [table][slot][table_width] */
    int32_t *cleared_slots;   /* whose marks start anew */
    ls_write *penalty_writes; /* into words [slot][vocabulary][2]*/
    ls_page_move *copies;     /* before the pass */
    ls_page_move *loads;      /* from the host, beside the pass; the next step may read them */
    ls_page_move *stores;     /* to the host, after the loads */
    size_t bytes;
} ls_step;

/* The bounds of a run, on which the scheduler and the ranks agree. */
typedef struct {
    int slots; /* sequences that run at once */
    int rows;
    int samples;     /* more than slots, for scoring prompts */
    int table_width; /* pages of the longest sequence */
    int vocabulary;
    int cp_size; /* of a team */
    ls_tables tables;
    int short_tokens; /* a longer sequence has the second set of RoPE frequencies; 0: there is one
                       */
} ls_step_limits;

/* Lays a step over `base`; with NULL, only `bytes` is of use. */
ls_step ls_step_at(void *base, const ls_step_shape *shape);
/* Beyond a page or two for each span, for sequences that take up a prefix or fork. */
int ls_bulk_page_writes(const ls_step_limits *limits);
ls_step_shape ls_largest_step(const ls_step_limits *limits);

/* Graphs exist for some batch sizes only. This is the next of them. */
int ls_padded_batch(int sequences, int slots);
/* Fills a step of one row a span with padding, from row `first` to its end. */
void ls_pad_step(const ls_step *step, const ls_step_shape *shape, int first);

#endif
