#include "launch/eval/rules.h"

#include <ctype.h>
#include <jansson.h>
#include <stdlib.h>

#include "launch/eval/prose.h"

const rule_name rule_names[RULES] = {
    [AS_JSON] = {"format", "json"},         [AS_BULLETS] = {"format", "bullets"},
    [IN_CAPITALS] = {"format", "capitals"}, [FEW_WORDS] = {"length", "words"},
    [SO_MANY_ITEMS] = {"length", "items"},  [FIRST_WORD] = {"early", "first word"},
    [LAST_WORD] = {"early", "last word"},   [SOME_WORD] = {"early", "keyword"},
};

enum { FILLER_SENTENCES = 8, TOPICS = 16, VARIANTS = RULE_SAMPLES / TOPICS };

static const char *const tools[TOPICS] = {
    "bicycle", "hammer", "telescope", "kettle", "compass", "pencil", "candle", "bridge",
    "clock",   "shovel", "camera",    "lamp",   "broom",   "spoon",  "tent",   "mirror"};
static const char *const classes[TOPICS] = {
    "fruits",     "animals", "colours", "countries", "sports",  "trees",  "birds",   "metals",
    "vegetables", "cities",  "rivers",  "languages", "flowers", "drinks", "insects", "jobs"};
static const char *const names[VARIANTS] = {"Anna",  "Omar",  "Lucy", "Ivan",
                                            "Maria", "Kenji", "Sara", "Paul"};
static const char *const keywords[VARIANTS] = {"Certainly", "Indeed", "Honestly", "Hello",
                                               "Friend",    "Thanks", "Cheers",   "Absolutely"};
static const char *const requests[VARIANTS] = {
    "List a few",    "Name some",       "Give several",         "Write down some",
    "Suggest a few", "Mention several", "List some well-known", "Name a few common"};

/* The constraint comes first, and filler lies between it and the question. */
static char *word_early(const instruction *self, const char *constraint, dice *chance) {
    ls_buffer filler = {0};
    for (int i = 0; i < FILLER_SENTENCES; i++)
        add_filler(&filler, chance);
    char *text =
        ls_format("%s the word \"%s\".\n\n%.*s\n\nSay in one sentence what a %s is for.",
                  constraint, self->word, (int)filler.bytes - 1, filler.text, self->subject);
    free(filler.text);
    return text;
}

static char *word_instruction(instruction *self, int topic, int variant, dice *chance) {
    switch (self->rule) {
    case AS_JSON:
        self->word = names[variant];
        self->number = 18 + 4 * topic + roll(chance, 4);
        return ls_format("%s is %d years old. Write this as a JSON object with the keys \"name\" "
                         "and \"age\". Give only the JSON.",
                         self->word, self->number);
    case AS_BULLETS:
        return ls_format("%s %s as bullet points. Start each line with \"- \".", requests[variant],
                         classes[topic]);
    case IN_CAPITALS:
        self->word = names[variant];
        return ls_format("Write this sentence in capital letters, and nothing else: %s has a %s.",
                         self->word, self->subject);
    case FEW_WORDS:
        self->number = 10 + 2 * variant;
        return ls_format("Say in at most %d words what a %s is for.", self->number, self->subject);
    case SO_MANY_ITEMS:
        self->number = 2 + variant;
        return ls_format("Name exactly %d %s as a numbered list, without descriptions.",
                         self->number, classes[topic]);
    default:
        self->word = keywords[variant];
        return word_early(self,
                          self->rule == FIRST_WORD  ? "Begin your answer with"
                          : self->rule == LAST_WORD ? "End your answer with"
                                                    : "Your answer must include",
                          chance);
    }
}

/* Decoding is greedy, so a task that came twice would count one answer as two. The samples
 * therefore walk along the diagonals of topics by variants, from a place that the seed picks. */
instruction write_instruction(rule which, uint64_t seed, int sample) {
    dice start = dice_for(seed, which, 0), chance = dice_for(seed, RULES + which, sample);
    int topic = (roll(&start, TOPICS) + sample) % TOPICS;
    int variant = (roll(&start, VARIANTS) + sample + sample / TOPICS) % VARIANTS;
    instruction self = {which, .subject = tools[topic]};
    self.text = word_instruction(&self, topic, variant, &chance);
    return self;
}

/* Runs of letters and digits, with the apostrophes and hyphens inside them. */
typedef struct {
    ls_span *at;
    size_t count;
} words;

static bool is_letter(char byte) {
    return isalnum((unsigned char)byte);
}

static words words_of(const char *text) {
    words all = {ls_alloc(strlen(text) / 2 + 1, sizeof(ls_span)), 0};
    for (const char *end = text; *end; text = end) {
        while (is_letter(*end) ||
               (end > text && (*end == '\'' || *end == '-') && is_letter(end[1])))
            end++;
        if (end > text)
            all.at[all.count++] = (ls_span){text, (size_t)(end - text)};
        else
            end++;
    }
    return all;
}

static bool alike(ls_span a, ls_span b) {
    return a.bytes == b.bytes && strncasecmp(a.text, b.text, a.bytes) == 0;
}

static bool has_word(words all, ls_span word) {
    for (size_t i = 0; i < all.count; i++)
        if (alike(all.at[i], word))
            return true;
    return false;
}

/* An answer of its own has words that the instruction lacks, and repeats no long run of it. */
static bool is_original(words answer, const char *instructed) {
    enum { LEAST_NEW_WORDS = 2, ECHOED_WORDS = 5 };
    words asked = words_of(instructed);
    size_t new_words = 0, longest = 0;
    for (size_t i = 0; i < answer.count; i++) {
        new_words += isalpha((unsigned char)*answer.at[i].text) && !has_word(asked, answer.at[i]) &&
                     !has_word((words){answer.at, i}, answer.at[i]);
        for (size_t j = 0; j < asked.count; j++)
            for (size_t run = 0; i + run < answer.count && j + run < asked.count &&
                                 alike(answer.at[i + run], asked.at[j + run]);)
                longest = ++run > longest ? run : longest;
    }
    free(asked.at);
    return new_words >= LEAST_NEW_WORDS && longest < ECHOED_WORDS;
}

/* A Markdown fence around the object is fine. */
static bool is_the_object(const instruction *given, const char *text) {
    static const char around[] = "` \t\r\n";
    text += strspn(text, around);
    text += strncmp(text, "json", strlen("json")) == 0 ? strlen("json") : 0;
    json_error_t end;
    json_t *found = json_loads(text, JSON_DISABLE_EOF_CHECK | JSON_REJECT_DUPLICATES, &end);
    json_t *wanted = json_pack("{s:s, s:i}", "name", given->word, "age", given->number);
    bool is =
        json_equal(found, wanted) && !text[end.position + strspn(text + end.position, around)];
    json_decref(found);
    json_decref(wanted);
    return is;
}

static bool is_in_capitals(const instruction *given, words answer) {
    const char *const sentence[] = {given->word, "has", "a", given->subject};
    bool is = answer.count == (size_t)LS_COUNT(sentence);
    for (size_t i = 0; is && i < answer.count; i++) {
        is = alike(answer.at[i], ls_span_of(sentence[i]));
        for (size_t letter = 0; letter < answer.at[i].bytes; letter++)
            is &= !islower((unsigned char)answer.at[i].text[letter]);
    }
    return is;
}

/* The items of a list, which may follow a line that ends with a colon. 0 if a line is no item, has
 * no letter, or repeats another. Changes the text. */
static int count_items(char *text, bool numbered) {
    words items = {ls_alloc(strlen(text) + 1, sizeof(ls_span)), 0};
    bool is_list = true, first = true;
    for (char *rest = NULL, *line = strtok_r(text, "\r\n", &rest); is_list && line;
         line = strtok_r(NULL, "\r\n", &rest)) {
        line += strspn(line, " \t");
        size_t bytes = strlen(line);
        while (bytes > 0 && isblank((unsigned char)line[bytes - 1]))
            line[--bytes] = '\0';
        if (bytes == 0)
            continue;
        char *item = line;
        bool marked = numbered ? strtol(line, &item, 10) == (long)items.count + 1 &&
                                     (*item == '.' || *item == ')')
                               : strncmp(line, "- ", 2) == 0;
        if (marked) {
            item += 1 + strspn(item + 1, " *\"");
            is_list = isalpha((unsigned char)*item) && !has_word(items, ls_span_of(item));
            items.at[items.count++] = ls_span_of(item);
        } else {
            is_list = first && line[bytes - 1] == ':';
        }
        first = false;
    }
    free(items.at);
    return is_list ? (int)items.count : 0;
}

static bool keeps_rule(const instruction *given, char *text, words answer) {
    if (given->rule == AS_JSON)
        return is_the_object(given, text);
    if (given->rule == IN_CAPITALS)
        return is_in_capitals(given, answer);
    if (!is_original(answer, given->text))
        return false;
    if (given->rule == AS_BULLETS)
        return count_items(text, false) >= 2;
    if (given->rule == SO_MANY_ITEMS)
        return count_items(text, true) == given->number;
    if (given->rule == FEW_WORDS)
        return answer.count <= (size_t)given->number;
    words place = given->rule == FIRST_WORD  ? (words){answer.at, 1}
                  : given->rule == LAST_WORD ? (words){answer.at + answer.count - 1, 1}
                                             : answer;
    return has_word(place, ls_span_of(given->word)) && strcasestr(text, given->subject);
}

bool obeys(const instruction *given, ls_span answer, bool cut) {
    char *text = ls_format("%.*s", (int)answer.bytes, answer.text);
    words all = words_of(text);
    bool ok = !cut && keeps_rule(given, text, all);
    free(all.at);
    free(text);
    return ok;
}
