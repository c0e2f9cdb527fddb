#include "text/tokenizer/components.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "text/tokenizer/fields.h"
#include "text/tokenizer/tokens.h"

/* What the ByteLevel pre-tokenizer splits with: GPT-2's expression. */
static const char byte_level_words[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

/* What Digits splits with. Unlike the library's expressions, it knows the digits of Unicode 17. */
static const char digit[] = "[\\p{N}\U00011de0-\U00011de9\U00016ff4-\U00016ff6]";

typedef struct {
    ls_pipeline *pipeline;
    ls_vocabulary *vocabulary;
    bool has_template;
    /* To the tokenizers library, a piece is first if it stems from the first character. After cuts
     * and replacements of several characters, that need not be the one that comes first. */
    bool blurs_start;
} recipe;

/* Steps */

/* The pipeline's copy of the step, or NULL. */
static ls_pipeline_step *add_step(recipe *r, ls_pipeline_step step, ls_error *error) {
    if (r->pipeline->step_count == LS_MAX_STEPS) {
        ls_error_set(error, "more than %d steps are not supported", LS_MAX_STEPS);
        return NULL;
    }
    ls_pipeline_step *added = &r->pipeline->steps[r->pipeline->step_count++];
    *added = step;
    return added;
}

typedef struct {
    ls_span source;
    bool literal;
} pattern_source;

static ls_pipeline_step *add_search(recipe *r, ls_pipeline_step step, pattern_source pattern,
                                    ls_error *error) {
    ls_pipeline_step *added = add_step(r, step, error);
    if (added)
        added->pattern = ls_pattern_create(pattern.source, pattern.literal, error);
    return added && added->pattern ? added : NULL;
}

static bool add_split(recipe *r, pattern_source pattern, ls_delimiter delimiter, bool inverted,
                      ls_error *error) {
    ls_pipeline_step step = {.kind = LS_STEP_SPLIT, .delimiter = delimiter, .inverted = inverted};
    r->blurs_start = true;
    return add_search(r, step, pattern, error);
}

static bool set_text(ls_pipeline_step *step, ls_span text) {
    if (step)
        ls_append(&step->text, text);
    return step;
}

static bool add_replace(recipe *r, pattern_source pattern, ls_span text, ls_error *error) {
    if (text.bytes == 0)
        return ls_fail(error, "an empty replacement is not supported");
    r->blurs_start |= !pattern.literal || pattern.source.bytes > 1;
    return set_text(add_search(r, (ls_pipeline_step){.kind = LS_STEP_REPLACE}, pattern, error),
                    text);
}

static bool add_prefix(recipe *r, ls_prefix prefix, ls_span text, ls_error *error) {
    return set_text(
        add_step(r, (ls_pipeline_step){.kind = LS_STEP_PREFIX, .prefix = prefix}, error), text);
}

static ls_added_set *add_added_set(recipe *r, ls_error *error) {
    ls_pipeline_step *step = add_step(r, (ls_pipeline_step){.kind = LS_STEP_ADDED}, error);
    return step ? step->added = ls_alloc(1, sizeof *step->added) : NULL;
}

static bool read_pattern(json_t *component, pattern_source *pattern, ls_error *error) {
    json_t *choice = json_object_get(component, "pattern");
    pattern->literal = json_object_get(choice, "String");
    json_t *source = json_object_get(choice, pattern->literal ? "String" : "Regex");
    pattern->source = ls_string_span(source);
    return json_is_string(source) || ls_fail(error, "the pattern is neither String nor Regex");
}

/* Normalizers */

static bool read_nfc(void *r, json_t *component, ls_error *error) {
    (void)component;
    return add_step(r, (ls_pipeline_step){.kind = LS_STEP_COMPOSE}, error);
}

static bool read_prepend(void *r, json_t *component, ls_error *error) {
    ls_span text;
    return ls_unpack(component, error, "{s:s%}", "prepend", &text.text, &text.bytes) &&
           add_prefix(r, LS_PREFIX_ALWAYS, text, error);
}

static bool read_replace(void *r, json_t *component, ls_error *error) {
    pattern_source pattern;
    ls_span text;
    return read_pattern(component, &pattern, error) &&
           ls_unpack(component, error, "{s:s%}", "content", &text.text, &text.bytes) &&
           add_replace(r, pattern, text, error);
}

static const ls_component normalizers[] = {
    {"NFC", read_nfc}, {"Prepend", read_prepend}, {"Replace", read_replace}, {0}};

/* Pre-tokenizers */

static bool read_split(void *r, json_t *component, ls_error *error) {
    static const char *const behaviors[] = {[LS_DELIMITER_ISOLATED] = "Isolated",
                                            [LS_DELIMITER_REMOVED] = "Removed",
                                            [LS_DELIMITER_WITH_PREVIOUS] = "MergedWithPrevious",
                                            [LS_DELIMITER_WITH_NEXT] = "MergedWithNext",
                                            [LS_DELIMITER_CONTIGUOUS] = "Contiguous"};
    pattern_source pattern;
    const char *behavior;
    int inverted;
    if (!read_pattern(component, &pattern, error) ||
        !ls_unpack(component, error, "{s:s, s:b}", "behavior", &behavior, "invert", &inverted))
        return false;
    for (int i = 0; i < LS_COUNT(behaviors); i++)
        if (strcmp(behavior, behaviors[i]) == 0)
            return add_split(r, pattern, (ls_delimiter)i, inverted, error);
    return ls_fail(error, "the behavior %s is not supported", behavior);
}

static bool read_digits(void *r, json_t *component, ls_error *error) {
    int individual;
    return ls_unpack(component, error, "{s:b}", "individual_digits", &individual) &&
           add_split(r, (pattern_source){ls_span_of(digit), false},
                     individual ? LS_DELIMITER_ISOLATED : LS_DELIMITER_CONTIGUOUS, false, error);
}

static bool read_byte_level(void *r, json_t *component, ls_error *error) {
    int prefixes, splits = true;
    pattern_source words = {ls_span_of(byte_level_words), false};
    return ls_unpack(component, error, "{s:b, s?b}", "add_prefix_space", &prefixes, "use_regex",
                     &splits) &&
           (!prefixes || add_prefix(r, LS_PREFIX_IF_MISSING, ls_span_of(" "), error)) &&
           (!splits || add_split(r, words, LS_DELIMITER_ISOLATED, false, error)) &&
           add_step(r, (ls_pipeline_step){.kind = LS_STEP_SPELL}, error);
}

static bool read_metaspace(void *r, json_t *component, ls_error *error) {
    ls_span mark;
    const char *scheme = "always";
    int prefixes = true, splits = true;
    if (!ls_unpack(component, error, "{s:s%, s?s, s?b, s?b}", "replacement", &mark.text,
                   &mark.bytes, "prepend_scheme", &scheme, "add_prefix_space", &prefixes, "split",
                   &splits))
        return false;
    bool first = strcmp(scheme, "first") == 0, never = strcmp(scheme, "never") == 0;
    if (!first && !never && strcmp(scheme, "always") != 0)
        return ls_fail(error, "the prepend_scheme %s is not supported", scheme);
    if (first && ((recipe *)r)->blurs_start)
        return ls_fail(
            error, "the prepend_scheme first is not supported after a split or a longer Replace");
    ls_prefix prefix = first ? LS_PREFIX_IF_MISSING_AT_START : LS_PREFIX_IF_MISSING;
    return add_replace(r, (pattern_source){ls_span_of(" "), true}, mark, error) &&
           (never || !prefixes || add_prefix(r, prefix, mark, error)) &&
           (!splits ||
            add_split(r, (pattern_source){mark, true}, LS_DELIMITER_WITH_NEXT, false, error));
}

static const ls_component pre_tokenizers[] = {{"ByteLevel", read_byte_level},
                                              {"Digits", read_digits},
                                              {"Metaspace", read_metaspace},
                                              {"Split", read_split},
                                              {0}};

/* Post-processors */

static bool read_special_token(json_t *component, json_t *item, ls_tokens *tokens,
                               ls_error *error) {
    const char *name;
    json_t *ids;
    if (!ls_unpack(item, error, "{s:{s:s}}", "SpecialToken", "id", &name) ||
        !ls_unpack(component, error, "{s:{s:{s:o}}}", "special_tokens", name, "ids", &ids))
        return false;
    bool ok = json_is_array(ids);
    for (size_t i = 0; ok && i < json_array_size(ids); i++) {
        json_t *id = json_array_get(ids, i);
        ok = json_is_integer(id) && (uint64_t)json_integer_value(id) < LS_ID_LIMIT;
        ls_tokens_push(tokens, (int32_t)json_integer_value(id));
    }
    return ok || ls_fail(error, "%s has no list of token ids", name);
}

static bool read_template(void *target, json_t *component, ls_error *error) {
    recipe *r = target;
    if (r->has_template)
        return ls_fail(error, "a second template is not supported");
    r->has_template = true;
    json_t *items = json_object_get(component, "single");
    int text_count = 0;
    for (size_t i = 0; i < json_array_size(items); i++) {
        json_t *item = json_array_get(items, i), *text = json_object_get(item, "Sequence");
        ls_tokens *side = text_count ? &r->pipeline->after : &r->pipeline->before;
        if (text && strcmp(ls_string_span(json_object_get(text, "id")).text, "A") == 0)
            text_count++;
        else if (!read_special_token(component, item, side, error))
            return false;
    }
    return text_count == 1 || ls_fail(error, "\"single\" must hold sequence A once");
}

/* As a post-processor, ByteLevel changes only the tokens' offsets. */
static bool read_nothing(void *r, json_t *component, ls_error *error) {
    (void)r, (void)component, (void)error;
    return true;
}

static const ls_component post_processors[] = {
    {"ByteLevel", read_nothing}, {"TemplateProcessing", read_template}, {0}};

/* Added tokens */

/* The two steps that pick out added tokens, with the normalizer's steps between them. */
typedef struct {
    ls_added_set *raw, *normalized;
    int normalizer_end;
    int64_t next_id;
} additions;

/* The tokenizers library passes over the ids that the file states: a token has its id in the model
 * or else the next free one. */
static bool read_added_token(recipe *r, additions *a, json_t *entry, ls_error *error) {
    ls_span content;
    int left, right, single_word, normalized, special;
    if (!ls_unpack(entry, error, "{s:s%, s:b, s:b, s:b, s:b, s:b}", "content", &content.text,
                   &content.bytes, "lstrip", &left, "rstrip", &right, "single_word", &single_word,
                   "normalized", &normalized, "special", &special))
        return false;
    if (content.bytes == 0)
        return true;
    int32_t id = ls_vocabulary_find(r->vocabulary, content);
    if (id == LS_UNKNOWN_TOKEN) {
        id = (int32_t)a->next_id++;
        if (!ls_vocabulary_define(r->vocabulary, id, content, error))
            return false;
    }
    r->vocabulary->entries[id].special = special;

    ls_added_token token = {
        .id = id, .strips_left = left, .strips_right = right, .single_word = single_word};
    ls_append(&token.content, content);
    bool ok = !normalized ||
              ls_pipeline_rewrite(r->pipeline, 1, a->normalizer_end, &token.content, error);
    if (ok)
        ls_added_insert(normalized ? a->normalized : a->raw, token);
    else
        free(token.content.text);
    return ok;
}

static bool read_added_tokens(recipe *r, additions *a, json_t *list, ls_error *error) {
    if (!ls_is_absent(list) && !json_is_array(list))
        return ls_fail(error, "expected a list");
    /* A token that is listed again keeps its place and takes the later settings. */
    json_t *entries = json_object(), *entry;
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(list); i++) {
        entry = json_array_get(list, i);
        ls_span content = ls_string_span(json_object_get(entry, "content"));
        ok = strlen(content.text) == content.bytes || ls_fail(error, "NUL is not supported");
        json_object_set(entries, content.text, entry);
    }
    const char *content;
    json_object_foreach (entries, content, entry)
        ok = ok && read_added_token(r, a, entry, error);
    json_decref(entries);
    ls_added_seal(a->raw);
    ls_added_seal(a->normalized);
    return ok;
}

static bool read_section(recipe *r, json_t *file, const char *name, const char *members,
                         const ls_component *kinds, ls_error *error) {
    return ls_read_components(json_object_get(file, name), members, kinds, r, error) ||
           ls_fail_in(name, error);
}

bool ls_read_pipeline(json_t *file, ls_pipeline *pipeline, ls_vocabulary *vocabulary,
                      ls_error *error) {
    recipe r = {.pipeline = pipeline, .vocabulary = vocabulary};
    json_t *model = json_object_get(file, "model");
    if (!model)
        return ls_fail(error, "there is no \"model\", so this is not a tokenizer");
    pipeline->bpe = ls_bpe_create(model, vocabulary, error);
    if (!pipeline->bpe)
        return ls_fail_in("model", error);

    additions a = {.raw = add_added_set(&r, error), .next_id = (int64_t)vocabulary->model_count};
    if (!read_section(&r, file, "normalizer", "normalizers", normalizers, error))
        return false;
    a.normalizer_end = pipeline->step_count;
    a.normalized = add_added_set(&r, error);
    return a.normalized &&
           read_section(&r, file, "pre_tokenizer", "pretokenizers", pre_tokenizers, error) &&
           read_section(&r, file, "post_processor", "processors", post_processors, error) &&
           (read_added_tokens(&r, &a, json_object_get(file, "added_tokens"), error) ||
            ls_fail_in("added_tokens", error));
}
