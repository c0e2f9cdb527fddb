/* `config` is the result of ls_load_tokenizer_config. It gives a token as a string, or as an object
 * with the string as its "content" and with flags such as "lstrip". An "entry" is such an object in
 * the form of tokenizer.json's "added_tokens", which has every flag. */
#include "text/tokenizer/config.h"

#include <stdlib.h>

#include "base/fields.h"
#include "base/numbers.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/vocabulary.h"

/* tokenizer.json lists its added tokens before its vocabulary. Gemma's 6,415 take 1.2 MB. */
enum { TOKENIZER_HEAD_BYTES = 2 << 20 };

json_t *ls_load_optional_json(const char *folder, const char *name, ls_error *error) {
    if (!ls_file_exists(folder, name))
        return json_object();
    char *path = ls_format("%s/%s", folder, name);
    json_t *object = ls_load_json(path, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, error);
    free(path);
    return object;
}

json_t *ls_load_tokenizer_config(const char *folder, ls_error *error) {
    json_t *config = ls_load_optional_json(folder, "tokenizer_config.json", error);
    if (!config || json_object_get(config, "added_tokens_decoder"))
        return config;
    json_t *map = ls_load_optional_json(folder, "special_tokens_map.json", error);
    if (json_object_update_new(config, map) == 0)
        return config;
    json_decref(config);
    return NULL;
}

/* Returns a token's JSON string, or NULL if the value is not a token. */
static json_t *content_of(json_t *token) {
    json_t *content = json_is_object(token) ? json_object_get(token, "content") : token;
    return json_is_string(content) ? content : NULL;
}

/* Returns a new object of the tokens that have a name, as the config gives them. transformers gives
 * new ids to the usual ones first, so they come first. */
static json_t *named_tokens(json_t *config) {
    static const char *const usual_names[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                              "pad_token", "cls_token", "mask_token"};
    json_t *tokens = json_object(), *token;
    for (int i = 0; i < LS_COUNT(usual_names); i++)
        if (content_of(json_object_get(config, usual_names[i])))
            json_object_set(tokens, usual_names[i], json_object_get(config, usual_names[i]));
    const char *name;
    json_object_foreach (config, name, token) {
        const char *suffix = strrchr(name, '_');
        if (content_of(token) && suffix && strcmp(suffix, "_token") == 0)
            json_object_set(tokens, name, token);
    }
    json_object_foreach (json_object_get(config, "extra_special_tokens"), name, token)
        if (content_of(token))
            json_object_set(tokens, name, token);
    return tokens;
}

json_t *ls_named_special_tokens(json_t *config) {
    json_t *tokens = named_tokens(config), *token;
    const char *name;
    json_object_foreach (tokens, name, token)
        json_object_set(tokens, name, content_of(token));
    return tokens;
}

/* Returns a new entry for a token, with transformers' defaults for the flags that it lacks. */
static json_t *make_entry(json_t *token, bool special) {
    special = special || json_is_true(json_object_get(token, "special"));
    json_t *entry = json_pack("{s:O, s:b, s:b, s:b, s:b}", "content", content_of(token), "lstrip",
                              false, "rstrip", false, "single_word", false, "normalized", !special);
    json_object_update_existing(entry, token);
    json_object_set_new(entry, "special", json_boolean(special));
    return entry;
}

static const char *text_of(json_t *token) {
    return ls_string_span(content_of(token)).text;
}

/* Returns a new object that maps the text of every special token in the config to the token. */
static json_t *special_tokens_by_text(json_t *config) {
    json_t *by_text = json_object(), *named = named_tokens(config), *token;
    const char *name;
    json_object_foreach (named, name, token)
        json_object_set(by_text, text_of(token), token);
    json_decref(named);
    static const char *const lists[] = {"extra_special_tokens", "additional_special_tokens"};
    for (int list = 0; list < LS_COUNT(lists); list++) {
        size_t i;
        json_array_foreach (json_object_get(config, lists[list]), i, token)
            if (content_of(token))
                json_object_set(by_text, text_of(token), token);
    }
    return by_text;
}

/* The added tokens that the files beside tokenizer.json list, each with an id. */
typedef struct {
    int32_t id;
    json_t *token;
} listed_token;

typedef struct {
    listed_token *items; /* they own their tokens */
    size_t count, capacity;
} token_list;

/* Takes over the reference to `token`. Returns whether the id and the token are valid. */
static bool append_listed(token_list *list, double id, json_t *token) {
    bool valid = id >= 0 && id < LS_ID_LIMIT && content_of(token);
    list->items = ls_reserve(list->items, &list->capacity, list->count + 1, sizeof *list->items);
    list->items[list->count++] = (listed_token){valid ? (int32_t)id : LS_UNKNOWN_TOKEN, token};
    return valid;
}

static void free_list(token_list *list) {
    for (size_t i = 0; i < list->count; i++)
        json_decref(list->items[i].token);
    free(list->items);
}

/* Lists the tokens of `added_tokens_decoder`, which maps ids to tokens. */
static bool list_decoder(json_t *decoder, const char *folder, token_list *list, ls_error *error) {
    bool ok = json_is_object(decoder);
    const char *key;
    json_t *token;
    json_object_foreach (decoder, key, token) {
        char *end;
        long id = strtol(key, &end, 10);
        ok = ok && end != key && !*end && append_listed(list, (double)id, json_incref(token));
    }
    return ok || ls_fail(error,
                         "%s/tokenizer_config.json: added_tokens_decoder must map token ids to "
                         "tokens with a \"content\"",
                         folder);
}

/* Lists the tokens of added_tokens.json, which maps strings to ids. */
static bool list_added_tokens_file(const char *folder, token_list *list, ls_error *error) {
    json_t *file = ls_load_optional_json(folder, "added_tokens.json", error), *id;
    if (!file)
        return false;
    bool ok = true;
    const char *text;
    json_object_foreach (file, text, id)
        ok = ok && json_is_number(id) &&
             append_listed(list, json_number_value(id), json_string(text));
    json_decref(file);
    return ok || ls_fail(error, "%s/added_tokens.json must map tokens to their ids", folder);
}

static int compare_ids(const void *a, const void *b) {
    return ((const listed_token *)a)->id - ((const listed_token *)b)->id;
}

/* Lists the tokens of `added_tokens_decoder`, or else of added_tokens.json, in the order of their
 * ids. The caller frees the list, also after a failure. */
static bool list_added_tokens(json_t *config, const char *folder, token_list *list,
                              ls_error *error) {
    json_t *decoder = json_object_get(config, "added_tokens_decoder");
    bool ok = decoder ? list_decoder(decoder, folder, list, error)
                      : list_added_tokens_file(folder, list, error);
    if (list->count > 0)
        qsort(list->items, list->count, sizeof *list->items, compare_ids);
    return ok;
}

/* Appends entries for the listed tokens, and then for the special tokens that are still missing. If
 * a token has two entries, the tokenizer uses the flags of the later one. */
static void append_entries(json_t *entries, json_t *config, const token_list *list) {
    json_t *specials = special_tokens_by_text(config), *known = json_object(), *token;
    size_t i;
    json_array_foreach (entries, i, token)
        json_object_set(known, text_of(token), token);
    for (i = 0; i < list->count; i++) {
        token = list->items[i].token;
        json_t *earlier = json_object_get(known, text_of(token));
        if (earlier && json_is_string(token))
            continue; /* a plain string has no flags to override the earlier entry's */
        bool special = earlier ? json_is_true(json_object_get(earlier, "special"))
                               : json_object_get(specials, text_of(token)) != NULL;
        json_array_append_new(entries, make_entry(token, special));
        json_object_set(known, text_of(token), token);
    }
    const char *text;
    json_object_foreach (specials, text, token)
        if (!json_object_get(known, text))
            json_array_append_new(entries, make_entry(token, /*special=*/true));
    json_decref(known);
    json_decref(specials);
}

bool ls_complete_added_tokens(json_t *tokenizer_file, const char *folder, ls_error *error) {
    if (ls_is_absent(json_object_get(tokenizer_file, "added_tokens")))
        json_object_set_new(tokenizer_file, "added_tokens", json_array());
    json_t *config = ls_load_tokenizer_config(folder, error);
    token_list list = {0};
    bool ok = config && list_added_tokens(config, folder, &list, error);
    if (ok)
        append_entries(json_object_get(tokenizer_file, "added_tokens"), config, &list);
    free_list(&list);
    json_decref(config);
    return ok;
}

/* Returns the "id" of the entry with this content. The tokenizers library writes the true ids, in
 * rising order. Ids in any other order were written by hand and are not trusted, because loading
 * the tokenizer assigns its own. */
static int32_t find_entry_id(const json_t *entries, const json_t *content) {
    json_int_t found = LS_UNKNOWN_TOKEN, previous = -1;
    for (size_t i = 0; i < json_array_size(entries); i++) {
        json_t *entry = json_array_get(entries, i), *id = json_object_get(entry, "id");
        if (!json_is_integer(id) || json_integer_value(id) <= previous)
            return LS_UNKNOWN_TOKEN;
        previous = json_integer_value(id);
        if (json_equal(content_of(entry), content))
            found = previous;
    }
    return found < LS_ID_LIMIT ? (int32_t)found : LS_UNKNOWN_TOKEN;
}

/* Looks a token up in the "added_tokens" at the head of tokenizer.json, and parses nothing else. */
static int32_t find_in_tokenizer_head(const char *folder, const json_t *content) {
    static const char key[] = "\"added_tokens\":";
    char *path = ls_format("%s/tokenizer.json", folder);
    ls_buffer buffer = {0};
    ls_read_text_file(path, TOKENIZER_HEAD_BYTES, &buffer, &(ls_error){0});
    ls_span head = ls_contents(&buffer);
    const char *found = memmem(head.text, head.bytes, key, strlen(key));
    size_t begin = found ? (size_t)(found - head.text) + strlen(key) : head.bytes;
    json_t *entries =
        json_loadb(head.text + begin, head.bytes - begin, JSON_DISABLE_EOF_CHECK, NULL);
    int32_t id = find_entry_id(entries, content);
    json_decref(entries);
    free(buffer.text);
    free(path);
    return id;
}

/* Loads the whole tokenizer to look a token up. Returns LS_UNKNOWN_TOKEN if it cannot be loaded,
 * since prompts of token ids must work without it. */
static int32_t find_in_tokenizer(const char *folder, const json_t *content) {
    ls_tokenizer *tokenizer = ls_tokenizer_open(folder, &(ls_error){0});
    int32_t id =
        tokenizer ? ls_tokenizer_find(tokenizer, ls_string_span(content)) : LS_UNKNOWN_TOKEN;
    ls_tokenizer_destroy(tokenizer);
    return id;
}

bool ls_find_eos_token(const char *folder, int32_t *id, ls_error *error) {
    *id = LS_UNKNOWN_TOKEN;
    json_t *config = ls_load_tokenizer_config(folder, error);
    if (!config)
        return false;
    const json_t *eos = content_of(json_object_get(config, "eos_token"));
    if (eos)
        *id = find_in_tokenizer_head(folder, eos);
    if (eos && *id == LS_UNKNOWN_TOKEN)
        *id = find_in_tokenizer(folder, eos);
    /* Without a usable tokenizer, the listed id is the only one. */
    token_list list = {0};
    bool ok = !eos || *id != LS_UNKNOWN_TOKEN || list_added_tokens(config, folder, &list, error);
    for (size_t i = 0; i < list.count; i++)
        if (json_equal(content_of(list.items[i].token), eos))
            *id = list.items[i].id;
    free_list(&list);
    json_decref(config);
    return ok;
}
