/* Shares out the heads of the Gated DeltaNet layers, and lays out a rank's weights for them.
 * layout_builder.h explains the terms.
 *
 * The input projections give a query and a key for each key head, and for each value head a value,
 * an output gate z, and the numbers b and a, from which the delta rule's beta and decay come. */
#include "engine/checkpoint/formats.h"
#include "engine/model/delta_net.h"

/* The outputs of the input projections, in the order in which a rank stores them. The first three
 * go through the convolution. */
enum { QUERY, KEY, VALUE, Z, B, A, PARTS };

ls_delta_net_heads ls_delta_net_heads_of(const ls_config *config, int ranks, int rank) {
    const ls_delta_net_config *net = &config->delta_net;
    if (rank >= net->value_heads)
        return (ls_delta_net_heads){.key = {net->key_heads, 0}, .value = {net->value_heads, 0}};
    /* Value heads share a key head as the query heads of GQA share a KV head. */
    ls_heads heads =
        ls_shard_heads(net->value_heads, net->key_heads, LS_MIN(ranks, net->value_heads), rank);
    return (ls_delta_net_heads){.key = heads.kv, .value = heads.query};
}

void ls_init_delta_net(ls_model *model, ls_layout layout, int drafts) {
    const ls_config *config = model->config;
    const ls_delta_net_config *net = &config->delta_net;
    model->delta_net_heads = ls_delta_net_heads_of(config, model->ranks, model->rank);
    model->state_shape =
        (ls_state_shape){.key_width = LS_ROUND_UP(net->key_width, LS_HEAD_TILE),
                         .value_width = LS_ROUND_UP(net->value_width, LS_HEAD_TILE),
                         .drafts = drafts};
    int head_tiles = ls_lay_out_state(model->state_shape).tiles;
    for (int index = 0, first_tile = 0; index < config->layers; index++) {
        if (config->layer[index].kind != LS_LINEAR_ATTENTION)
            continue;
        model->layers[index].delta_net.first_tile = first_tile;
        first_tile += model->delta_net_heads.value.count * head_tiles;
    }
    for (int rank = 0; rank < model->ranks; rank++) {
        int value_heads = ls_delta_net_heads_of(config, model->ranks, rank).value.count;
        ls_make_room_for_state(&model->geometry,
                               ls_heads_of(config, layout, model->ranks, rank).kv.count,
                               net->layers * value_heads * head_tiles);
    }
}

/* Returns this rank's slice of one part, as if that were a tensor of its own. */
static ls_tensor_slice slice_of_part(const ls_model *model, int part) {
    const ls_delta_net_config *net = &model->config->delta_net;
    ls_delta_net_heads own = model->delta_net_heads;
    if (part == QUERY || part == KEY)
        return ls_head_slice(net->key_heads * net->key_width, own.key, net->key_width,
                             model->state_shape.key_width);
    if (part == VALUE || part == Z)
        return ls_head_slice(net->value_heads * net->value_width, own.value, net->value_width,
                             model->state_shape.value_width);
    return ls_head_slice(net->value_heads, own.value, /*width=*/1, /*padded_width=*/1);
}

/* Returns this rank's slice of a part, in a tensor that has the parts from `first` to `last`. The
 * tensor consists of `blocks` equal blocks, each of which has its share of every part in turn. */
static ls_tensor_slice slice_among_parts(const ls_model *model, int part, int first, int last,
                                         int blocks) {
    int block_rows = 0, earlier_rows = 0;
    for (int other = first; other <= last; other++) {
        int rows = slice_of_part(model, other).full_size / blocks;
        block_rows += rows;
        earlier_rows += other < part ? rows : 0;
    }
    ls_tensor_slice slice = slice_of_part(model, part);
    int own_rows = slice.full_size / blocks;
    slice.full_size = blocks * block_rows;
    slice.gap = (ls_slice_gap){.length = block_rows - own_rows,
                               .runs_between = own_rows / slice.run_length,
                               .earlier_runs = slice.first % own_rows / slice.run_length};
    slice.first += earlier_rows + slice.first / own_rows * slice.gap.length;
    return slice;
}

/* Parts whose modules have the same name are in one tensor. If z is in that of the queries, the
 * tensors have a block for each key head. */
static ls_weight_source source_of_part(const ls_model *model, int part) {
    const ls_delta_net_names *names = ls_delta_net_names_of(model->config->names);
    const char *modules[PARTS] = {names->qkv, names->qkv, names->qkv, names->z, names->b, names->a};
    int first = part, last = part;
    while (first > 0 && strcmp(modules[first - 1], modules[part]) == 0)
        first--;
    while (last < PARTS - 1 && strcmp(modules[last + 1], modules[part]) == 0)
        last++;
    int blocks = strcmp(names->z, names->qkv) == 0 ? model->config->delta_net.key_heads : 1;
    return (ls_weight_source){modules[part], slice_among_parts(model, part, first, last, blocks)};
}

static ls_weight_spec spec_of_parts(const ls_model *model, int first, int last) {
    ls_weight_spec spec = {0};
    for (int part = first; part <= last; part++)
        spec.sources[spec.source_count++] = source_of_part(model, part);
    return spec;
}

/* All parts are one matrix, unless that would be quantised. The few rows of b and a then form a
 * second one in bf16, as they do in quantised checkpoints, since an error in a decay compounds. */
static void add_input_projections(ls_layout_builder *builder, ls_layer *layer) {
    const ls_model *model = builder->model;
    ls_tensor_slice hidden = ls_unsharded_slice(model->config->hidden);
    ls_weight_spec qkvz = spec_of_parts(model, QUERY, Z);
    ls_module queries = {builder->layer, qkvz.sources[QUERY].module, LS_NO_EXPERT,
                         qkvz.sources[QUERY].rows.full_size, hidden.full_size};
    if (ls_may_be_quantised(&model->specs, queries)) {
        layer->qkv.matrix = ls_add_matrix(builder, qkvz, hidden, LS_LINEAR_LAYER);
        layer->delta_net.ba =
            ls_add_matrix(builder, spec_of_parts(model, B, A), hidden, LS_KEPT_IN_BF16);
    } else {
        layer->qkv.matrix =
            ls_add_matrix(builder, spec_of_parts(model, QUERY, A), hidden, LS_LINEAR_LAYER);
        layer->delta_net.ba_offset = ls_padded_source_rows(&qkvz);
    }
}

static const float *add_convolution(ls_layout_builder *builder) {
    ls_weight_spec spec = {.columns =
                               ls_unsharded_slice(builder->model->config->delta_net.conv_taps)};
    for (int part = QUERY; part <= VALUE; part++)
        spec.sources[spec.source_count++] =
            (ls_weight_source){"linear_attn.conv1d",
                               slice_among_parts(builder->model, part, QUERY, VALUE, /*blocks=*/1)};
    return ls_add_weight(builder, spec, LS_CONVOLUTION, ".weight")->vector;
}

static const float *add_number_per_head(ls_layout_builder *builder, const char *tensor) {
    ls_weight_spec spec = LS_SPEC_FROM({tensor, slice_of_part(builder->model, A)});
    return ls_add_weight(builder, spec, LS_VECTOR, /*suffix=*/"")->vector;
}

/* Unlike the model's other norms, this one has its gain stored as it is. */
static ls_norm add_output_norm(ls_layout_builder *builder) {
    const ls_config *config = builder->model->config;
    int width = config->delta_net.value_width;
    ls_weight_spec spec = LS_SPEC_FROM({"linear_attn.norm", ls_unsharded_slice(width)});
    return (ls_norm){.gain = ls_add_weight(builder, spec, LS_VECTOR, ".weight")->vector,
                     .width = width,
                     .epsilon = config->norm_epsilon};
}

ls_tensor_slice ls_add_delta_net(ls_layout_builder *builder, ls_layer *layer) {
    add_input_projections(builder, layer);
    layer->delta_net.convolution = add_convolution(builder);
    layer->delta_net.a_log = add_number_per_head(builder, "linear_attn.A_log");
    layer->delta_net.dt_bias = add_number_per_head(builder, "linear_attn.dt_bias");
    layer->delta_net.norm = add_output_norm(builder);
    return slice_of_part(builder->model, VALUE);
}
