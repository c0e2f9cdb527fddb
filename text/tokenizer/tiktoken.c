/* A tiktoken.model has a line for each token: its bytes in base64, a space, and its rank, which is
 * also its id. The rule that splits text into words, and the number of special tokens, are only in
 * the checkpoint's Python code. This file has those of Kimi's TikTokenTokenizer. */
#include "text/tokenizer/tiktoken.h"

#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "base/fields.h"
#include "base/numbers.h"
#include "text/tokenizer/recent.h"
#include "text/tokenizer/vocabulary.h"

enum { SPECIAL_TOKENS = 256, LAST_CHARACTER = 0x10ffff, MAX_FILE_BYTES = 256 << 20 };

/* The script Han, as of Unicode 16. */
static const ls_code_range han[] = {
    {0x2e80, 0x2e99},   {0x2e9b, 0x2ef3},   {0x2f00, 0x2fd5},   {0x3005, 0x3005},
    {0x3007, 0x3007},   {0x3021, 0x3029},   {0x3038, 0x303b},   {0x3400, 0x4dbf},
    {0x4e00, 0x9fff},   {0xf900, 0xfa6d},   {0xfa70, 0xfad9},   {0x16fe2, 0x16fe3},
    {0x16ff0, 0x16ff1}, {0x20000, 0x2a6df}, {0x2a700, 0x2b739}, {0x2b740, 0x2b81d},
    {0x2b820, 0x2cea1}, {0x2ceb0, 0x2ebe0}, {0x2ebf0, 0x2ee5d}, {0x2f800, 0x2fa1d},
    {0x30000, 0x3134a}, {0x31350, 0x323af}};

static bool is_han(int32_t character) {
    return ls_character_set_contains((ls_character_set){han, LS_COUNT(han)}, character);
}

/* Whether a character outside Han has one of the general `categories`, given as in "Lu Lt". */
static bool has_category(int32_t character, const char *categories) {
    const char *category = ls_recent_category(character);
    return strstr(categories, category ? category : utf8proc_category_string(character)) &&
           !is_han(character);
}

/* Marks, and letters without case, count as both capitals and small letters. */
static bool is_capital(int32_t character) {
    return has_category(character, "Lu Lt Lm Lo Mn Mc Me");
}

static bool is_small(int32_t character) {
    return has_category(character, "Ll Lm Lo Mn Mc Me");
}

/* Returns a new character class that lists the ranges of the characters in a set, because PCRE2
 * cannot take one class out of another. */
static char *character_class(bool (*is_in_set)(int32_t character)) {
    ls_buffer ranges = {0};
    for (int32_t character = 0; character <= LAST_CHARACTER; character++) {
        if (!is_in_set(character))
            continue;
        ls_append_character(&ranges, character);
        while (is_in_set(character + 1))
            character++;
        ls_append(&ranges, ls_span_of("-"));
        ls_append_character(&ranges, character);
    }
    char *text = ls_format("[%.*s]", (int)ranges.bytes, ranges.text);
    free(ranges.text);
    return text;
}

/* Returns a new regular expression for one word. That is a run of Han; capitals and then small
 * letters; up to three digits; punctuation; or white space. */
static char *word_pattern(void) {
    char *hans = character_class(is_han), *capital = character_class(is_capital),
         *small = character_class(is_small);
    const char *lead = "[^\\r\\n\\p{L}\\p{N}]?", *contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
    char *pattern = ls_format("%s+|%s%s*%s+%s|%s%s+%s*%s|%s", hans, lead, capital, small,
                              contraction, lead, capital, small, contraction,
                              "\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|"
                              "\\s+(?!\\S)|\\s+");
    free(hans);
    free(capital);
    free(small);
    return pattern;
}

/* Adds the token of one line to `vocab`, under its byte-level spelling. Returns false if the line
 * is malformed. */
static bool add_token(json_t *vocab, const char *line) {
    const char *space = strchr(line, ' ');
    if (!space || space == line)
        return false;
    char *end = NULL;
    long rank = strtol(space, &end, 10);
    uint8_t *bytes = ls_alloc(space - line, 1);
    int count = EVP_DecodeBlock(bytes, (const uint8_t *)line, (int)(space - line));
    for (const char *padding = space - 1; padding > line && *padding == '='; padding--)
        count--;
    bool ok = count > 0 && end > space && !*end;
    if (ok) {
        ls_buffer spelling = {0};
        ls_byte_level_encode((ls_span){(const char *)bytes, (size_t)count}, &spelling);
        ls_append(&spelling, (ls_span){"", 1});
        json_object_set_new(vocab, spelling.text, json_integer(rank));
        free(spelling.text);
    }
    free(bytes);
    return ok;
}

static bool read_ranks(const char *path, json_t *vocab, ls_error *error) {
    ls_buffer file = {0};
    bool ok = ls_read_text_file(path, MAX_FILE_BYTES, &file, error);
    ls_append(&file, (ls_span){"", 1});
    char *rest = NULL;
    for (char *line = strtok_r(file.text, "\r\n", &rest); ok && line;
         line = strtok_r(NULL, "\r\n", &rest))
        ok = add_token(vocab, line) ||
             ls_fail(error, "%s: entry %zu is not a token in base64, a space and a rank", path,
                     json_object_size(vocab) + 1);
    free(file.text);
    return ok;
}

/* Appends to `entries` the "added_tokens" for the ids after the vocabulary. Those that the config's
 * `added_tokens_decoder` does not name are reserved. */
static bool list_special_tokens(json_t *config, json_t *vocab, json_t *entries, ls_error *error) {
    json_t *named = json_object_get(config, "added_tokens_decoder");
    for (size_t i = 0; i < SPECIAL_TOKENS; i++) {
        char id[24];
        snprintf(id, sizeof id, "%zu", json_object_size(vocab) + i);
        json_t *entry =
            json_pack("{s:o, s:b, s:b, s:b, s:b, s:b}", "content",
                      json_sprintf("<|reserved_token_%s|>", id), "special", true, "lstrip", false,
                      "rstrip", false, "single_word", false, "normalized", false);
        json_object_update(entry, json_object_get(named, id));
        json_array_append_new(entries, entry);
        const char *name = ls_string_span(json_object_get(entry, "content")).text;
        if (json_object_get(vocab, name))
            return ls_fail(error, "the special token %s, \"%s\", is also in tiktoken.model", id,
                           name);
    }
    return true;
}

json_t *ls_read_tiktoken(const char *path, json_t *config, ls_error *error) {
    const char *class_name = ls_string_span(json_object_get(config, "tokenizer_class")).text;
    json_t *vocab = json_object(), *specials = json_array(), *file = NULL;
    if (strcmp(class_name, "TikTokenTokenizer") != 0) {
        ls_error_set(error,
                     "%s is supported only with Kimi's tokenizer_class, TikTokenTokenizer, not "
                     "with \"%s\"",
                     path, class_name);
    } else if (read_ranks(path, vocab, error) &&
               list_special_tokens(config, vocab, specials, error)) {
        char *pattern = word_pattern();
        json_t *steps =
            json_pack("[{s:s, s:{s:s}, s:s, s:b}, {s:s, s:b, s:b}]", "type", "Split", "pattern",
                      "Regex", pattern, "behavior", "Isolated", "invert", false, "type",
                      "ByteLevel", "add_prefix_space", false, "use_regex", false);
        file = json_pack("{s:{s:O, s:b, s:b}, s:O, s:{s:s, s:o}, s:{s:s}}", "model", "vocab", vocab,
                         "ignore_merges", true, "ids_are_ranks", true, "added_tokens", specials,
                         "pre_tokenizer", "type", "Sequence", "pretokenizers", steps, "decoder",
                         "type", "ByteLevel");
        free(pattern);
    }
    json_decref(vocab);
    json_decref(specials);
    return file;
}
