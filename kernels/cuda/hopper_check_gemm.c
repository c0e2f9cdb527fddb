/* Runs hopper_gemm.cu on small random matrices of one format, and compares the results with the
 * host's. The products that it would fall back on need scratch memory for the model's own shapes,
 * and the host's arithmetic is the better reference anyway.
 *
 * A grouped case has a tile for each of wgmma's N, and a dense one uses split-K. Each runs with all
 * four epilogues, and the grouped one's gate has biases. A third case checks that cuBLASLt reads
 * FP8 activations and their scales as fp8_activations.cu writes them. */
#include <math.h>

#include "base/arena.h"
#include "kernels/cuda/hopper_check.h"

enum {
    /* The cases run on this many SMs. With so few, each takes several jobs and reuses its stages.
     */
    SHARING_SMS = 2,
    EPILOGUES = LS_GEMM_GATE + 1,
    MAX_ROWS = 256,
};

/* Rounding makes the two results differ by under 1%, or by 3% with FP8 activations, and a wrong
 * weight or input by far more. These bound the relative error of an entry's output vector. */
static const float bf16_tolerance = 0.02F, fp8_tolerance = 0.1F;

typedef struct {
    int matrices, rows, columns, entries, entries_per_input;
    const ls_entry_tile *tiles; /* NULL in the dense case */
    int tile_count;
    bool has_fp8_activations;
} case_shape;

static const ls_entry_tile tiles_of_every_size[] = {
    {0, 0, 130}, {0, 130, 3}, {1, 133, 100}, {1, 233, 33}, {0, 266, 66}};

/* Both end inside a step, whose other columns have to be read as zeros. */
static const case_shape shapes[] = {
    {2, MAX_ROWS, 160, 332, 2, tiles_of_every_size, LS_COUNT(tiles_of_every_size), false},
    {1, 64, 544, 20, 1, NULL, 0, false},
};
static const case_shape fp8_shape = {1, MAX_ROWS, 256, LS_FP8_ACTIVATION_TOKENS, 1, NULL, 0, true};

typedef struct {
    char *staged, *weights; /* [matrices]: as upload_rows takes them, and as it leaves them */
    ls_bf16 *input;
    int *order, *tile_count;
    ls_entry_tile *tiles;
    float *gate_up_bias;      /* [matrices][rows]; zeros in the dense cases */
    float *scratch;           /* [SHARING_SMS][entries][rows], in the dense cases */
    float *dequantised;       /* [matrices][columns][rows], for the host */
    void *outputs[EPILOGUES]; /* [entries][rows], also where the gate fills only half */
} case_arrays;

typedef struct {
    case_shape shape;
    ls_matrix weights;
    case_arrays host, gpu;
    unsigned epilogues; /* a bit for each one that has run */
} check_case;

static size_t staged_matrix_bytes(const check_case *self) {
    return self->shape.rows * ls_staged_row_bytes(self->weights);
}

static int sum_count(const check_case *self) {
    return self->shape.entries * self->shape.rows;
}

static int scratch_floats(const check_case *self) {
    return self->shape.tiles ? 0 : SHARING_SMS * sum_count(self);
}

/* Places the arrays in `memory`, and returns their total size. With NULL it only measures them. */
static size_t lay_out(const check_case *self, void *memory, case_arrays *arrays) {
    const case_shape *shape = &self->shape;
    ls_arena arena = {.base = memory};
    LS_ARENA_ALLOC(&arena, arrays->staged, shape->matrices * staged_matrix_bytes(self));
    LS_ARENA_ALLOC(&arena, arrays->weights, shape->matrices * ls_matrix_bytes(self->weights));
    LS_ARENA_ALLOC(&arena, arrays->input, shape->entries * shape->columns);
    LS_ARENA_ALLOC(&arena, arrays->order, shape->entries);
    LS_ARENA_ALLOC(&arena, arrays->tile_count, 1);
    LS_ARENA_ALLOC(&arena, arrays->tiles, shape->tile_count);
    LS_ARENA_ALLOC(&arena, arrays->gate_up_bias, shape->matrices * shape->rows);
    LS_ARENA_ALLOC(&arena, arrays->scratch, scratch_floats(self));
    LS_ARENA_ALLOC(&arena, arrays->dequantised, shape->matrices * shape->columns * shape->rows);
    for (int i = 0; i < EPILOGUES; i++) {
        float *output;
        LS_ARENA_ALLOC(&arena, output, sum_count(self));
        arrays->outputs[i] = output;
    }
    return arena.used_bytes;
}

/* A scale of one byte is a power of two. The others' low bits are random, and so is any zero point
 * in them. */
static float random_scale(ls_matrix weights, int stream, int row, int group) {
    int index =
        (weights.has_block_scales ? row / LS_SCALE_BLOCK : row) * ls_row_scales(weights) + group;
    float scale = (3 + 2 * ls_case_uniform(stream, index)) / 256;
    return ls_traits_of(weights.format).scale_bytes == 1 ? ldexpf(1, ilogbf(scale)) : scale;
}

static void fill_matrix(const check_case *self, int index) {
    ls_matrix weights = self->weights;
    ls_staged_rows staged = ls_staged_rows_at(
        weights, weights.rows, self->host.staged + index * staged_matrix_bytes(self));
    int elements = weights.rows * weights.columns, bits = ls_traits_of(weights.format).element_bits;
    for (int i = 0; !ls_is_quantised(weights) && i < elements; i++)
        ((ls_bf16 *)staged.elements)[i] = ls_to_bf16(ls_case_uniform(index, i));
    for (int i = 0; ls_is_quantised(weights) && i < elements * bits / 8; i++) {
        uint8_t byte = (uint8_t)ls_random(ls_mix(index), i);
        staged.elements[i] = (byte & 0x7f) == 0x7f ? 0 : byte; /* NaN in 8 bits */
    }
    for (int i = 0; i < weights.rows * staged.row_scales; i++)
        staged.scales[i] =
            random_scale(weights, 10 + index, i / staged.row_scales, i % staged.row_scales);
    float *dequantised = self->host.dequantised + (size_t)index * elements;
    for (int i = 0; i < elements; i++)
        dequantised[i] = ls_staged_weight(weights, staged, i % weights.rows, i / weights.rows);
}

/* What the output of LS_GEMM_ADD_FP32 holds beforehand. */
static float addend(int index) {
    return ls_case_uniform(20, index);
}

static void fill_inputs(const check_case *self) {
    const case_shape *shape = &self->shape;
    for (int i = 0; i < shape->matrices; i++)
        fill_matrix(self, i);
    for (int i = 0; i < shape->entries * shape->columns; i++) {
        /* FP8 activations must have different scales, or a misplaced one would not show. */
        float size =
            shape->has_fp8_activations ? exp2f(2 * ls_case_uniform(40, i / LS_SCALE_BLOCK)) : 1;
        self->host.input[i] = ls_to_bf16(size * ls_case_uniform(30, i));
    }
    for (int i = 0; i < shape->entries; i++)
        self->host.order[i] = shape->entries - 1 - i;
    *self->host.tile_count = shape->tile_count;
    for (int i = 0; i < shape->tile_count; i++)
        self->host.tiles[i] = shape->tiles[i];
    for (int i = 0; i < shape->matrices * shape->rows; i++)
        self->host.gate_up_bias[i] = shape->tiles ? ls_case_uniform(50, i) : 0;
    for (int i = 0; i < sum_count(self); i++)
        ((float *)self->host.outputs[LS_GEMM_ADD_FP32])[i] = addend(i);
}

static int output_count(const check_case *self, ls_gemm_epilogue epilogue) {
    return self->shape.rows >> (epilogue == LS_GEMM_GATE);
}

static void run_on_wgmma(ls_cuda *cuda, const check_case *self) {
    const case_shape *shape = &self->shape;
    ls_gemm op = {.weights = self->weights,
                  .entries = shape->entries,
                  .input = self->gpu.input,
                  .entries_per_input = shape->entries_per_input,
                  .output_stride = shape->rows,
                  .scratch = self->gpu.scratch,
                  .scratch_bytes = scratch_floats(self) * sizeof(float)};
    if (shape->tiles) {
        op.order = self->gpu.order;
        op.tiles = self->gpu.tiles;
        op.tile_count = self->gpu.tile_count;
        op.tile_entries = LS_GEMM_TILE_ENTRIES;
        op.gate_up_bias = self->gpu.gate_up_bias;
    }
    int sm_count = cuda->sm_count;
    cuda->sm_count = LS_MIN(sm_count, SHARING_SMS);
    for (int i = 0; i < EPILOGUES; i++) {
        op.epilogue = (ls_gemm_epilogue)i;
        op.outputs = output_count(self, op.epilogue);
        op.output = self->gpu.outputs[i];
        ls_hopper_gemm(cuda, &op);
    }
    cuda->sm_count = sm_count;
}

/* cuBLASLt has no gate, and may lack a kernel for another epilogue. Returns
 * the set of epilogues that it ran, with a bit for each. */
static unsigned run_with_fp8_activations(ls_cuda *cuda, const check_case *self) {
    ls_product product = {.weights = self->weights,
                          .input = self->gpu.input,
                          .tokens = self->shape.entries,
                          .scratch = (char *)self->gpu.scratch,
                          .scratch_bytes = scratch_floats(self) * sizeof(float)};
    unsigned epilogues = 0;
    for (int i = 0; i < LS_GEMM_GATE; i++) {
        product.epilogue = (ls_gemm_epilogue)i;
        product.output = self->gpu.outputs[i];
        epilogues |= ls_cuda_multiply_fp8_activations(cuda, &product) > 0 ? 1U << i : 0;
    }
    return epilogues;
}

/* Compares one epilogue's output for an entry with what the host's `sums` give. */
static bool output_agrees(const check_case *self, ls_gemm_epilogue epilogue, int entry,
                          const float *sums, const float *gate_up_bias) {
    const void *output = self->host.outputs[epilogue];
    int outputs = output_count(self, epilogue);
    bool is_fp32 = epilogue == LS_GEMM_STORE_FP32 || epilogue == LS_GEMM_ADD_FP32;
    float squared_error = 0, squared_norm = 0;
    for (int i = 0; i < outputs; i++) {
        int at = entry * self->shape.rows + i;
        float found =
            is_fp32 ? ((const float *)output)[at] : ls_from_bf16(((const ls_bf16 *)output)[at]);
        float expected = sums[i];
        if (epilogue == LS_GEMM_ADD_FP32)
            found -= addend(at);
        if (epilogue == LS_GEMM_GATE) {
            float gate = sums[i] + gate_up_bias[i];
            expected = gate / (1 + expf(-gate)) * (sums[outputs + i] + gate_up_bias[outputs + i]);
        }
        squared_error += (found - expected) * (found - expected);
        squared_norm += expected * expected;
    }
    float tolerance = self->shape.has_fp8_activations ? fp8_tolerance : bf16_tolerance;
    return sqrtf(squared_error) <= tolerance * sqrtf(squared_norm);
}

static bool entry_agrees(const check_case *self, int entry, int matrix) {
    const case_shape *shape = &self->shape;
    const ls_bf16 *input =
        self->host.input + (size_t)(entry / shape->entries_per_input) * shape->columns;
    const float *weights = self->host.dequantised + (size_t)matrix * shape->columns * shape->rows;
    const float *bias = self->host.gate_up_bias + (size_t)matrix * shape->rows;
    float sums[MAX_ROWS] = {0};
    for (int column = 0; column < shape->columns; column++, weights += shape->rows)
        for (int row = 0; row < shape->rows; row++)
            sums[row] += weights[row] * ls_from_bf16(input[column]);
    for (int i = 0; i < EPILOGUES; i++)
        if (self->epilogues >> i & 1 &&
            !output_agrees(self, (ls_gemm_epilogue)i, entry, sums, bias))
            return false;
    return true;
}

static bool outputs_agree(const check_case *self) {
    const ls_entry_tile *tile = self->shape.tiles;
    for (int i = 0; i < self->shape.entries; i++) {
        if (tile && i == tile->first + tile->count)
            tile++;
        if (!entry_agrees(self, self->host.order[i], tile ? tile->matrix : 0))
            return false;
    }
    return true;
}

/* Leaves *passed set only if the case has passed. */
static bool run_case(ls_cuda *cuda, ls_matrix kind, case_shape shape, bool *passed,
                     ls_error *error) {
    check_case self = {.shape = shape,
                       .weights = {.rows = shape.rows,
                                   .columns = shape.columns,
                                   .format = kind.format,
                                   .group_columns = kind.group_columns,
                                   .has_block_scales = kind.has_block_scales,
                                   .quantises_activations = kind.quantises_activations},
                       .epilogues = (1U << EPILOGUES) - 1};
    ls_case_memory memory;
    bool ok =
        ls_case_memory_allocate(&memory, &cuda->base, lay_out(&self, NULL, &self.host), error);
    if (ok) {
        lay_out(&self, memory.host, &self.host);
        lay_out(&self, memory.gpu, &self.gpu);
        fill_inputs(&self);
        ls_case_memory_upload(&memory);
        self.weights.data = self.gpu.weights;
        for (int i = 0; i < shape.matrices; i++)
            ls_cuda_upload_rows(&cuda->base, ls_stacked(self.weights, i), 0, shape.rows,
                                self.host.staged + i * staged_matrix_bytes(&self));
        if (shape.has_fp8_activations)
            self.epilogues = run_with_fp8_activations(cuda, &self);
        else
            run_on_wgmma(cuda, &self);
        ok = ls_case_memory_download(&memory, "matrix", error);
    }
    *passed = ok && outputs_agree(&self);
    ls_case_memory_free(&memory);
    return ok;
}

static void add_notice(ls_error *notice, const ls_cuda *cuda, const char *kernels, ls_matrix kind) {
    ls_error_set(notice,
                 "%s%son %s, %s products give wrong results for %s weights, so slower kernels are "
                 "used",
                 notice->message, *notice->message ? "; " : "", cuda->base.name, kernels,
                 ls_traits_of(kind.format).name);
}

bool ls_cuda_check_products(ls_device *device, ls_matrix kind, ls_error *notice, ls_error *error) {
    ls_cuda *cuda = ls_cuda_of(device);
    for (int i = 0; i < LS_COUNT(shapes) && ls_hopper_gemm_suits(cuda, kind); i++) {
        if (!run_case(cuda, kind, shapes[i], &cuda->use_hopper_gemm, error))
            return false;
        if (!cuda->use_hopper_gemm)
            add_notice(notice, cuda, "wgmma", kind);
    }
    if (!ls_fp8_activations_suit(cuda, kind))
        return true;
    if (!run_case(cuda, kind, fp8_shape, &cuda->use_fp8_activations, error))
        return false;
    if (!cuda->use_fp8_activations)
        add_notice(notice, cuda, "cuBLASLt", kind);
    return true;
}
