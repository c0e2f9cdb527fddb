/* Writes instructions that a program can verify, and checks answers against them. A rule is a kind
 * of instruction. Its prompts vary in a topic (an index into `subjects` or `categories`) and a
 * wording (an index that picks the name, keyword, opening or number). */
#include "launch/eval/rules.h"

#include <ctype.h>
#include <jansson.h>
#include <stdlib.h>

#include "launch/eval/prose.h"

const rule_name rule_names[RULE_KINDS] = {
    [RULE_JSON] = {"format", "json"},          [RULE_BULLETS] = {"format", "bullets"},
    [RULE_CAPITALS] = {"format", "capitals"},  [RULE_MAX_WORDS] = {"length", "words"},
    [RULE_ITEM_COUNT] = {"length", "items"},   [RULE_FIRST_WORD] = {"early", "first word"},
    [RULE_LAST_WORD] = {"early", "last word"}, [RULE_KEYWORD] = {"early", "keyword"},
};

/* An instruction combines one of the topics with one of the wordings. */
enum { FILLER_SENTENCES = 8, TOPICS = 16, WORDINGS = MAX_RULE_SAMPLES / TOPICS };

static const char *const subjects[TOPICS] = {
    "bicycle", "hammer", "telescope", "kettle", "compass", "pencil", "candle", "bridge",
    "clock",   "shovel", "camera",    "lamp",   "broom",   "spoon",  "tent",   "mirror"};
static const char *const categories[TOPICS] = {
    "fruits",     "animals", "colours", "countries", "sports",  "trees",  "birds",   "metals",
    "vegetables", "cities",  "rivers",  "languages", "flowers", "drinks", "insects", "jobs"};
static const char *const names[WORDINGS] = {"Anna",  "Omar",  "Lucy", "Ivan",
                                            "Maria", "Kenji", "Sara", "Paul"};
static const char *const keywords[WORDINGS] = {"Certainly", "Indeed", "Honestly", "Hello",
                                               "Friend",    "Thanks", "Cheers",   "Absolutely"};
static const char *const list_openings[WORDINGS] = {
    "List a few",    "Name some",       "Give several",         "Write down some",
    "Suggest a few", "Mention several", "List some well-known", "Name a few common"};

/* Returns a new prompt that opens with `constraint` and self->word, as in 'Begin your answer with
 * the word "Hello"'. Filler lies between that and the question, so the model has to remember it. */
static char *make_early_constraint_text(const instruction *self, const char *constraint,
                                        random_generator *generator) {
    ls_buffer filler = {0};
    for (int i = 0; i < FILLER_SENTENCES; i++)
        append_filler_sentence(&filler, generator);
    char *text =
        ls_format("%s the word \"%s\".\n\n%.*s\n\nSay in one sentence what a %s is for.",
                  constraint, self->word, (int)filler.bytes - 1, filler.text, self->subject);
    free(filler.text);
    return text;
}

/* Returns the instruction's text, which the caller frees, and sets the `word` and `number` that its
 * rule checks answers against. */
static char *make_instruction_text(instruction *self, int topic, int wording,
                                   random_generator *generator) {
    switch (self->rule) {
    case RULE_JSON:
        self->word = names[wording];
        self->number = 18 + 4 * topic + random_below(generator, 4);
        return ls_format("%s is %d years old. Write this as a JSON object with the keys \"name\" "
                         "and \"age\". Give only the JSON.",
                         self->word, self->number);
    case RULE_BULLETS:
        return ls_format("%s %s as bullet points. Start each line with \"- \".",
                         list_openings[wording], categories[topic]);
    case RULE_CAPITALS:
        self->word = names[wording];
        return ls_format("Write this sentence in capital letters, and nothing else: %s has a %s.",
                         self->word, self->subject);
    case RULE_MAX_WORDS:
        self->number = 10 + 2 * wording;
        return ls_format("Say in at most %d words what a %s is for.", self->number, self->subject);
    case RULE_ITEM_COUNT:
        self->number = 2 + wording;
        return ls_format("Name exactly %d %s as a numbered list, without descriptions.",
                         self->number, categories[topic]);
    case RULE_FIRST_WORD:
        self->word = keywords[wording];
        return make_early_constraint_text(self, "Begin your answer with", generator);
    case RULE_LAST_WORD:
        self->word = keywords[wording];
        return make_early_constraint_text(self, "End your answer with", generator);
    default: /* RULE_KEYWORD */
        self->word = keywords[wording];
        return make_early_constraint_text(self, "Your answer must include", generator);
    }
}

/* Decoding is greedy, so an instruction that came twice would count one answer as two. The samples
 * therefore go through all pairs of a topic and a wording without a repeat: along the diagonals of
 * that grid, from a start that the seed picks. */
instruction make_instruction(rule_kind rule, uint64_t seed, int sample) {
    random_generator start = seeded_generator(seed, rule, 0);
    random_generator generator = seeded_generator(seed, RULE_KINDS + rule, sample);
    int topic = (random_below(&start, TOPICS) + sample) % TOPICS;
    int wording = (random_below(&start, WORDINGS) + sample + sample / TOPICS) % WORDINGS;
    instruction self = {.rule = rule, .subject = subjects[topic]};
    self.text = make_instruction_text(&self, topic, wording, &generator);
    return self;
}

/* Pieces of a text, such as its words. */
typedef struct {
    ls_span *items;
    size_t count;
} span_list;

static bool is_word_byte(char byte) {
    return isalnum((unsigned char)byte);
}

/* A word is a run of letters and digits, with any apostrophes and hyphens inside it. Free the
 * result's `items`, which point into `text`. */
static span_list split_words(const char *text) {
    span_list words = {.items = ls_alloc(strlen(text) / 2 + 1, sizeof(ls_span))};
    while (*text) {
        if (!is_word_byte(*text)) {
            text++;
            continue;
        }
        const char *start = text;
        while (is_word_byte(*text) || ((*text == '\'' || *text == '-') && is_word_byte(text[1])))
            text++;
        words.items[words.count++] = (ls_span){start, (size_t)(text - start)};
    }
    return words;
}

static bool equal_ignoring_case(ls_span a, ls_span b) {
    return a.bytes == b.bytes && strncasecmp(a.text, b.text, a.bytes) == 0;
}

/* Ignores case. */
static bool list_contains(span_list list, ls_span wanted) {
    for (size_t i = 0; i < list.count; i++)
        if (equal_ignoring_case(list.items[i], wanted))
            return true;
    return false;
}

/* How many words in a row are equal, from a's word `i` and b's word `j` on. */
static size_t count_matching_words(span_list a, size_t i, span_list b, size_t j) {
    size_t run = 0;
    while (i + run < a.count && j + run < b.count &&
           equal_ignoring_case(a.items[i + run], b.items[j + run]))
        run++;
    return run;
}

/* Whether an answer is more than an echo of its prompt: it must have some distinct words that the
 * prompt lacks, and must not copy a long run of the prompt's words. */
static bool is_original(span_list answer, const char *prompt_text) {
    enum { MIN_NEW_WORDS = 2, MAX_COPIED_RUN = 4 };
    span_list prompt = split_words(prompt_text);
    size_t new_words = 0, longest_run = 0;
    for (size_t i = 0; i < answer.count; i++) {
        ls_span word = answer.items[i];
        span_list earlier = {.items = answer.items, .count = i};
        if (isalpha((unsigned char)word.text[0]) && !list_contains(prompt, word) &&
            !list_contains(earlier, word))
            new_words++;
        for (size_t j = 0; j < prompt.count; j++) {
            size_t run = count_matching_words(answer, i, prompt, j);
            longest_run = LS_MAX(longest_run, run);
        }
    }
    free(prompt.items);
    return new_words >= MIN_NEW_WORDS && longest_run <= MAX_COPIED_RUN;
}

/* Whether the text is the JSON object that was asked for, with at most a Markdown fence around it.
 */
static bool is_expected_json(const instruction *asked, const char *text) {
    static const char fence_and_space[] = "` \t\r\n";
    text += strspn(text, fence_and_space);
    if (strncmp(text, "json", strlen("json")) == 0)
        text += strlen("json");
    json_error_t parsed; /* after a success, its position is where the object ends */
    json_t *found = json_loads(text, JSON_DISABLE_EOF_CHECK | JSON_REJECT_DUPLICATES, &parsed);
    json_t *expected = json_pack("{s:s, s:i}", "name", asked->word, "age", asked->number);
    bool is_equal = json_equal(found, expected);
    json_decref(found);
    json_decref(expected);
    if (!is_equal)
        return false;
    const char *rest = text + parsed.position;
    return rest[strspn(rest, fence_and_space)] == '\0';
}

/* Whether the answer's words are those of the sentence that was given, in capital letters. */
static bool is_sentence_in_capitals(const instruction *asked, span_list answer) {
    const char *const sentence[] = {asked->word, "has", "a", asked->subject};
    if (answer.count != (size_t)LS_COUNT(sentence))
        return false;
    for (size_t i = 0; i < answer.count; i++) {
        ls_span word = answer.items[i];
        if (!equal_ignoring_case(word, ls_span_of(sentence[i])))
            return false;
        for (size_t letter = 0; letter < word.bytes; letter++)
            if (islower((unsigned char)word.text[letter]))
                return false;
    }
    return true;
}

/* Returns the text of a list item, after its marker and any bold or quote marks; or NULL if the
 * line lacks the marker. That is "- ", or if `numbered`, `number` followed by "." or ")". */
static const char *skip_list_marker(const char *line, bool numbered, long number) {
    const char *marker_end = line;
    if (numbered) {
        char *after_number = NULL;
        if (strtol(line, &after_number, 10) != number ||
            (*after_number != '.' && *after_number != ')'))
            return NULL;
        marker_end = after_number;
    } else if (strncmp(line, "- ", 2) != 0) {
        return NULL;
    }
    return marker_end + 1 + strspn(marker_end + 1, " *\"");
}

/* Counts the items of a list, which may follow one line that ends with a colon. Returns 0 if any
 * other line is not an item, or an item does not start with a letter or repeats another. Cuts
 * `text` into lines in place. */
static int count_list_items(char *text, bool numbered) {
    span_list list = {.items = ls_alloc(strlen(text) + 1, sizeof(ls_span))};
    bool is_list = true, is_first_line = true;
    char *rest = NULL;
    for (char *line = strtok_r(text, "\r\n", &rest); is_list && line;
         line = strtok_r(NULL, "\r\n", &rest)) {
        line += strspn(line, " \t");
        size_t bytes = strlen(line);
        while (bytes > 0 && isblank((unsigned char)line[bytes - 1]))
            line[--bytes] = '\0';
        if (bytes == 0)
            continue;
        const char *item = skip_list_marker(line, numbered, (long)list.count + 1);
        if (item) {
            is_list = isalpha((unsigned char)*item) && !list_contains(list, ls_span_of(item));
            list.items[list.count++] = ls_span_of(item);
        } else {
            is_list = is_first_line && line[bytes - 1] == ':';
        }
        is_first_line = false;
    }
    free(list.items);
    return is_list ? (int)list.count : 0;
}

/* Whether the answer `text`, whose words are `words`, does what the instruction asks. May overwrite
 * `text`. Except for the two rules that ask for a copy, an echo of the prompt fails. */
static bool satisfies_rule(const instruction *asked, char *text, span_list words) {
    if (asked->rule == RULE_JSON)
        return is_expected_json(asked, text);
    if (asked->rule == RULE_CAPITALS)
        return is_sentence_in_capitals(asked, words);
    if (!is_original(words, asked->text))
        return false;
    if (asked->rule == RULE_BULLETS)
        return count_list_items(text, false) >= 2;
    if (asked->rule == RULE_ITEM_COUNT)
        return count_list_items(text, true) == asked->number;
    if (asked->rule == RULE_MAX_WORDS)
        return words.count <= (size_t)asked->number;
    if (!strcasestr(text, asked->subject))
        return false;
    ls_span keyword = ls_span_of(asked->word);
    if (asked->rule == RULE_FIRST_WORD)
        return equal_ignoring_case(words.items[0], keyword);
    if (asked->rule == RULE_LAST_WORD)
        return equal_ignoring_case(words.items[words.count - 1], keyword);
    return list_contains(words, keyword);
}

bool follows_instruction(const instruction *asked, ls_span answer, bool truncated) {
    if (truncated)
        return false;
    char *text = ls_format("%.*s", (int)answer.bytes, answer.text);
    span_list words = split_words(text);
    bool follows = satisfies_rule(asked, text, words);
    free(words.items);
    free(text);
    return follows;
}
