#include "engine/convert/aligned.h"

#include <math.h>
#include <sched.h>
#include <stdlib.h>

#include "base/host.h"
#include "engine/convert/layerwise.h"
#include "engine/convert/merging.h"

#define RIDGE 0.3F /* at one token for each unknown */
/* A window has one first token, on which all the others lean. */
#define FIRST_TOKEN_FACTOR 3

struct ls_aligner {
    const ls_config *config;
    ls_layerwise *runner;
    int window_tokens;
    ls_pile pile;
    ls_dense original, changed; /* the two models' residuals */
};

const char *ls_alignment_obstacle(const ls_config *config) {
    return config->value_norm ? "it norms its values, and its layers may share them" : NULL;
}

static int usable_cores(void) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

/* An estimate of a layer's peak: the arrays that have a row for each token, and the square ones. */
static bool check_memory(const ls_aligner *self, size_t tokens, ls_error *error) {
    const ls_config *config = self->config;
    size_t width = LS_MAX(config->head_widths[LS_FULL_CLASS], config->head_widths[LS_WINDOW_CLASS]);
    size_t wide = LS_MAX((size_t)config->hidden, config->query_heads * width);
    size_t bytes = (tokens + wide) * (8 * wide + 6 * width * config->kv_heads) * sizeof(float);
    size_t available_bytes = ls_layerwise_available_bytes(self->runner);
    return bytes <= available_bytes ||
           ls_fail(error,
                   "fitting on %zu tokens needs about %s of memory, and %s are available; "
                   "lower --calibration-tokens, or use --method mean",
                   tokens, ls_size(bytes).text, ls_size(available_bytes).text);
}

static bool begin(ls_aligner *self, const ls_weight_specs *source,
                  const ls_calibration *calibration, int threads, ls_error *error) {
    if (!ls_load_lapack(threads, error) ||
        !(self->runner = ls_layerwise_create(source, self->window_tokens, threads, error)) ||
        !check_memory(self, calibration->count, error))
        return false;
    self->original = ls_zeros(&self->pile, calibration->count, self->config->hidden);
    if (!ls_layerwise_embed(self->runner, calibration->tokens, self->original, error))
        return false;
    self->changed = ls_scaled(&self->pile, 1, self->original);
    return true;
}

ls_aligner *ls_aligner_create(const ls_weight_specs *source, const ls_calibration *calibration,
                              int threads, ls_error *error) {
    ls_aligner *self = ls_alloc(1, sizeof *self);
    *self = (ls_aligner){.config = source->config, .window_tokens = calibration->window_tokens};
    if (begin(self, source, calibration, threads ? threads : usable_cores(), error))
        return self;
    ls_aligner_destroy(self);
    return NULL;
}

void ls_aligner_destroy(ls_aligner *self) {
    if (!self)
        return;
    ls_layerwise_destroy(self->runner);
    ls_pile_cut(&self->pile, 0);
    free(self);
}

/* The map that best makes the errors from the inputs, turned. The fewer tokens there are for each
 * unknown, the more it is held back. */
static ls_dense correction(ls_pile *pile, ls_dense inputs, ls_dense moments, ls_dense errors) {
    float ridge = fmaxf(RIDGE * (float)inputs.columns / (float)inputs.rows, LS_SLIGHT_RIDGE);
    return ls_solve(pile, moments, ls_product(pile, ls_turned(inputs), errors), ridge);
}

/* Earlier merges have changed the layer's inputs. Its projections undo what they can of that. */
static void undo_drift(const ls_aligner *self, ls_pile *pile, const ls_watched *watched,
                       ls_projections *projections) {
    size_t mark = pile->count;
    ls_dense drift = ls_layerwise_inputs(self->runner, pile, self->original);
    ls_add(drift, -1, watched->inputs);
    ls_dense map = correction(pile, watched->inputs, watched->moments, drift);
    for (ls_dense *heads = projections->of; heads <= &projections->of[LS_VALUE]; heads++)
        ls_add(*heads, 1, ls_product(pile, *heads, ls_turned(map)));
    ls_pile_cut(pile, mark);
}

/* A few tokens and a few channels are far larger than the rest, and matter no more. These factors
 * bring each row to the same size. */
static float *equalisers(ls_pile *pile, ls_dense rows) {
    float *factors = ls_pile_take(pile, rows.rows, sizeof *factors);
    for (int i = 0; i < rows.rows; i++) {
        double square = ls_inner(ls_rows(rows, i, 1), ls_rows(rows, i, 1));
        factors[i] = square > 0 ? (float)(1 / sqrt(square)) : 0;
    }
    return factors;
}

static float *channel_equalisers(ls_pile *pile, ls_dense tokens) {
    ls_dense channels = ls_scaled(pile, 1, ls_turned(tokens));
    ls_scale_rows(ls_turned(channels), equalisers(pile, tokens));
    return equalisers(pile, channels);
}

/* What one head has lost, another may have; and some of the earlier layers' error can be undone.
 * It uses up `wanted`. */
static void fit_output(ls_aligner *self, ls_pile *pile, ls_dense wanted, ls_dense output) {
    size_t mark = pile->count;
    float *factors = equalisers(pile, wanted);
    for (int first = 0; first < wanted.rows; first += self->window_tokens)
        factors[first] *= FIRST_TOKEN_FACTOR;
    ls_attended tried = ls_layerwise_try(self->runner, pile, self->changed);
    ls_add(wanted, -1, tried.result);
    ls_scale_rows(wanted, factors);
    ls_scale_rows(tried.attended, factors);
    ls_add(ls_turned(output), 1,
           correction(pile, tried.attended, ls_gram(pile, tried.attended), wanted));
    ls_pile_cut(pile, mark);
}

bool ls_align_layer(ls_aligner *self, int index, int kv_heads, ls_pile *pile,
                    ls_projections *projections, ls_error *error) {
    ls_watched watched = {.config = self->config,
                          .layer = ls_layerwise_load(self->runner, index, error),
                          .window_tokens = self->window_tokens};
    if (!watched.layer)
        return false;
    watched.inputs = ls_layerwise_inputs(self->runner, pile, self->changed);
    watched.moments = ls_gram(pile, watched.inputs);
    undo_drift(self, pile, &watched, projections);

    ls_attended wanted = ls_layerwise_advance(self->runner, pile, self->original);
    watched.attended = wanted.attended;
    watched.importance = channel_equalisers(pile, wanted.result);
    ls_merge_heads(pile, &watched, kv_heads, projections);

    ls_layerwise_replace(self->runner, projections);
    fit_output(self, pile, wanted.result, projections->of[LS_OUTPUT]);
    ls_layerwise_replace(self->runner, projections);
    ls_layerwise_advance(self->runner, NULL, self->changed);
    return true;
}
