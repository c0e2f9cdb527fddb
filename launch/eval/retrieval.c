/* Retrieval: a document of filler has a fact at each depth, and is asked once for each fact. The
 * questions differ only at their end, so the prefix cache computes a document once. The other facts
 * are decoys: copying the only number in sight does not pass. */
#include <stdlib.h>

#include "launch/eval/prose.h"
#include "launch/eval/quiz.h"

enum { DEFAULT_DEPTHS = 5, ANSWER_TOKENS = 12, MAX_EXAM_TOKENS = 1 << 28 };
enum { FOR_FACTS, FOR_FILLER };

static const char *const owners[] = {"lighthouse", "museum",  "library", "castle",
                                     "hospital",   "airport", "theatre", "factory",
                                     "stadium",    "palace",  "tunnel",  "bank"};
_Static_assert(LS_COUNT(owners) >= MAX_DEPTHS, "each fact needs an owner");

typedef struct {
    const syllabus *from;
    int depths, sample, sentences;
    const char *owners[LS_COUNT(owners)];
    int codes[LS_COUNT(owners)];
} document;

/* A sample has the same facts and the same start of filler at every context. */
static document draft(const syllabus *from, int sample) {
    document self = {from, from->given->depths ? from->given->depths : DEFAULT_DEPTHS,
                     .sample = sample};
    dice chance = dice_for(from->seed, FOR_FACTS, sample);
    /* An inside-out shuffle. Each code has a range of its own, so that they differ. */
    const int range = 90000 / LS_COUNT(owners), first_range = roll(&chance, LS_COUNT(owners));
    for (int i = 0; i < LS_COUNT(owners); i++) {
        int other = roll(&chance, i + 1);
        self.owners[i] = self.owners[other];
        self.codes[i] = self.codes[other];
        self.owners[other] = owners[i];
        self.codes[other] =
            10000 + (first_range + i) % LS_COUNT(owners) * range + roll(&chance, range);
    }
    return self;
}

static double depth_of(const document *self, int fact) {
    return self->depths > 1 ? (double)fact / (self->depths - 1) : 0.5;
}

static void append_new(ls_buffer *text, char *more) {
    ls_append(text, ls_span_of(more));
    free(more);
}

static bool encode(const document *self, int asked, ls_tokens *tokens, ls_error *error) {
    dice chance = dice_for(self->from->seed, FOR_FILLER, self->sample);
    ls_buffer text = {0};
    for (int sentence = 0, fact = 0; sentence <= self->sentences; sentence++) {
        for (; fact < self->depths && depth_of(self, fact) * self->sentences <= sentence; fact++)
            append_new(&text, ls_format("The code of the %s is %d. ", self->owners[fact],
                                        self->codes[fact]));
        if (sentence < self->sentences)
            add_filler(&text, &chance);
    }
    text.bytes--; /* the last space */
    append_new(&text, ls_format("\n\nWhat is the code of the %s?", self->owners[asked]));
    char *opening = ls_format("The code of the %s is", self->owners[asked]);
    bool ok = encode_question(self->from, ls_contents(&text), opening, tokens, error);
    free(opening);
    free(text.text);
    return ok;
}

/* Whether the first `count` questions leave room for their answers. */
static bool try_length(const document *self, int count, int context, bool *fits, ls_error *error) {
    ls_tokens tokens = {0};
    bool ok = *fits = true;
    for (int asked = 0; ok && *fits && asked < count; asked++) {
        tokens.count = 0;
        ok = encode(self, asked, &tokens, error);
        *fits = tokens.count + ANSWER_TOKENS <= (size_t)context;
    }
    free(tokens.ids);
    return ok;
}

/* Takes as many sentences as fit: by halving with one question, and then making room for the
 * longest. Leaves -1 if the facts alone are too long. */
static bool fill(document *self, int context, ls_error *error) {
    const int least_sentence_tokens = 8;
    bool fits = false;
    int most_fitting = -1;
    for (int too_many = context / least_sentence_tokens + 1; most_fitting + 1 < too_many;) {
        self->sentences = (most_fitting + too_many) / 2;
        if (!try_length(self, 1, context, &fits, error))
            return false;
        *(fits ? &most_fitting : &too_many) = self->sentences;
    }
    for (self->sentences = most_fitting; self->sentences >= 0; self->sentences--) {
        if (!try_length(self, self->depths, context, &fits, error))
            return false;
        if (fits)
            break;
    }
    return true;
}

static bool add_documents(const syllabus *from, int context, exam *paper, ls_error *error) {
    int first_part = (int)json_array_size(paper->parts);
    document self = draft(from, 0);
    for (int fact = 0; fact < self.depths; fact++) {
        json_t *part = json_pack("{s:i, s:f}", "context", context, "depth", depth_of(&self, fact));
        if (context > from->max_context)
            json_object_set_new(
                part, "error",
                json_sprintf("does not fit: the limit is a context of %d", from->max_context));
        json_array_append_new(paper->parts, part);
    }
    for (int sample = 0; context <= from->max_context && sample < samples_of(from); sample++) {
        self = draft(from, sample);
        if (!fill(&self, context, error))
            return false;
        if (self.sentences < 0)
            return ls_fail(error, "a --context of %d is too short for %d facts and a question",
                           context, self.depths);
        for (int fact = 0; fact < self.depths; fact++) {
            size_t start = paper->tokens.count;
            if (!encode(&self, fact, &paper->tokens, error))
                return false;
            add_question(paper,
                         (question){start, paper->tokens.count - start, .max_tokens = ANSWER_TOKENS,
                                    .stop = ".", .part = first_part + fact, .sample = sample});
        }
        paper->context = LS_MAX(paper->context, context);
    }
    return true;
}

static bool set_documents(const syllabus *from, exam *paper, ls_error *error) {
    int_list contexts = from->given->contexts.count > 0 ? from->given->contexts
                                                        : (int_list){{512, 1024, 2048, 4096}, 4};
    int64_t tokens = 0;
    for (int i = 0; i < contexts.count; i++)
        tokens += contexts.values[i] <= from->max_context ? contexts.values[i] : 0;
    if (tokens == 0)
        return ls_fail(error, "no --context fits: the limit is %d tokens", from->max_context);
    if (tokens * samples_of(from) * draft(from, 0).depths > MAX_EXAM_TOKENS)
        return ls_fail(error, "the questions would have more than %d tokens; take fewer --samples",
                       MAX_EXAM_TOKENS);
    bool ok = true;
    for (int i = 0; ok && i < contexts.count; i++)
        ok = add_documents(from, contexts.values[i], paper, error);
    return ok;
}

/* The first number decides, so listing all the codes does not pass either. */
static bool gives_code(ls_span answer, int code) {
    char *text = ls_format("%.*s", (int)answer.bytes, answer.text);
    bool gives = strtol(text + strcspn(text, "0123456789"), NULL, 10) == code;
    free(text);
    return gives;
}

static void mark_documents(const syllabus *from, exam *paper, const exam *baseline, json_t *row) {
    for (question *each = paper->questions; each < paper->questions + paper->count; each++) {
        document self = draft(from, each->sample);
        each->passed = gives_code(ls_contents(&each->text), self.codes[each->part % self.depths]);
    }
    count_passes(from, paper, baseline, row);
}

const task retrieval_task = {set_documents, mark_documents};
