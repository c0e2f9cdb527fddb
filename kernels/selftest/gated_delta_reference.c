/* The plain recurrence of ls_gated_delta in double precision.
 *
 * An output is a sum over the earlier tokens of decay * (q . k) * delta, where delta is what the
 * token added to the matrix: beta * (v - k S). Rounding errors in those terms are independent, so
 * the output's sensitivity to them is the root of the sum of their squares. */
#include "kernels/selftest/gated_delta_reference.h"

static void zero_padding(const delta_layer *layer, float *row, delta_part end_part) {
    int padding = layer->shape.padding;
    for (delta_part part = PART_Q; part < end_part; part++)
        for (int head = 0; head < layer->value_heads; head++)
            memset(row + delta_column(layer, part, head) + layer->widths[part] - padding, 0,
                   padding * sizeof *row);
}

delta_layer random_delta_layer(delta_shape shape) {
    static const float decay_rates[] = {0.1F, 0.001F, 16};
    delta_layer layer = {
        .shape = shape,
        .value_heads = shape.key_heads * shape.group,
        .widths = {shape.key_width, shape.key_width, shape.value_width, shape.value_width, 1, 1},
        .query_scale = 1 / sqrtf((float)(shape.key_width - shape.padding))};
    for (delta_part part = PART_Q; part < DELTA_PARTS; part++)
        layer.columns[part + 1] =
            layer.columns[part] +
            layer.widths[part] * (part <= PART_K ? shape.key_heads : layer.value_heads);
    layer.conv_weights = random_floats((size_t)LS_CONV_TAPS * layer.columns[PART_Z], 1);
    layer.dt_bias = random_floats(layer.value_heads, 2);
    layer.a_log = host_array(layer.value_heads, sizeof(float));
    for (int head = 0; head < layer.value_heads; head++)
        layer.a_log[head] = logf(decay_rates[head % LS_COUNT(decay_rates)]);
    float *gain = random_floats(shape.value_width, 2);
    layer.norm =
        (ls_norm){.gain = gain, .width = shape.value_width - shape.padding, .epsilon = 1e-6F};
    memset(gain + layer.norm.width, 0, shape.padding * sizeof *gain);
    return layer;
}

float *random_delta_inputs(const delta_layer *layer, int rows) {
    size_t width = layer->columns[DELTA_PARTS];
    float *inputs = random_floats(rows * width, 3);
    for (float *row = inputs; row < inputs + rows * width; row += width) {
        zero_padding(layer, row, PART_B);
        if (random_between(0, 99) == 0) /* a gate for which a plain softplus overflows in fp32 */
            row[delta_column(layer, PART_A, random_between(0, layer->value_heads - 1))] = 100;
    }
    return inputs;
}

static double silu(double x) {
    return x / (1 + exp(-x));
}

static double dot(const double *a, const double *b, int width) {
    double sum = 0;
    for (int i = 0; i < width; i++)
        sum += a[i] * b[i];
    return sum;
}

typedef struct {
    double query[LS_MAX_STATE_WIDTH], key[LS_MAX_STATE_WIDTH], value[LS_MAX_STATE_WIDTH];
    double decay, beta;
    double delta_squares[LS_MAX_STATE_WIDTH]; /* the square of delta, had nothing cancelled in it */
} reference_token;

/* `row` is the inputs of the token at `position`, and is preceded by those of the earlier ones. */
static void convolve(const delta_layer *layer, const float *row, int position, delta_part part,
                     int head, double *result) {
    for (int i = 0; i < layer->widths[part]; i++) {
        int column = delta_column(layer, part, head) + i;
        double sum = 0;
        for (int age = 0; age < LS_CONV_TAPS && age <= position; age++)
            sum += (double)row[column - age * layer->columns[DELTA_PARTS]] *
                   layer->conv_weights[(LS_CONV_TAPS - 1 - age) * layer->columns[PART_Z] + column];
        result[i] = silu(sum);
    }
}

static void l2_normalise(double *values, int width, double scale) {
    double factor = scale / sqrt(dot(values, values, width) + 1e-6);
    for (int i = 0; i < width; i++)
        values[i] *= factor;
}

static void prepare_token(const delta_layer *layer, const float *row, int position, int head,
                          reference_token *token) {
    convolve(layer, row, position, PART_Q, head, token->query);
    convolve(layer, row, position, PART_K, head, token->key);
    convolve(layer, row, position, PART_V, head, token->value);
    l2_normalise(token->query, layer->shape.key_width, layer->query_scale);
    l2_normalise(token->key, layer->shape.key_width, /* scale */ 1);
    double a = row[delta_column(layer, PART_A, head)], b = row[delta_column(layer, PART_B, head)];
    token->decay = exp(-exp((double)layer->a_log[head]) * log1p(exp(a + layer->dt_bias[head])));
    token->beta = 1 / (1 + exp(-b));
}

/* Updates the matrix, which is [value_width][key_width], and sets `result` to q S. */
static void apply_token(delta_shape shape, double *matrix, reference_token *token, double *result) {
    /* This stands for the terms that cancel within the convolution, and within k S. */
    double mean_square = dot(token->value, token->value, shape.value_width) / shape.value_width;
    for (int j = 0; j < shape.value_width; j++) {
        double *column = matrix + (size_t)j * shape.key_width;
        double value = token->value[j];
        double recalled = token->decay * dot(token->key, column, shape.key_width);
        for (int i = 0; i < shape.key_width; i++)
            column[i] = token->decay * column[i] + token->key[i] * token->beta * (value - recalled);
        result[j] = dot(token->query, column, shape.key_width);
        token->delta_squares[j] =
            token->beta * token->beta * (value * value + recalled * recalled + mean_square);
    }
}

/* Sets the sensitivity of each element of q S for the token at `position`. */
static void find_sensitivities(delta_shape shape, const reference_token *tokens, int position,
                               double *sensitivities) {
    const double *query = tokens[position].query;
    /* The square of the terms of q . k, which matter where they cancel. */
    double term_squares = dot(query, query, shape.key_width) / shape.key_width;
    double squares[LS_MAX_STATE_WIDTH] = {0}, decay = 1;
    for (int earlier = position; earlier >= 0 && decay > 1e-6; decay *= tokens[earlier--].decay) {
        double score = dot(query, tokens[earlier].key, shape.key_width);
        double weight = decay * decay * (score * score + term_squares);
        for (int j = 0; j < shape.value_width; j++)
            squares[j] += weight * tokens[earlier].delta_squares[j];
    }
    for (int j = 0; j < shape.value_width; j++)
        sensitivities[j] = sqrt(squares[j]);
}

static void gated_norm(ls_norm norm, const double *values, const double *sensitivities,
                       const float *z, delta_output *outputs) {
    double rms = sqrt(dot(values, values, norm.width) / norm.width + norm.epsilon);
    double rms_sensitivity = sqrt(dot(sensitivities, sensitivities, norm.width) / norm.width);
    for (int j = 0; j < norm.width; j++) {
        double factor = norm.gain[j] * silu(z[j]) / rms;
        outputs[j].value = factor * values[j];
        outputs[j].sensitivity =
            fabs(factor) * (sensitivities[j] + fabs(values[j]) * rms_sensitivity / rms);
    }
}

static void compute_head(const delta_layer *layer, const delta_text *text, int head) {
    delta_shape shape = layer->shape;
    double *matrix = host_array((size_t)shape.key_width * shape.value_width, sizeof *matrix);
    reference_token *tokens = host_array(text->length, sizeof *tokens);
    for (int position = 0; position < text->length; position++) {
        const float *row = text->inputs + (size_t)position * layer->columns[DELTA_PARTS];
        double result[LS_MAX_STATE_WIDTH] = {0}, sensitivities[LS_MAX_STATE_WIDTH] = {0};
        prepare_token(layer, row, position, head, &tokens[position]);
        apply_token(shape, matrix, &tokens[position], result);
        find_sensitivities(shape, tokens, position, sensitivities);
        size_t first = ((size_t)position * layer->value_heads + head) * shape.value_width;
        gated_norm(layer->norm, result, sensitivities, row + delta_column(layer, PART_Z, head),
                   text->expected + first);
    }
}

delta_text delta_text_of(const delta_layer *layer, float *inputs, int length) {
    size_t outputs = (size_t)length * layer->value_heads * layer->shape.value_width;
    delta_text text = {.length = length,
                       .inputs = inputs,
                       .expected = host_array(outputs, sizeof(delta_output)),
                       .first_results = host_poison(outputs, sizeof(ls_bf16))};
    for (int head = 0; head < layer->value_heads; head++)
        compute_head(layer, &text, head);
    return text;
}

delta_text random_delta_text(const delta_layer *layer, int length) {
    return delta_text_of(layer, random_delta_inputs(layer, length), length);
}
