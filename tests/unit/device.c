#include "tests/unit/device.h"

#include <stdlib.h>

#include "base/host.h"

/* Every page of a recurrent state holds all of this, so that a page from elsewhere is noticed. */
typedef struct {
    uint64_t hash; /* of the applied tokens */
    int applied, drafts;
    uint64_t draft_inputs[LS_MAX_DECODE_ROWS];
    int step, slot; /* that wrote it */
} recurrent_state;

typedef union {
    uint64_t cells[2][LS_PAGE_TOKENS]; /* [layer][token] */
    struct {
        recurrent_state state;
        int index_in_state;
    };
} page;

struct device {
    ls_step_limits limits;
    ls_step_shape *graphs; /* NULL if steps are not padded */
    int graph_count;
    page *pages, *host_pages;
    int32_t *table, *last_sampled;
    int32_t *state_tables; /* [table][slot][state page][CP rank] */
    uint64_t *row_states;  /* [row] the state's hash after it */
    ls_token_penalty *penalty_state;
    struct {
        int step, slot;
    } * writers; /* [page] */
    int steps;
    ls_page_move *swap_ins, *swap_outs;
    int swap_in_count, swap_out_count;
    const char *fault;
};

device *device_create(const ls_schedule_settings *settings) {
    size_t slots = settings->limits.slots, cp_size = settings->limits.cp_size;
    device *self = ls_alloc(1, sizeof *self);
    *self =
        (device){.limits = settings->limits,
                 .pages = ls_alloc(cp_size * settings->pages, sizeof(page)),
                 .host_pages = ls_alloc(cp_size * settings->host_pages, sizeof(page)),
                 .table = ls_alloc(slots * settings->limits.table_width,
                                   settings->limits.tables.count * sizeof(int32_t)),
                 .state_tables = ls_alloc(LS_STATE_TABLES * slots * cp_size,
                                          settings->limits.tables.state_pages * sizeof(int32_t)),
                 .row_states = ls_alloc(settings->limits.rows, sizeof(uint64_t)),
                 .last_sampled = ls_alloc(slots * LS_MAX_DECODE_ROWS, sizeof(int32_t)),
                 .penalty_state = ls_alloc(slots * SIMULATED_VOCABULARY, sizeof(ls_token_penalty)),
                 .writers = ls_alloc(cp_size * settings->pages, sizeof *self->writers)};
    if (settings->pad_batches)
        self->graphs = ls_padded_shapes(&settings->limits, &self->graph_count);
    return self;
}

void device_destroy(device *self) {
    void *arrays[] = {self->pages,         self->host_pages,   self->table,     self->last_sampled,
                      self->penalty_state, self->writers,      self->swap_ins,  self->swap_outs,
                      self->graphs,        self->state_tables, self->row_states};
    for (size_t i = 0; i < sizeof arrays / sizeof(void *); i++)
        free(arrays[i]);
    free(self);
}

static void require(device *self, bool condition, const char *fault) {
    self->fault = condition ? self->fault : fault;
}

static uint64_t fold(uint64_t hash, uint64_t value) {
    return hash * 0x100000001b3 + value + 1;
}

static uint64_t first_layer(int32_t token, int position, int table, int frequency_set) {
    return fold(fold(fold(token, position), table), frequency_set);
}

static uint64_t finish_hash(uint64_t hash, const ls_token_penalty *penalty_state) {
    for (int token = 0; penalty_state && token < SIMULATED_VOCABULARY; token++)
        hash = fold(hash, penalty_state[token].seen + ls_float_bits(penalty_state[token].bias));
    return ls_mix(hash);
}

int32_t token_of(uint64_t hash) {
    return (hash >> 32) % 3 > 0 ? 0 : (int32_t)(hash % SIMULATED_VOCABULARY);
}

static int first_seen(const ls_tables *tables, int table, int position) {
    return table < tables->full_attention_tables ? 0
                                                 : LS_MAX(position - tables->window_tokens + 1, 0);
}

uint64_t expected_hash(const ls_tables *tables, int frequency_set, uint64_t noise_key,
                       const int32_t *tokens, int count, const ls_token_penalty *penalty_state) {
    uint64_t hash = noise_key;
    for (int table = 0; table < tables->count; table++) {
        uint64_t context = 0;
        for (int i = first_seen(tables, table, count - 1); i < count; i++) {
            int first = table < tables->full_attention_tables ? i : first_seen(tables, table, i);
            context = table < tables->full_attention_tables ? context : 0;
            for (int key = first; key <= i; key++)
                context = fold(context, first_layer(tokens[key], key, table, frequency_set));
            hash = fold(hash, context);
        }
    }
    uint64_t state = 0;
    for (int i = 0; tables->state_pages > 0 && i < count; i++)
        state = fold(state, first_layer(tokens[i], i, tables->count, frequency_set));
    return finish_hash(fold(hash, state), penalty_state);
}

static int page_of(device *self, int table, ls_row row, int position) {
    int place = position / LS_PAGE_TOKENS;
    int id =
        self->table[(table * self->limits.slots + row.slot) * self->limits.table_width + place];
    require(self, (row.page_offset + place - id) % self->limits.cp_size == 0,
            "a page is on the wrong CP rank");
    return id;
}

static uint64_t *cell(device *self, int table, int layer, ls_row row, int position) {
    return &self->pages[page_of(self, table, row, position)]
                .cells[layer][position % LS_PAGE_TOKENS];
}

static void move_pages(device *self, const page *from, page *to, const ls_page_move *moves,
                       int count) {
    for (int i = 0; i < count; i++) {
        require(self, (moves[i].from - moves[i].to) % self->limits.cp_size == 0,
                "a page moves to another CP rank");
        to[moves[i].to] = from[moves[i].from];
    }
}

static void scatter(void *words, const ls_word_write *writes, int count) {
    for (int i = 0; i < count; i++)
        memcpy((uint32_t *)words + writes[i].index, &writes[i].value, sizeof(uint32_t));
}

static void write_page_tables(device *self, const ls_word_write *writes, int count) {
    uint64_t kv_entries = ls_kv_table_entries(&self->limits);
    int cp_size = self->limits.cp_size;
    for (const ls_word_write *write = writes; write < writes + count; write++)
        if (write->index < kv_entries)
            self->table[write->index] = (int32_t)write->value;
        else
            self->state_tables[(write->index - kv_entries) * cp_size + write->value % cp_size] =
                (int32_t)write->value;
}

static bool has_graph(const device *self, const ls_step_shape *shape) {
    for (const ls_step_shape *graph = self->graphs; graph < self->graphs + self->graph_count;
         graph++)
        if (graph->decode_spans == shape->decode_spans && graph->draft_rows == shape->draft_rows)
            return graph->rows == shape->rows && graph->most_drafts == shape->most_drafts;
    return false;
}

static void check_shape(device *self, const ls_step *step, const ls_step_shape *shape) {
    ls_step_shape most = ls_largest_step(&self->limits);
    require(self,
            shape->rows <= most.rows && shape->spans <= most.spans &&
                shape->samples <= most.samples && shape->page_writes <= most.page_writes &&
                shape->cleared_slots <= most.cleared_slots &&
                shape->penalty_writes <= most.penalty_writes && shape->copies <= most.copies &&
                shape->swap_ins <= most.swap_ins && shape->swap_outs <= most.swap_outs,
            "a list overflows");
    int row = 0;
    for (int i = 0; i < shape->spans; i++) {
        ls_row_span span = step->spans[i];
        require(self, span.first_row == row, "a span is out of place");
        if (span.slot == LS_PADDING)
            require(self, span.rows == (shape->draft_rows == 0), "a padding span has wrong rows");
        else if (i < shape->decode_spans)
            require(self, span.rows >= 1 && span.rows <= 1 + shape->most_drafts,
                    "a decode span has too many rows");
        for (int position = span.position; position < span.position + span.rows; position++, row++)
            require(self, step->rows[row].slot == span.slot && step->rows[row].position == position,
                    "a row disagrees with its span");
    }
    for (; row < shape->rows; row++)
        require(self, step->rows[row].slot == LS_PADDING, "rows have no span");
    bool only_decodes = shape->decode_spans == shape->spans;
    require(self,
            shape->draft_rows == 0 || (only_decodes && shape->samples == shape->rows &&
                                       shape->rows == shape->spans + shape->draft_rows &&
                                       shape->most_drafts <= self->limits.drafts),
            "a step with drafts has a wrong shape");
    if (self->graphs && only_decodes && shape->rows > 0)
        require(self, has_graph(self, shape), "a decode step has no graph");
    for (int i = 0; i < shape->samples && shape->samples == shape->rows; i++)
        require(self, step->sample_rows[i] == i, "all rows sample, but out of order");
}

static void apply_changes(device *self, const ls_step *step, const ls_step_shape *shape) {
    move_pages(self, self->host_pages, self->pages, self->swap_ins, self->swap_in_count);
    move_pages(self, self->pages, self->host_pages, self->swap_outs, self->swap_out_count);
    free(self->swap_ins);
    free(self->swap_outs);
    self->swap_ins =
        ls_copy(step->swap_ins, self->swap_in_count = shape->swap_ins, sizeof(ls_page_move));
    self->swap_outs =
        ls_copy(step->swap_outs, self->swap_out_count = shape->swap_outs, sizeof(ls_page_move));

    write_page_tables(self, step->page_writes, shape->page_writes);
    for (int i = 0; i < shape->cleared_slots; i++)
        memset(self->penalty_state + step->cleared_slots[i] * SIMULATED_VOCABULARY, 0,
               SIMULATED_VOCABULARY * sizeof(ls_token_penalty));
    scatter(self->penalty_state, step->penalty_writes, shape->penalty_writes);
    move_pages(self, self->pages, self->pages, step->copies, shape->copies);
    for (int i = 0; i < shape->swap_ins + shape->swap_outs; i++) {
        int id =
            i < shape->swap_ins ? step->swap_ins[i].to : step->swap_outs[i - shape->swap_ins].from;
        self->writers[id].step = self->steps;
        self->writers[id].slot = -1;
    }
}

static void run_drafter(device *self, const ls_step *step, const ls_step_shape *shape) {
    for (const ls_row_span *span = step->spans; span < step->spans + shape->decode_spans; span++)
        for (int j = 1; j < span->rows && step->rows[span->first_row + j].token < 0; j++) {
            require(self,
                    step->rows[span->first_row + j].token == ls_device_token_code(j) &&
                        j <= shape->model_drafts,
                    "a row wants a draft that the drafter does not make");
            self->last_sampled[span->slot * LS_MAX_DECODE_ROWS + j] =
                token_of(step->samples[span->first_row + j - 1].noise_key);
        }
}

static void note_writer(device *self, int id, int slot) {
    require(self, self->writers[id].step != self->steps || self->writers[id].slot == slot,
            "a page has two writers");
    self->writers[id].step = self->steps;
    self->writers[id].slot = slot;
}

static int state_page_count(const device *self) {
    return self->limits.tables.state_pages * self->limits.cp_size;
}

static const int32_t *state_ids(const device *self, int table, int slot) {
    return self->state_tables + (table * self->limits.slots + slot) * state_page_count(self);
}

static void store_state(device *self, int table, int slot, recurrent_state state) {
    const int32_t *ids = state_ids(self, table, slot);
    state.step = self->steps;
    state.slot = slot;
    for (int i = 0; i < state_page_count(self); i++) {
        require(self, self->writers[ids[i]].step != self->steps, "a state's page has two uses");
        note_writer(self, ids[i], /* slot, which no row may share */ -1);
        self->pages[ids[i]].state = state;
        self->pages[ids[i]].index_in_state = i;
    }
}

/* Returns the hash of the state at the span's start. */
static uint64_t load_state(device *self, ls_row_span span) {
    if (span.position == 0)
        return 0;
    const int32_t *ids = state_ids(self, LS_LIVE_STATE_TABLE, span.slot);
    recurrent_state state = self->pages[ids[0]].state;
    for (int i = 0; i < state_page_count(self); i++)
        require(self,
                self->pages[ids[i]].index_in_state == i &&
                    memcmp(&self->pages[ids[i]].state, &state, sizeof state) == 0,
                "a state's pages do not belong together");
    int accepted = span.position - state.applied;
    bool can_continue = accepted >= 0 && accepted <= LS_MIN(state.drafts, self->limits.drafts);
    require(self, can_continue, "a state is at another position than its span");
    for (int i = 0; can_continue && i < accepted; i++)
        state.hash = fold(state.hash, state.draft_inputs[i]);
    return state.hash;
}

static void run_recurrent_layer(device *self, const ls_step *step, ls_row_span span, bool decodes) {
    require(self,
            span.snapshot_position == 0 || (!decodes && span.snapshot_position > span.position &&
                                            span.snapshot_position <= span.position + span.rows),
            "a snapshot is outside its prefill span");
    uint64_t hash = load_state(self, span);
    recurrent_state state = {0};
    for (int i = 0; i < span.rows; i++) {
        ls_row row = step->rows[span.first_row + i];
        uint64_t input = first_layer(ls_resolve_token(self->last_sampled, row.slot, row.token),
                                     row.position, self->limits.tables.count, row.frequency_set);
        self->row_states[span.first_row + i] = hash = fold(hash, input);
        if (decodes && i > 0)
            state.draft_inputs[state.drafts++] = input;
        else
            state = (recurrent_state){.hash = hash, .applied = row.position + 1};
        if (row.position + 1 == span.snapshot_position)
            store_state(self, LS_SNAPSHOT_TABLE, span.slot, state);
    }
    store_state(self, LS_LIVE_STATE_TABLE, span.slot, state);
}

static void run_layers(device *self, int table, const ls_step *step, const ls_step_shape *shape) {
    for (const ls_row *row = step->rows; row < step->rows + shape->rows; row++) {
        if (row->slot == LS_PADDING)
            continue;
        note_writer(self, page_of(self, table, *row, row->position), row->slot);
        int32_t token = ls_resolve_token(self->last_sampled, row->slot, row->token);
        *cell(self, table, 0, *row, row->position) =
            first_layer(token, row->position, table, row->frequency_set);
    }
    for (const ls_row *row = step->rows; row < step->rows + shape->rows; row++) {
        if (row->slot == LS_PADDING)
            continue;
        int first = first_seen(&self->limits.tables, table, row->position);
        bool continues_span = first == 0 && row > step->rows && row[-1].slot == row->slot;
        uint64_t context = continues_span ? *cell(self, table, 1, *row, row->position - 1) : 0;
        for (int i = continues_span ? row->position : first; i <= row->position; i++)
            context = fold(context, *cell(self, table, 0, *row, i));
        *cell(self, table, 1, *row, row->position) = context;
    }
}

/* Attention may read a prefix group's keys through its first span's pages. */
static void check_prefix_group(device *self, const ls_step *step, const ls_step_shape *shape,
                               int index) {
    ls_row_span span = step->spans[index];
    ls_prefix_group group = span.prefix_group;
    int first = index - group.index;
    bool placed = first >= 0 && group.size > 1 && group.index < group.size &&
                  first + group.size <= shape->decode_spans;
    require(self, placed, "a prefix group is not among the decode spans");
    if (!placed)
        return;
    for (int i = 0; i < group.size; i++) {
        ls_row_span other = step->spans[first + i];
        require(self,
                other.prefix_group.index == i && other.prefix_group.size == group.size &&
                    other.prefix_group.tokens == group.tokens &&
                    other.page_offset == span.page_offset,
                "a prefix group's spans disagree");
    }
    require(self, group.tokens % LS_PAGE_TOKENS == 0 && group.tokens <= span.position,
            "a prefix group shares a page that is not whole");
    for (int table = 0; table < self->limits.tables.full_attention_tables; table++)
        for (int key = 0; key < group.tokens; key++)
            require(self,
                    *cell(self, table, 1, step->rows[step->spans[first].first_row], key) ==
                        *cell(self, table, 1, step->rows[span.first_row], key),
                    "a prefix group's keys differ");
}

const char *device_run(device *self, const ls_step *step, const ls_step_shape *shape,
                       device_sample *results) {
    self->steps++;
    check_shape(self, step, shape);
    apply_changes(self, step, shape);
    run_drafter(self, step, shape);
    const ls_tables *tables = &self->limits.tables;
    for (int span = 0; tables->state_pages > 0 && span < shape->spans; span++)
        if (step->spans[span].slot != LS_PADDING)
            run_recurrent_layer(self, step, step->spans[span], span < shape->decode_spans);
    for (int table = 0; table < tables->count; table++)
        run_layers(self, table, step, shape);
    for (int span = 0; span < shape->spans; span++)
        if (step->spans[span].prefix_group.size > 0)
            check_prefix_group(self, step, shape, span);
    for (int i = 0; i < shape->samples; i++) {
        ls_sampling_params sample = step->samples[i];
        if (sample.slot == LS_PADDING)
            continue;
        ls_row row = step->rows[step->sample_rows[i]];
        ls_token_penalty *penalty_state =
            sample.penalised ? self->penalty_state + sample.slot * SIMULATED_VOCABULARY : NULL;
        uint64_t hash = sample.forced ? (uint64_t)sample.forced_token : sample.noise_key;
        for (int table = 0; table < tables->count; table++)
            for (int key = first_seen(tables, table, row.position); key <= row.position; key++)
                hash = fold(hash, *cell(self, table, 1, row, key));
        hash = fold(hash, self->row_states[step->sample_rows[i]]);
        int32_t *latest = &self->last_sampled[sample.slot * LS_MAX_DECODE_ROWS];
        results[i] = (device_sample){
            .hash = finish_hash(hash, penalty_state),
            .valid = sample.draft_index == 0 ||
                     (results[i - 1].valid && ls_resolve_token(self->last_sampled, sample.slot,
                                                               sample.draft_token) == *latest)};
        if (sample.forced || !results[i].valid)
            continue;
        *latest = token_of(results[i].hash);
        if (penalty_state)
            penalty_state[*latest].seen++;
    }
    return self->fault;
}
