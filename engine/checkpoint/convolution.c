/* All of the spec's sources are slices of one tensor's channels, and its `columns` are the taps. */
#include "engine/checkpoint/convolution.h"

#include <stdlib.h>

#include "base/host.h"
#include "engine/checkpoint/slices.h"

const ls_tensor *ls_claim_convolution(const ls_weight_specs *specs, const ls_weight_spec *spec,
                                      ls_error *error) {
    ls_weight_source from = spec->sources[0];
    ls_name name = ls_tensor_name(specs, spec->layer, from.module, LS_NO_EXPERT, spec->suffix);
    ls_shape shape = {3, {from.rows.full_size, 1, spec->columns.full_size}};
    return ls_checkpoint_claim_floats(specs->checkpoint, name.text, shape, error);
}

/* Reads one slice of the channels. `first_tap` is where the first stored tap of its first channel
 * goes, and each later tap is `channels` further on. */
static bool read_channels(const ls_weight_specs *specs, const ls_weight_spec *spec,
                          ls_tensor_slice slice, float *first_tap, int channels, ls_error *error) {
    int length = slice.runs * slice.padded_run_length, taps = spec->columns.full_size;
    int *indices = ls_slice_indices(specs, spec, slice, LS_NO_EXPERT, (ls_range){0, length}, error);
    if (!indices)
        return false;
    ls_range span = ls_index_span(indices, length);
    float *stored = ls_alloc((size_t)span.count * taps, sizeof *stored);
    const ls_tensor *tensor = ls_claim_convolution(specs, spec, error);
    bool ok = tensor && ls_tensor_read_floats(tensor, (size_t)span.first * taps,
                                              (size_t)span.count * taps, stored, error);
    for (int i = 0; i < length; i++)
        for (int tap = 0; tap < taps && indices[i] != LS_NO_INDEX; tap++)
            first_tap[tap * channels + i] = stored[(indices[i] - span.first) * taps + tap];
    free(stored);
    free(indices);
    return ok;
}

bool ls_read_convolution(const ls_weight_specs *specs, const ls_weight_spec *spec, float *values,
                         ls_error *error) {
    int channels = ls_padded_source_rows(spec);
    values += (LS_CONV_TAPS - spec->columns.full_size) * channels;
    for (int source = 0; source < spec->source_count; source++) {
        ls_tensor_slice slice = spec->sources[source].rows;
        if (!read_channels(specs, spec, slice, values, channels, error))
            return false;
        values += slice.runs * slice.padded_run_length;
    }
    return true;
}
