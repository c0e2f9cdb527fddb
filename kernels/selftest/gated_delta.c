/* Checks of `gated_delta`. */
#include "kernels/selftest/checks.h"
#include "kernels/selftest/gated_delta_steps.h"

/* A page's block for attention heads of widths 256 and 16, in bf16 and in 8 bits. */
enum { WIDE_BLOCK = 16384, WIDE_8_BIT_BLOCK = 8768, NARROW_BLOCK = 1024, NARROW_8_BIT_BLOCK = 608 };

static const delta_shape real_shape = {
    .key_heads = 1, .group = 2, .key_width = 128, .value_width = 128};
static const delta_shape small_shape = {
    .key_heads = 1, .group = 3, .key_width = 16, .value_width = 32};

static void decode(delta_rank *rank, delta_span span) {
    run_delta_step(rank, &(delta_step){.decodes = {span}});
}

static void prefill(delta_rank *rank, delta_span span) {
    run_delta_step(rank, &(delta_step){.prefills = {span}});
}

/* Decodes one sequence from its start, and prefills and then decodes two others. */
static void check_shape(delta_shape shape, delta_rank_settings settings) {
    begin_case(
        "Gated DeltaNet: %d heads from head %d in groups of %d, %d by %d, blocks of %d bytes",
        settings.heads, settings.first_head, shape.group, shape.key_width, shape.value_width,
        settings.block_bytes);
    delta_layer layer = random_delta_layer(shape);
    delta_text long_text = random_delta_text(&layer, 24), short_text = random_delta_text(&layer, 6);
    settings.sequences = 3;
    settings.rows = 24;
    delta_rank rank = begin_delta_rank(&layer, settings);
    delta_sequence a = new_delta_sequence(&rank, &short_text),
                   b = new_delta_sequence(&rank, &long_text),
                   c = new_delta_sequence(&rank, &long_text);
    run_delta_step(&rank, &(delta_step){.decodes = {{&a, .rows = 1}},
                                        .prefills = {{&b, .rows = 19}, {&c, .rows = 2}}});
    run_delta_step(&rank, &(delta_step){.decodes = {{&b, .rows = 1}, {&a, .rows = 1}},
                                        .prefills = {{&c, .rows = 1}}});
    for (int i = 0; i < 3; i++)
        run_delta_step(
            &rank, &(delta_step){.decodes = {{&a, .rows = 1}, {&b, .rows = 1}, {&c, .rows = 1}}});
    b.position = 0; /* a new sequence gets the pages of one that has ended */
    prefill(&rank, (delta_span){&b, .rows = 4});
    end_delta_rank(&rank);
    end_case();
}

void gated_delta_at_every_shape(void) {
    static const struct {
        delta_shape shape; /* key heads, group, key width, value width, padding */
        delta_rank_settings settings;
    } cases[] = {
        {{2, 1, 128, 128, 0}, {.heads = 2, .block_bytes = WIDE_BLOCK}},
        {{2, 2, 128, 128, 0}, {.first_head = 1, .heads = 2, .block_bytes = WIDE_8_BIT_BLOCK}},
        {{3, 1, 16, 16, 0}, {.heads = 3, .block_bytes = NARROW_8_BIT_BLOCK}},
        {{3, 3, 16, 32, 4}, {.first_head = 2, .heads = 5, .block_bytes = NARROW_BLOCK}},
        {{1, 3, 48, 80, 0}, {.heads = 3, .drafts = 2, .block_bytes = NARROW_BLOCK}},
        {{1, 4, 128, 16, 9}, {.first_head = 3, .heads = 1, .block_bytes = WIDE_BLOCK}},
        {{1, 1, 64, 128, 0}, {.heads = 1, .block_bytes = WIDE_BLOCK}},
        {{1, 1, 16, 16, 0}, {.heads = 0, .block_bytes = NARROW_BLOCK}},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        check_shape(cases[i].shape, cases[i].settings);
}

/* Prefills a text in one span and, beside it, in spans that end at the edges of chunks of 64. */
static void check_long_prefill(delta_shape shape, int length) {
    begin_case("Gated DeltaNet: a prefill of %d tokens, %d by %d", length, shape.key_width,
               shape.value_width);
    static const int span_rows[] = {64, 65, 63, 128, 129};
    delta_layer layer = random_delta_layer(shape);
    delta_text text = random_delta_text(&layer, length + 1);
    delta_rank rank = begin_delta_rank(&layer, (delta_rank_settings){.heads = layer.value_heads,
                                                                     .block_bytes = WIDE_BLOCK,
                                                                     .sequences = 2,
                                                                     .rows = length + 64});
    delta_sequence whole = new_delta_sequence(&rank, &text), cut = new_delta_sequence(&rank, &text);
    run_delta_step(
        &rank, &(delta_step){.prefills = {{&cut, .rows = span_rows[0]}, {&whole, .rows = length}}});
    for (int i = 1; i < LS_COUNT(span_rows) && cut.position + span_rows[i] <= length; i++)
        prefill(&rank, (delta_span){&cut, .rows = span_rows[i]});
    run_delta_step(&rank, &(delta_step){.decodes = {{&whole, .rows = 1}, {&cut, .rows = 1}}});
    end_delta_rank(&rank);
    end_case();
}

void gated_delta_prefills_long_spans(void) {
    check_long_prefill(real_shape, 140);
    check_long_prefill(small_shape, 450);
}

/* Equal keys with a beta near 1 are the worst case for the chunked form's triangular solve. The
 * values vary, so every token overwrites what the one before it has written. */
void gated_delta_prefills_equal_keys(void) {
    enum { LENGTH = 80 };
    begin_case("Gated DeltaNet: a prefill in which all keys are equal");
    delta_layer layer = random_delta_layer(small_shape);
    float *inputs = random_delta_inputs(&layer, LENGTH);
    for (size_t i = 1; i < LENGTH; i++) {
        float *row = inputs + i * layer.columns[DELTA_PARTS];
        memcpy(row, inputs, layer.columns[PART_V] * sizeof *row);
        for (int head = 0; head < layer.value_heads; head++)
            row[delta_column(&layer, PART_B, head)] = 4;
    }
    delta_text text = delta_text_of(&layer, inputs, LENGTH);
    delta_rank rank = begin_delta_rank(&layer, (delta_rank_settings){.heads = layer.value_heads,
                                                                     .block_bytes = NARROW_BLOCK,
                                                                     .sequences = 1,
                                                                     .rows = LENGTH});
    delta_sequence sequence = new_delta_sequence(&rank, &text);
    prefill(&rank, (delta_span){&sequence, .rows = LENGTH});
    end_delta_rank(&rank);
    end_case();
}

/* Returns a decode span of at most `most_rows` rows, with a random verdict on its drafts. The first
 * rejected draft may have a NaN. */
static delta_span random_drafts(delta_sequence *sequence, int most_rows) {
    delta_span span = {sequence, .rows = random_between(1, most_rows)};
    span.wrong_rows = random_between(0, span.rows - 1);
    span.has_nan = span.wrong_rows > 0 && random_between(0, 1);
    span.nan_part = PART_K;
    return span;
}

static void check_graph(delta_shape shape, int drafts, int steps) {
    begin_case("Gated DeltaNet: a graph with up to %d drafts, %d by %d", drafts, shape.key_width,
               shape.value_width);
    enum { SEQUENCES = 3 };
    delta_layer layer = random_delta_layer(shape);
    delta_text text = random_delta_text(&layer, steps * (1 + drafts));
    delta_rank rank =
        begin_delta_rank(&layer, (delta_rank_settings){.heads = layer.value_heads,
                                                       .drafts = drafts,
                                                       .block_bytes = WIDE_8_BIT_BLOCK,
                                                       .sequences = SEQUENCES,
                                                       .rows = MAX_DELTA_SPANS + SEQUENCES * drafts,
                                                       .uses_graph = true});
    delta_sequence sequences[SEQUENCES];
    for (int i = 0; i < SEQUENCES; i++)
        sequences[i] = new_delta_sequence(&rank, &text);
    run_delta_step(&rank, &(delta_step){0}); /* the graph is recorded on padding alone */
    decode(&rank, (delta_span){&sequences[0], .rows = 1 + drafts});
    for (int i = 1; i < steps; i++) {
        delta_step step = {0};
        for (int span = 0; span < SEQUENCES - i % 2; span++)
            step.decodes[span] = random_drafts(&sequences[(i + span) % SEQUENCES], 1 + drafts);
        run_delta_step(&rank, &step);
    }
    end_delta_rank(&rank);
    end_case();
}

void gated_delta_graph_replays_after_rejected_drafts(void) {
    check_graph(small_shape, /* drafts */ 0, /* steps */ 6);
    check_graph(small_shape, /* drafts */ 1, /* steps */ 8);
    check_graph(small_shape, /* drafts */ LS_MAX_DECODE_ROWS - 1, /* steps */ 6);
    check_graph(real_shape, /* drafts */ 3, /* steps */ 5);
}

/* Takes a snapshot in a prefill that starts after accepted drafts, and continues from both states.
 */
static void check_snapshot(delta_shape shape, int rows, int snapshot_rows) {
    begin_case("Gated DeltaNet: a snapshot after %d of %d rows, %d by %d", snapshot_rows, rows,
               shape.key_width, shape.value_width);
    delta_layer layer = random_delta_layer(shape);
    delta_text text = random_delta_text(&layer, rows + 8);
    delta_rank rank = begin_delta_rank(&layer, (delta_rank_settings){.heads = layer.value_heads,
                                                                     .drafts = 3,
                                                                     .block_bytes = NARROW_BLOCK,
                                                                     .sequences = 4,
                                                                     .rows = rows + 8});
    delta_sequence sequence = new_delta_sequence(&rank, &text), snapshot = {0};
    delta_sequence other = new_delta_sequence(&rank, &text), early_snapshot = {0};
    decode(&rank, (delta_span){&sequence, .rows = 4, .wrong_rows = 1});
    delta_step step = {
        .prefills = {{&other, .rows = 4, .snapshot = &early_snapshot, .snapshot_position = 2},
                     {&sequence, .rows = rows, .snapshot = &snapshot,
                      .snapshot_position = sequence.position + snapshot_rows}}};
    run_delta_step(&rank, &step);
    run_delta_step(&rank,
                   &(delta_step){.decodes = {{&sequence, .rows = 1}, {&early_snapshot, .rows = 2}},
                                 .prefills = {{&snapshot, .rows = 5}}});
    end_delta_rank(&rank);
    end_case();
}

void gated_delta_continues_from_snapshots(void) {
    check_snapshot(small_shape, /* rows */ 5, /* snapshot_rows */ 1);
    check_snapshot(small_shape, /* rows */ 13, /* snapshot_rows */ 13);
    check_snapshot(small_shape, /* rows */ 70, /* snapshot_rows */ 64);
    check_snapshot(small_shape, /* rows */ 160, /* snapshot_rows */ 77);
    check_snapshot(real_shape, /* rows */ 20, /* snapshot_rows */ 13);
}

/* Many heads and short spans, whose chunks outnumber those that a GPU's scratch holds at a time. */
void gated_delta_prefills_many_short_spans(void) {
    enum { SPANS = 3, ROWS = 3 };
    begin_case("Gated DeltaNet: many heads, and short spans with drafts and snapshots");
    delta_layer layer = random_delta_layer(
        (delta_shape){.key_heads = 2, .group = 4, .key_width = 16, .value_width = 16});
    delta_text text = random_delta_text(&layer, 2 * ROWS + 1);
    delta_rank rank = begin_delta_rank(&layer, (delta_rank_settings){.heads = layer.value_heads,
                                                                     .drafts = ROWS - 1,
                                                                     .block_bytes = NARROW_BLOCK,
                                                                     .sequences = 2 * SPANS,
                                                                     .rows = SPANS * ROWS});
    delta_sequence sequences[SPANS], snapshots[SPANS];
    delta_step drafts = {0}, prefills = {0}, continued = {0}, resumed = {0};
    for (int i = 0; i < SPANS; i++) {
        sequences[i] = new_delta_sequence(&rank, &text);
        drafts.decodes[i] = (delta_span){&sequences[i], .rows = ROWS};
        prefills.prefills[i] = (delta_span){&sequences[i], .rows = ROWS, .snapshot = &snapshots[i],
                                            .snapshot_position = ROWS + 1};
        continued.decodes[i] = (delta_span){&sequences[i], .rows = 1};
        resumed.decodes[i] = (delta_span){&snapshots[i], .rows = 1};
    }
    run_delta_step(&rank, &drafts);
    run_delta_step(&rank, &prefills);
    run_delta_step(&rank, &continued);
    run_delta_step(&rank, &resumed);
    end_delta_rank(&rank);
    end_case();
}

void gated_delta_continues_a_copy_from_any_draft(void) {
    enum { ROWS = 5 };
    begin_case("Gated DeltaNet: copies of a state with drafts");
    delta_layer layer = random_delta_layer(small_shape);
    delta_text text = random_delta_text(&layer, 3 * ROWS);
    delta_rank rank = begin_delta_rank(&layer, (delta_rank_settings){.heads = layer.value_heads,
                                                                     .drafts = ROWS - 1,
                                                                     .block_bytes = NARROW_BLOCK,
                                                                     .sequences = 1 + 2 * ROWS,
                                                                     .rows = ROWS});
    delta_sequence source = new_delta_sequence(&rank, &text);
    decode(&rank, (delta_span){&source, .rows = ROWS});
    decode(&rank, (delta_span){&source, .rows = ROWS});
    for (int rejected = 0; rejected < ROWS; rejected++, source.position--) {
        delta_sequence a = fork_delta_sequence(&rank, &source),
                       b = fork_delta_sequence(&rank, &source);
        run_delta_step(&rank,
                       &(delta_step){.decodes = {{&a, .rows = 1}}, .prefills = {{&b, .rows = 2}}});
        run_delta_step(&rank, &(delta_step){.decodes = {{&a, .rows = 1}, {&b, .rows = 1}}});
    }
    end_delta_rank(&rank);
    end_case();
}

static void check_nan(delta_part part, const char *name) {
    begin_case("Gated DeltaNet: NaN in %s", name);
    delta_layer layer = random_delta_layer(small_shape);
    delta_text text = random_delta_text(&layer, 24);
    delta_rank rank = begin_delta_rank(&layer, (delta_rank_settings){.heads = layer.value_heads,
                                                                     .drafts = 3,
                                                                     .block_bytes = NARROW_BLOCK,
                                                                     .sequences = 3,
                                                                     .rows = 28});
    delta_sequence drafting = new_delta_sequence(&rank, &text),
                   prompt = new_delta_sequence(&rank, &text), snapshot = {0};
    delta_step step = {
        .decodes = {{&drafting, .rows = 4, .wrong_rows = 2, .has_nan = true, .nan_part = part}},
        .prefills = {{&prompt, .rows = 24, .wrong_rows = 4, .has_nan = true, .nan_part = part,
                      .snapshot = &snapshot, .snapshot_position = 16}}};
    run_delta_step(&rank, &step);
    prompt.position = 0; /* a new sequence gets the pages that hold NaN */
    run_delta_step(&rank, &(delta_step){.decodes = {{&drafting, .rows = 3},
                                                    {&snapshot, .rows = 1},
                                                    {&prompt, .rows = 2}}});
    end_delta_rank(&rank);
    end_case();
}

void gated_delta_confines_nan(void) {
    check_nan(PART_Q, "a query");
    check_nan(PART_K, "a key");
    check_nan(PART_V, "a value");
    check_nan(PART_B, "beta");
    check_nan(PART_A, "the decay");
}

/* Takes two sequences through the text in random spans of both kinds. The second sometimes goes
 * back to a snapshot. */
static void run_in_random_spans(const delta_layer *layer, const delta_text *text,
                                delta_rank_settings settings) {
    enum { SEQUENCES = 2, MOST_SNAPSHOTS = 3, MOST_ROWS = 16 };
    settings.sequences = SEQUENCES + MOST_SNAPSHOTS;
    settings.rows = SEQUENCES * MOST_ROWS;
    delta_rank rank = begin_delta_rank(layer, settings);
    delta_sequence sequences[] = {new_delta_sequence(&rank, text), new_delta_sequence(&rank, text)};
    while (sequences[0].position < text->length || sequences[1].position < text->length) {
        delta_step step = {0};
        delta_span *next_decode = step.decodes, *next_prefill = step.prefills;
        delta_sequence snapshot = {0};
        for (int i = 0; i < SEQUENCES; i++) {
            int position = sequences[i].position, left = text->length - position;
            if (left > 0 && random_between(0, 1)) {
                *next_decode++ = random_drafts(&sequences[i], LS_MIN(1 + settings.drafts, left));
            } else if (left > 0) {
                delta_span span = {&sequences[i],
                                   .rows = random_between(1, LS_MIN(MOST_ROWS, left))};
                if (i == 1 && rank.sequence_count < settings.sequences) {
                    span.snapshot = &snapshot;
                    span.snapshot_position = position + random_between(1, span.rows);
                }
                *next_prefill++ = span;
            }
        }
        run_delta_step(&rank, &step);
        if (snapshot.text)
            sequences[1] = snapshot;
    }
    end_delta_rank(&rank);
}

static void check_deterministic(delta_shape shape, int length) {
    begin_case("deterministic Gated DeltaNet: %d by %d", shape.key_width, shape.value_width);
    delta_layer layer = random_delta_layer(shape);
    delta_text text = random_delta_text(&layer, length);
    delta_rank_settings settings = {.heads = layer.value_heads,
                                    .block_bytes = WIDE_BLOCK,
                                    .sequences = 1,
                                    .rows = length,
                                    .deterministic = true};
    delta_rank rank = begin_delta_rank(&layer, settings);
    delta_sequence whole = new_delta_sequence(&rank, &text);
    prefill(&rank, (delta_span){&whole, .rows = length});
    end_delta_rank(&rank);

    settings.first_head = 1;
    settings.heads--;
    settings.drafts = 4;
    settings.block_bytes = WIDE_8_BIT_BLOCK;
    run_in_random_spans(&layer, &text, settings);
    end_case();
}

void deterministic_gated_delta_ignores_spans_and_heads(void) {
    check_deterministic(real_shape, /* length */ 40);
    check_deterministic(
        (delta_shape){.key_heads = 2, .group = 2, .key_width = 16, .value_width = 48, .padding = 2},
        /* length */ 80);
}
