/* The retrieval task, a needle-in-a-haystack test with several needles. A document of filler text
 * has a fact ("The code of the castle is 12498.") at each depth, or relative position, and the
 * model is asked once for each fact. A document's prompts differ only at their end, so the prefix
 * cache computes it once. The other facts are distractors: copying the only number in sight does
 * not pass. A sample is one of the --samples documents of a context length. A part is one pair of a
 * context and a depth, and has a pass rate of its own. */
#include <stdlib.h>

#include "launch/eval/pass_fail.h"
#include "launch/eval/prose.h"

enum { DEFAULT_DEPTHS = 5, MAX_ANSWER_TOKENS = 12, MAX_TOTAL_TOKENS = 1 << 28 };
enum { FACT_STREAM, FILLER_STREAM }; /* the purposes for seeded_generator */

static const char *const places[] = {"lighthouse", "museum",  "library", "castle",
                                     "hospital",   "airport", "theatre", "factory",
                                     "stadium",    "palace",  "tunnel",  "bank"};
enum { PLACES = LS_COUNT(places), MIN_CODE = 10000, CODES_PER_PLACE = 90000 / PLACES };
_Static_assert((int)PLACES >= MAX_DEPTHS, "each fact needs a place of its own");

typedef struct {
    const task_settings *settings;
    int sample;
    int fact_count, filler_sentences;
    const char *places[PLACES]; /* [fact] */
    int codes[PLACES];          /* [fact] */
} document;

static int facts_per_document(const task_settings *settings) {
    return settings->given->depths ? settings->given->depths : DEFAULT_DEPTHS;
}

/* Chooses a document's facts, and leaves it without filler. A sample has the same facts, and the
 * same first filler sentences, at every context. */
static document choose_facts(const task_settings *settings, int sample) {
    document self = {
        .settings = settings, .sample = sample, .fact_count = facts_per_document(settings)};
    random_generator generator = seeded_generator(settings->seed, FACT_STREAM, sample);
    /* An inside-out Fisher-Yates shuffle. Each code comes from a range of its own, so no two are
     * equal. */
    int first_range = random_below(&generator, PLACES);
    for (int i = 0; i < PLACES; i++) {
        int other = random_below(&generator, i + 1);
        int range_start = MIN_CODE + (first_range + i) % PLACES * CODES_PER_PLACE;
        self.places[i] = self.places[other];
        self.codes[i] = self.codes[other];
        self.places[other] = places[i];
        self.codes[other] = range_start + random_below(&generator, CODES_PER_PLACE);
    }
    return self;
}

/* Where a fact stands in its document: 0 is the start, and 1 the end. */
static double depth_of_fact(int fact, int fact_count) {
    return fact_count > 1 ? (double)fact / (fact_count - 1) : 0.5;
}

static void append_and_free(ls_buffer *text, char *more) {
    ls_append(text, ls_span_of(more));
    free(more);
}

/* Appends to `tokens` the prompt that holds the document and asks for one of its facts. */
static bool encode_prompt(const document *self, int asked_fact, ls_tokens *tokens,
                          ls_error *error) {
    random_generator generator =
        seeded_generator(self->settings->seed, FILLER_STREAM, self->sample);
    ls_buffer text = {0};
    int fact = 0;
    for (int sentence = 0; sentence <= self->filler_sentences; sentence++) {
        while (fact < self->fact_count &&
               depth_of_fact(fact, self->fact_count) * self->filler_sentences <= sentence) {
            append_and_free(&text, ls_format("The code of the %s is %d. ", self->places[fact],
                                             self->codes[fact]));
            fact++;
        }
        if (sentence < self->filler_sentences)
            append_filler_sentence(&text, &generator);
    }
    text.bytes--; /* drops the last space */
    const char *place = self->places[asked_fact];
    append_and_free(&text, ls_format("\n\nWhat is the code of the %s?", place));
    char *answer_prefix = ls_format("The code of the %s is", place);
    bool ok = encode_question(self->settings, ls_contents(&text), answer_prefix, tokens, error);
    free(answer_prefix);
    free(text.text);
    return ok;
}

/* Sets `fits` to whether the prompts for the first `fact_count` facts each leave room for an answer
 * in `context` tokens. Fails only if a prompt cannot be encoded. */
static bool check_prompts_fit(const document *self, int fact_count, int context, bool *fits,
                              ls_error *error) {
    ls_tokens tokens = {0};
    bool ok = true;
    *fits = true;
    for (int fact = 0; ok && *fits && fact < fact_count; fact++) {
        tokens.count = 0;
        ok = encode_prompt(self, fact, &tokens, error);
        *fits = tokens.count + MAX_ANSWER_TOKENS <= (size_t)context;
    }
    free(tokens.ids);
    return ok;
}

/* Gives the document as many filler sentences as fit in `context` tokens. A binary search finds the
 * number for the first fact's prompt, and then sentences are dropped until all the prompts fit. */
static bool fill_document(document *self, int context, ls_error *error) {
    const int min_sentence_tokens = 8;
    bool fits = false;
    int most_fitting = -1, too_many = context / min_sentence_tokens + 1;
    while (most_fitting + 1 < too_many) {
        self->filler_sentences = (most_fitting + too_many) / 2;
        if (!check_prompts_fit(self, 1, context, &fits, error))
            return false;
        if (fits)
            most_fitting = self->filler_sentences;
        else
            too_many = self->filler_sentences;
    }
    for (int sentences = most_fitting; sentences >= 0; sentences--) {
        self->filler_sentences = sentences;
        if (!check_prompts_fit(self, self->fact_count, context, &fits, error))
            return false;
        if (fits)
            return true;
    }
    return ls_fail(
        error,
        "a --context of %d is too short for %d facts and a question; raise it, or lower --depths",
        context, self->fact_count);
}

/* Adds a part of the results for each depth at this context, and the prompts of those parts. A
 * context that is too long for the engine gets parts with an "error", and no prompts. */
static bool add_documents(const task_settings *settings, int context, eval_set *set,
                          ls_error *error) {
    int first_part = (int)json_array_size(set->parts), fact_count = facts_per_document(settings);
    bool fits = context <= settings->max_context;
    for (int fact = 0; fact < fact_count; fact++) {
        json_t *part =
            json_pack("{s:i, s:f}", "context", context, "depth", depth_of_fact(fact, fact_count));
        if (!fits)
            json_object_set_new(
                part, "error",
                json_sprintf("does not fit: the limit is a context of %d", settings->max_context));
        json_array_append_new(set->parts, part);
    }
    if (!fits)
        return true;
    for (int sample = 0; sample < sample_count(settings); sample++) {
        document haystack = choose_facts(settings, sample);
        if (!fill_document(&haystack, context, error))
            return false;
        for (int fact = 0; fact < fact_count; fact++) {
            size_t first_token = set->tokens.count;
            if (!encode_prompt(&haystack, fact, &set->tokens, error))
                return false;
            add_item(set, (eval_item){.first_token = first_token,
                                      .prompt_tokens = set->tokens.count - first_token,
                                      .max_tokens = MAX_ANSWER_TOKENS,
                                      .stop = ".",
                                      .part_index = first_part + fact,
                                      .sample = sample});
        }
    }
    set->context = LS_MAX(set->context, context);
    return true;
}

/* Adds the prompts for every context length to the set, after checking that some length fits and
 * that the prompts are not too many to hold. */
static bool build_retrieval(const task_settings *settings, eval_set *set, ls_error *error) {
    int_list contexts = settings->given->contexts;
    if (contexts.count == 0)
        contexts = (int_list){.values = {512, 1024, 2048, 4096}, .count = 4};
    int64_t context_sum = 0;
    for (int i = 0; i < contexts.count; i++)
        if (contexts.values[i] <= settings->max_context)
            context_sum += contexts.values[i];
    if (context_sum == 0)
        return ls_fail(error, "no --context fits: the limit is %d tokens", settings->max_context);
    if (context_sum * sample_count(settings) * facts_per_document(settings) > MAX_TOTAL_TOKENS)
        return ls_fail(error, "the prompts would have more than %d tokens in all; lower --samples",
                       MAX_TOTAL_TOKENS);
    for (int i = 0; i < contexts.count; i++)
        if (!add_documents(settings, contexts.values[i], set, error))
            return false;
    return true;
}

/* Only the answer's first number counts, so that listing all the codes does not pass. */
static bool first_number_is(ls_span answer, int code) {
    char *text = ls_format("%.*s", (int)answer.bytes, answer.text);
    long first_number = strtol(text + strcspn(text, "0123456789"), NULL, 10);
    free(text);
    return first_number == code;
}

/* Chooses each item's facts again from the seed, and checks the answer against them. */
static void grade_retrieval(const task_settings *settings, eval_set *set, const eval_set *baseline,
                            json_t *row) {
    for (eval_item *item = set->items; item < set->items + set->item_count; item++) {
        document haystack = choose_facts(settings, item->sample);
        /* Each context has one part for each fact, in order. */
        int fact = item->part_index % haystack.fact_count;
        item->passed = first_number_is(ls_contents(&item->answer_text), haystack.codes[fact]);
    }
    add_pass_counts(settings, set, baseline, row);
}

const task_functions retrieval_task = {.build = build_retrieval, .grade = grade_retrieval};
