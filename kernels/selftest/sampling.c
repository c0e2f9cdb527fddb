#include "kernels/selftest/checks.h"
#include "kernels/selftest/sampling_reference.h"
#include "kernels/selftest/sharded_sampling.h"

typedef enum {
    SPREAD,   /* bell-shaped around zero */
    TIED,     /* a few distinct values, both zeros among them */
    CLOSE,    /* apart only in their last two bytes */
    NEGATIVE, /* far enough under zero that their exponentials vanish */
    PADDING,
} logit_kind;

typedef struct {
    logit_kind logits;
    float temperature;
    int top_k;
    float top_p, min_p;
    bool marked;
} recipe;

static const recipe recipes[] = {
    {SPREAD, 0, 0, 1, 0, false},        {SPREAD, 0.7F, 40, 0.9F, 0.02F, true},
    {SPREAD, 1, 0, 1, 0, false},        {PADDING, 1, 5, 0.5F, 0.1F, true},
    {CLOSE, 0.01F, 0, 0.6F, 0, false},  {TIED, 0, 0, 1, 0, false},
    {SPREAD, 1.3F, 0, 0.95F, 0, false}, {TIED, 2, 7, 1, 0, false},
    {SPREAD, 0, 0, 1, 0, true},         {SPREAD, 1, 1, 1, 0, false},
    {CLOSE, 1, 300, 1, 0, false},       {NEGATIVE, 0.5F, 50, 0.8F, 0, false},
    {TIED, 3, 600, 0.9F, 0, false},     {SPREAD, 4, 1000000, 1, 0, true},
    {SPREAD, 1, 0, 1e-6F, 0, false},    {SPREAD, 5, 0, 1, 0.6F, true},
    {TIED, 1, 0, 1, 1, false},          {NEGATIVE, 1e-3F, 0, 1, 0, true},
};

/* Marked draws keep to a grid on which their scores are exact in fp32. */
static float on_grid(float value) {
    return roundf(value * 1024) / 1024;
}

static float random_logit(logit_kind kind) {
    float bell = random_float(3) + random_float(3) + random_float(3);
    switch (kind) {
    case TIED:
        return roundf(fminf(bell, 4) / 2);
    case CLOSE:
        return 5 + bell / 1000;
    case NEGATIVE:
        return bell - 150;
    default:
        return kind == PADDING ? NAN : bell;
    }
}

static ls_mark random_mark(void) {
    int kind = random_between(0, 19);
    float bias = kind == 0 ? -100 : kind < 4 ? on_grid(random_float(6)) : 0;
    uint32_t generated = kind % 2 ? (uint32_t)random_between(0, 3) : 0;
    return (ls_mark){bias, generated + (kind % 3 ? 0 : LS_IN_PROMPT)};
}

static ls_draw make_draw(const recipe *r, int index, int slot) {
    return (ls_draw){
        .noise_key = (uint64_t)(random_unit() * 0x1p64),
        .slot = r->logits == PADDING ? LS_PADDING : slot,
        .top_k = r->top_k,
        .temperature = r->temperature,
        .top_p = r->top_p,
        .min_p = r->min_p,
        .repetition_penalty = index % 2 ? 2 : 0.5F,
        .frequency_penalty = 0.375F,
        .presence_penalty = index % 3 ? 0.75F : -1.25F,
        .marked = r->marked,
        .logprob = index % 4 != 3,
        .lists = index % 5 != 4,
    };
}

/* Every slot has marks, so that an unmarked draw which applies them goes wrong. */
static election random_election(election e, const recipe *from, int count) {
    size_t vocabulary = vocabulary_of(&e);
    e.draw_count = count;
    e.slots = count + 1;
    e.draws = host_array(count, sizeof *e.draws);
    e.logits = host_array(count * vocabulary, sizeof *e.logits);
    e.marks = host_array(e.slots * vocabulary, sizeof *e.marks);
    const int32_t *slots = random_permutation(e.slots);
    for (int i = 0; i < count; i++) {
        e.draws[i] = make_draw(&from[i], i, slots[i]);
        for (size_t token = 0; token < vocabulary; token++) {
            float logit = random_logit(from[i].logits);
            e.logits[i * vocabulary + token] = from[i].marked ? on_grid(logit) : logit;
        }
    }
    for (size_t i = 0; i < e.slots * vocabulary; i++)
        e.marks[i] = random_mark();
    return e;
}

static double score_of_order(uint32_t order) {
    return ls_bits_float(order >= 0x80000000U ? order - 0x80000000U : ~order);
}

static void check_filters(const reference_draw *reference, const ls_sampling *shard, int index) {
    const ls_draw *draw = reference->draw;
    bool searches = draw->top_k > 0 || draw->top_p < 1;
    double peak = reference_peak(reference, shard->first_token, shard->first_token + shard->count);
    if (shard->peaks)
        expect_near("peaks", shard->first_token, index, shard->peaks[index],
                    searches || draw->min_p > 0 ? peak : -INFINITY, 0);
    double threshold = score_of_order(shard->searches[index].floor);
    cut expected = reference->searched;
    expect(!searches || (threshold >= expected.lenient && threshold <= expected.strict),
           "draw %d has the threshold %.9g, not %.9g to %.9g", index, threshold, expected.lenient,
           expected.strict);
}

/* Of a logarithm of a sum of `count` exponentials in fp32. */
static double log_sum_error(double log_sum, int count) {
    return FP32_SLACK * (fabs(log_sum) + log(count + 1) + 1);
}

static void check_nominee(const reference_draw *reference, const ls_sampling *shard, int index) {
    ls_nominee nominee = shard->nominees[index];
    int first = shard->first_token;
    expect(!nominee.broken, "draw %d is reported as broken", index);
    if (!expect(reference_may_win(reference, nominee.token, first, first + shard->count),
                "draw %d nominates %d in the shard at %d", index, nominee.token, first))
        return;
    bool found = nominee.token != LS_NO_TOKEN;
    double merit = found ? reference_merit(reference, nominee.token) : -INFINITY;
    expect_near("merit", first, index, nominee.merit, merit, FP32_SLACK * (fabs(merit) + 16));
    if (found)
        expect_near("logit", first, index, nominee.logit, reference->logits[nominee.token], 0);
    double log_sum = reference_log_sum_exp(reference->logits + first, shard->count);
    if (reference->draw->logprob)
        expect_near("logit_sum", first, index, nominee.logit_peak + log((double)nominee.logit_sum),
                    log_sum, log_sum_error(log_sum, shard->count));
}

static void check_shortlist(const election *e, const ls_sampling *shard, int index) {
    const ls_draw *draw = &e->draws[index];
    const ls_listed *actual = shard->shortlists + index * e->listed;
    if (draw->slot == LS_PADDING || !draw->lists) {
        expect(is_poison(actual, e->listed, sizeof *actual), "draw %d has a shortlist", index);
        return;
    }
    const ls_listed *expected =
        reference_shortlist(e->logits + (size_t)index * vocabulary_of(e), shard->first_token,
                            shard->first_token + shard->count, e->listed);
    for (int i = 0; i < e->listed; i++) {
        expect_near("listed token", index, i, actual[i].token, expected[i].token, 0);
        expect_near("listed logit", index, i, actual[i].logit, expected[i].logit, 0);
    }
}

static bool all_finite(const float *logits, int count) {
    for (int i = 0; i < count; i++)
        if (!isfinite(logits[i]))
            return false;
    return true;
}

/* Returns the draw's token, once it is known to be in the vocabulary. */
static int check_draw(const election *e, const ls_sampling *shards, int index) {
    const ls_draw *draw = &e->draws[index];
    int vocabulary = vocabulary_of(e);
    const float *logits = e->logits + (size_t)index * vocabulary;
    ls_choice choice = shards[0].choices[index];
    if (!all_finite(logits, vocabulary)) {
        expect(choice.token == LS_NO_TOKEN, "broken draw %d chooses %d", index, choice.token);
        return LS_NO_TOKEN;
    }
    reference_draw reference =
        reference_filter(draw, logits, e->marks + (size_t)draw->slot * vocabulary, vocabulary);
    for (int shard = 0; shard < e->shards; shard++) {
        check_filters(&reference, &shards[shard], index);
        check_nominee(&reference, &shards[shard], index);
    }
    if (!expect(reference_may_win(&reference, choice.token, 0, vocabulary), "draw %d chooses %d",
                index, choice.token))
        return LS_NO_TOKEN;
    double log_sum = reference_log_sum_exp(logits, vocabulary);
    if (draw->logprob)
        expect_near("logprob", 0, index, choice.logprob, logits[choice.token] - log_sum,
                    log_sum_error(log_sum, vocabulary));
    return choice.token;
}

/* `winners` holds each slot's token, and poison where no draw, or only a forced one, chose. */
static void check_slots(const election *e, const ls_sampling *shard, const int32_t *winners) {
    for (int slot = 0; slot < e->slots; slot++) {
        expect_near("last_elected", shard->first_token, slot, shard->last_elected[slot],
                    winners[slot], 0);
        const ls_mark *marks = shard->marks + (size_t)slot * shard->stride;
        const ls_mark *expected = e->marks + (size_t)slot * vocabulary_of(e) + shard->first_token;
        for (int i = 0; i < shard->count; i++)
            if (marks[i].seen != expected[i].seen || marks[i].bias != expected[i].bias)
                expect(false, "slot %d has a wrong mark for %d", slot, shard->first_token + i);
        expect(is_poison(marks + shard->count, shard->stride - shard->count, sizeof *marks),
               "slot %d has a mark past its tokens", slot);
    }
}

static void check_election(election *e) {
    const ls_sampling *shards = hold_election(e);
    int32_t *winners = host_array(e->slots, sizeof *winners);
    memset(winners, POISON, e->slots * sizeof *winners);
    for (int i = 0; i < e->draw_count; i++) {
        const ls_draw *draw = &e->draws[i];
        for (int shard = 0; shard < e->shards; shard++) {
            const ls_choice *choice = &shards[shard].choices[i];
            expect(draw->slot == LS_PADDING ? is_poison(choice, 1, sizeof *choice)
                                            : choice->token == shards[0].choices[i].token,
                   "shard %d chooses %d for draw %d", shard, choice->token, i);
            if (e->listed > 0)
                check_shortlist(e, &shards[shard], i);
        }
        if (draw->slot == LS_PADDING)
            continue;
        int token = check_draw(e, shards, i);
        if (!draw->forced)
            winners[draw->slot] = token;
        if (draw->marked && token != LS_NO_TOKEN)
            e->marks[(size_t)draw->slot * vocabulary_of(e) + token].seen++;
    }
    for (int shard = 0; shard < e->shards; shard++)
        check_slots(e, &shards[shard], winners);
}

static void check_recipes(const char *name, election shape, const recipe *from, int count) {
    begin_case("%s: %d draws from %d tokens in %d shards", name, count, vocabulary_of(&shape),
               shape.shards);
    election e = random_election(shape, from, count);
    check_election(&e);
    end_case();
}

void sampling_at_every_shard_count(void) {
    static const struct {
        election shape;
        int draws;
    } cases[] = {
        {{.shards = 1, .cuts = {0, 1001}}, LS_COUNT(recipes)},
        {{.shards = 2, .cuts = {0, 512, 1001}}, LS_COUNT(recipes)},
        {{.shards = 3, .cuts = {0, 0, 992, 1001}}, LS_COUNT(recipes)},
        {{.shards = 5, .cuts = {0, 32, 288, 288, 800, 1001}}, 9},
        {{.shards = 2, .cuts = {0, 1, 1}}, 3},
        {{.shards = 1, .cuts = {0, 50257}}, 2},
        {{.shards = 3, .cuts = {0, 32768, 36896, 49153}}, 5},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        check_recipes("every filter", cases[i].shape, recipes, cases[i].draws);
}

void sampling_leaves_out_unused_passes(void) {
    static const election shape = {.shards = 2, .cuts = {0, 4128, 4321}};
    static const recipe plain = {SPREAD, 0.8F, 0, 1, 0, true}, greedy = {TIED, 0, 0, 1, 0, false};
    check_recipes("no filter", shape, (recipe[]){plain, greedy}, 2);
    check_recipes("top-k", shape, (recipe[]){greedy, {SPREAD, 1, 20, 1, 0, false}}, 2);
    check_recipes("top-p", shape, (recipe[]){{SPREAD, 1, 0, 0.7F, 0, true}, plain}, 2);

    /* Only winners show min-p's cut. When it is this hot, most of them lie just above it. */
    recipe hot[12];
    for (int i = 0; i < LS_COUNT(hot); i++)
        hot[i] = (recipe){SPREAD, 4 + (float)i, 0, 1, 0.6F, i % 4 == 0};
    check_recipes("min-p", shape, hot, LS_COUNT(hot));
}

/* Forced draws stand on both sides of a slot's own draw, and in a slot that has none. */
void sampling_scores_forced_tokens(void) {
    static const int tokens[] = {0, 95, 96, 300, 96, 17};
    enum { FORCED = LS_COUNT(tokens), MARKED = FORCED / 2 };
    recipe from[FORCED + 1];
    for (int i = 0; i <= FORCED; i++)
        from[i] = i == MARKED ? recipes[1] : (recipe){i % 2 ? NEGATIVE : SPREAD, 0, 0, 1, 0, false};
    begin_case("forced draws");
    election e =
        random_election((election){.shards = 3, .cuts = {0, 96, 96, 301}}, from, FORCED + 1);
    for (int i = 0; i < FORCED; i++) {
        ls_draw *draw = &e.draws[i + (i >= MARKED)];
        draw->slot = e.draws[i % 2 ? MARKED : 0].slot;
        draw->forced = draw->logprob = true;
        draw->forced_token = tokens[i];
    }
    check_election(&e);
    end_case();
}

/* The recipes bring ties, padding, and marks that a list must ignore. */
void sampling_lists_the_highest_logits(void) {
    static const election shapes[] = {
        {.shards = 1, .cuts = {0, 1001}, .listed = 1},
        {.shards = 4, .cuts = {0, 0, 288, 320, 325}, .listed = 8},
        {.shards = 3, .cuts = {0, 128, 1152, 1249}, .listed = LS_MAX_LISTED},
        {.shards = 1, .cuts = {0, 9001}, .listed = 33},
    };
    for (int i = 0; i < LS_COUNT(shapes); i++) {
        static const recipe from[] = {
            {TIED, 0, 0, 1, 0, false},  {SPREAD, 1, 0, 1, 0, true},  {PADDING, 0, 0, 1, 0, false},
            {CLOSE, 0, 0, 1, 0, false}, {SPREAD, 0, 0, 1, 0, false}, {NEGATIVE, 0, 0, 1, 0, false},
        };
        check_recipes("shortlists", shapes[i], from, LS_COUNT(from));
    }
}

/* Each of the first three draws in turn has one bad logit, and the others must not notice. */
void sampling_reports_broken_logits(void) {
    static const float bad[] = {NAN, INFINITY, -INFINITY};
    static const int tokens[] = {0, 95, 96, 300};
    for (int i = 0; i < 3 * LS_COUNT(bad); i++) {
        int draw = i / LS_COUNT(bad), token = tokens[i % LS_COUNT(tokens)];
        begin_case("logit %d of draw %d is %g", token, draw, bad[i % LS_COUNT(bad)]);
        election e = random_election((election){.shards = 2, .cuts = {0, 96, 301}}, recipes, 3);
        e.logits[draw * vocabulary_of(&e) + token] = bad[i % LS_COUNT(bad)];
        check_election(&e);
        end_case();
    }
}

/* The other tests share the product's uniform numbers. This one shows that they make a sample. */
void sampling_draws_from_the_softmax(void) {
    enum { TOKENS = 11, DRAWS = 2000 };
    const double chi_square_limit = 35.6; /* passed by one sample in 10,000 at 10 degrees */
    const recipe plain = {SPREAD, 0.7F, 0, 1, 0, false};
    begin_case("%d draws from %d tokens", DRAWS, TOKENS);
    election e = {
        .shards = 1,
        .cuts = {0, TOKENS},
        .draw_count = DRAWS,
        .draws = host_array(DRAWS, sizeof(ls_draw)),
        .logits = host_array(DRAWS * TOKENS, sizeof(float)),
        .slots = DRAWS,
        .marks = host_array(DRAWS * TOKENS, sizeof(ls_mark)),
    };
    const float *logits = random_floats(TOKENS, 1.5);
    for (int i = 0; i < DRAWS; i++) {
        e.draws[i] = make_draw(&plain, i, i);
        memcpy(e.logits + i * TOKENS, logits, TOKENS * sizeof *logits);
    }
    const ls_choice *choices = hold_election(&e)->choices;
    double total = 0, chi_square = 0;
    for (int token = 0; token < TOKENS; token++)
        total += exp((double)logits[token] / plain.temperature);
    for (int token = 0; token < TOKENS; token++) {
        double expected = DRAWS * exp((double)logits[token] / plain.temperature) / total, count = 0;
        for (int i = 0; i < DRAWS; i++)
            count += choices[i].token == token;
        chi_square += (count - expected) * (count - expected) / expected;
    }
    expect(chi_square < chi_square_limit, "chi-square is %g", chi_square);
    end_case();
}
