/* Chooses, on the host, the order of prefill attention's sections and the number of splits of each.
 * prefill_plan.cuh explains sections, jobs and splits.
 *
 * It tries a few numbers of jobs that would fill the GPU, estimates for each how long the busiest
 * block would take, and keeps the best. The plan depends only on the batch's shape and the GPU. */
#ifndef LOCKSTEP_KERNELS_CUDA_PREFILL_PLANNER_CUH
#define LOCKSTEP_KERNELS_CUDA_PREFILL_PLANNER_CUH

#include <algorithm>

#include "kernels/cuda/prefill_plan.cuh"

/* Estimates of costs, in the time that a block takes for SPLIT_UNIT_KEYS keys: to start and finish
 * a job, to write and read back its partial results, and to launch the merge. */
constexpr int JOB_COST = 1, PARTIAL_COST = 1, MERGE_COST = 2;
constexpr int MIN_SPLIT_UNITS = 2;
/* Splitting aims at no more than this many jobs for each block that the GPU runs at once. */
constexpr int MAX_SPLIT_ROUNDS = 6;
constexpr int MAX_RESIDENT_BLOCKS = 1024;

/* Collects sections, and turns them into a plan. */
class prefill_planner {
    struct sized_section {
        prefill_section section;
        int units; /* its keys, in SPLIT_UNIT_KEYS */
        int jobs;  /* before any split */
    };

    const ls_batch &batch;
    const ls_attention &op;
    int block_queries, resident_blocks;
    sized_section sections[prefill_plan::MAX_SECTIONS];
    int count = 0;
    int64_t total_units = 0; /* of all the jobs */

    /* The splits that a section gets if all the work is to make at most `target_jobs` equal jobs.
     * Rounding down keeps a few jobs too many from starting another round. */
    int splits_for(const sized_section &sized, int target_jobs) const {
        int share = total_units ? (int64_t)sized.units * target_jobs / total_units : 0;
        return LS_MAX(LS_MIN(share, sized.units / MIN_SPLIT_UNITS), 1);
    }

    size_t partials_bytes(int target_jobs) const {
        size_t rows = 0;
        for (int i = 0; i < count; i++) {
            int splits = splits_for(sections[i], target_jobs);
            rows += splits > 1 ? splits * sections[i].section.rows : 0;
        }
        return ls_partials_bytes(rows * op.query_heads, op.kv.value_width);
    }

    /* The cost of the busiest block's jobs, and of any merge. */
    int estimated_cost(int target_jobs) const {
        int loads[MAX_RESIDENT_BLOCKS] = {}, block = 0, direction = 1;
        for (int i = 0; i < count; i++) {
            int splits = splits_for(sections[i], target_jobs);
            int cost =
                LS_CEIL_DIV(sections[i].units, splits) + JOB_COST + (splits > 1 ? PARTIAL_COST : 0);
            for (int job = 0; job < sections[i].jobs * splits; job++) {
                /* Jobs go to the blocks forwards and backwards in alternate rounds. */
                loads[block] += cost;
                if (block + direction < 0 || block + direction == resident_blocks)
                    direction = -direction;
                else
                    block += direction;
            }
        }
        return *std::max_element(loads, loads + resident_blocks) + (target_jobs ? MERGE_COST : 0);
    }

    /* The cheapest target for splits_for() whose partial results fit in `room_bytes`, or 0 to split
     * nothing. It tries 1 to MAX_SPLIT_ROUNDS rounds of jobs, and in case the room is small also
     * 1/8, 1/4 and 1/2 of a round. */
    int best_target_jobs(size_t room_bytes) const {
        int best = 0, best_cost = 0;
        for (int eighths = 1; eighths <= 8 * MAX_SPLIT_ROUNDS; eighths += LS_MIN(eighths, 8)) {
            int target = resident_blocks * eighths / 8;
            size_t bytes = partials_bytes(target);
            if (bytes == 0 || bytes > room_bytes)
                continue;
            if (best_cost == 0)
                best_cost = estimated_cost(0);
            int cost = estimated_cost(target);
            if (cost < best_cost) {
                best = target;
                best_cost = cost;
            }
        }
        return best;
    }

  public:
    prefill_planner(const ls_batch &planned_batch, const ls_attention &planned_op,
                    const prefill_kernel &kernel, int sm_count)
        : batch(planned_batch), op(planned_op), block_queries(kernel.block_queries),
          resident_blocks(LS_MIN(sm_count * kernel.blocks_per_sm, MAX_RESIDENT_BLOCKS)) {}

    bool is_empty() const { return count == 0; }
    bool is_full() const { return count == prefill_plan::MAX_SECTIONS; }

    /* Inserts a section after all those that are at least as long. */
    void add(const prefill_section &section) {
        sized_section sized = {
            section, covering_pieces(keys_of_rows(batch, op, section), SPLIT_UNIT_KEYS), 0};
        for (int kv_head = 0; kv_head < used_kv_heads(op); kv_head++)
            sized.jobs += kv_head_jobs(op, kv_head, section.rows, block_queries);
        total_units += (int64_t)sized.jobs * sized.units;
        int at = count++;
        for (; at > 0 && sections[at - 1].units < sized.units; at--)
            sections[at] = sections[at - 1];
        sections[at] = sized;
    }

    /* Makes a plan of the sections, and forgets them. Its partial results go to `room`. */
    prefill_plan take_plan(char *room, size_t room_bytes) {
        prefill_plan plan = {block_queries, count, 0, (float *)room, {}};
        int target_jobs = best_target_jobs(room_bytes), partial_rows = 0;
        for (int i = 0; i < count; i++) {
            prefill_section &section = plan.sections[i] = sections[i].section;
            section.splits = splits_for(sections[i], target_jobs);
            section.first_job = plan.job_count;
            section.first_partial_row = partial_rows;
            plan.job_count += section.splits * sections[i].jobs;
            partial_rows += section.splits * section.rows;
        }
        count = total_units = 0;
        return plan;
    }
};

#endif
