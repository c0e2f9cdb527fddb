/* Turns the components of a tokenizer.json into the steps of a pipeline. A component is one JSON
 * object with a "type", such as a normalizer or a pre-tokenizer. A step rewrites or splits a piece
 * of text, and each read_ function appends the steps that do its component's work. */
#include "text/tokenizer/components.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "text/tokenizer/tokens.h"

/* GPT-2's regular expression, with which the ByteLevel pre-tokenizer splits words. */
static const char byte_level_regex[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

/* What the Digits pre-tokenizer splits on. In the tokenizers library, Digits knows the digits of
 * Unicode 17 although regular expressions do not, so those are listed here. */
static const char digit_regex[] = "[\\p{N}\U00011de0-\U00011de9\U00016ff4-\U00016ff6]";

typedef struct {
    ls_pipeline *pipeline;
    ls_vocabulary *vocabulary;
    bool has_template;
    /* The tokenizers library calls a piece "first" if its offset maps back to the text's first
     * character. This pipeline tracks no offsets, and takes the piece that comes first. After a
     * split, or a replacement of several characters, the two can differ. */
    bool first_piece_is_ambiguous;
} pipeline_builder;

bool ls_read_components(json_t *component, const char *list_key, const ls_component_reader *readers,
                        void *target, ls_error *error) {
    if (ls_is_absent(component))
        return true;
    ls_fields fields = {.object = component, .error = error};
    const char *type = ls_field_required_span(&fields, "type").text;
    if (fields.failed)
        return false;
    if (strcmp(type, "Sequence") == 0) {
        json_t *list = ls_field(&fields, list_key);
        if (!json_is_array(list))
            return ls_fail(error, "a Sequence has no list of %s", list_key);
        for (size_t i = 0; i < json_array_size(list); i++)
            if (!ls_read_components(json_array_get(list, i), list_key, readers, target, error))
                return false;
        return true;
    }
    for (const ls_component_reader *reader = readers; reader->type; reader++)
        if (strcmp(type, reader->type) == 0)
            return reader->read(target, &fields) || ls_fail_in(type, error);
    return ls_fail(error, "%s is not supported", type);
}

/* Appending steps */

/* Appends a step to the pipeline. Returns the pipeline's copy of it, or NULL if the pipeline is
 * full. */
static ls_pipeline_step *add_step(pipeline_builder *builder, ls_pipeline_step step,
                                  ls_error *error) {
    if (builder->pipeline->step_count == LS_MAX_STEPS) {
        ls_error_set(error, "more than %d processing steps are not supported", LS_MAX_STEPS);
        return NULL;
    }
    ls_pipeline_step *added = &builder->pipeline->steps[builder->pipeline->step_count++];
    *added = step;
    return added;
}

typedef struct {
    ls_span source;
    bool literal; /* a plain string, not a regular expression */
} pattern_source;

/* Like add_step, and also compiles the step's pattern. */
static ls_pipeline_step *add_pattern_step(pipeline_builder *builder, ls_pipeline_step step,
                                          pattern_source pattern, ls_error *error) {
    ls_pipeline_step *added = add_step(builder, step, error);
    if (!added)
        return NULL;
    added->pattern = ls_pattern_create(pattern.source, pattern.literal, error);
    return added->pattern ? added : NULL;
}

/* Appends a step that splits at the pattern's matches or, if `inverted`, at the text between them.
 * `delimiter` says which piece, if any, each delimiter joins. */
static bool add_split_step(pipeline_builder *builder, pattern_source pattern,
                           ls_delimiter delimiter, bool inverted, ls_error *error) {
    ls_pipeline_step step = {.kind = LS_STEP_SPLIT, .delimiter = delimiter, .inverted = inverted};
    builder->first_piece_is_ambiguous = true;
    return add_pattern_step(builder, step, pattern, error) != NULL;
}

/* Appends a step that replaces each match of the pattern with `text`. Unless the pattern is a
 * single literal byte, Metaspace's prepend_scheme "first" can no longer be supported after it. */
static bool add_replace_step(pipeline_builder *builder, pattern_source pattern, ls_span text,
                             ls_error *error) {
    if (text.bytes == 0)
        return ls_fail(error, "an empty replacement is not supported");
    builder->first_piece_is_ambiguous |= !pattern.literal || pattern.source.bytes > 1;
    ls_pipeline_step *step =
        add_pattern_step(builder, (ls_pipeline_step){.kind = LS_STEP_REPLACE}, pattern, error);
    if (step)
        ls_append(&step->text, text);
    return step != NULL;
}

static bool add_prefix_step(pipeline_builder *builder, ls_prefix when, ls_span text,
                            ls_error *error) {
    ls_pipeline_step *step =
        add_step(builder, (ls_pipeline_step){.kind = LS_STEP_PREFIX, .prefix = when}, error);
    if (step)
        ls_append(&step->text, text);
    return step != NULL;
}

/* Appends a step that matches added tokens. Returns its token set, still empty, or NULL. */
static ls_added_set *add_added_token_step(pipeline_builder *builder, ls_error *error) {
    ls_pipeline_step *step = add_step(builder, (ls_pipeline_step){.kind = LS_STEP_ADDED}, error);
    if (!step)
        return NULL;
    step->added = ls_alloc(1, sizeof *step->added);
    return step->added;
}

/* Reads the field "pattern", which is {"String": ...} or {"Regex": ...}. */
static pattern_source read_pattern(ls_fields *component) {
    json_t *pattern = ls_field(component, "pattern");
    bool literal = json_object_get(pattern, "String");
    json_t *source = json_object_get(pattern, literal ? "String" : "Regex");
    if (!json_is_string(source))
        ls_fields_fail(component, "the pattern is neither String nor Regex");
    return (pattern_source){ls_string_span(source), literal};
}

/* Normalizers */

static bool read_nfc(void *builder, ls_fields *component) {
    return add_step(builder, (ls_pipeline_step){.kind = LS_STEP_NFC}, component->error) != NULL;
}

static bool read_prepend(void *builder, ls_fields *component) {
    ls_span text = ls_field_required_span(component, "prepend");
    return !component->failed && add_prefix_step(builder, LS_PREFIX_ALWAYS, text, component->error);
}

static bool read_replace(void *builder, ls_fields *component) {
    pattern_source pattern = read_pattern(component);
    ls_span text = ls_field_required_span(component, "content");
    return !component->failed && add_replace_step(builder, pattern, text, component->error);
}

static const ls_component_reader normalizers[] = {
    {"NFC", read_nfc}, {"Prepend", read_prepend}, {"Replace", read_replace}, {0}};

/* Pre-tokenizers */

static bool read_split(void *builder, ls_fields *component) {
    static const char *const behaviors[] = {[LS_DELIMITER_ISOLATED] = "Isolated",
                                            [LS_DELIMITER_REMOVED] = "Removed",
                                            [LS_DELIMITER_WITH_PREVIOUS] = "MergedWithPrevious",
                                            [LS_DELIMITER_WITH_NEXT] = "MergedWithNext",
                                            [LS_DELIMITER_CONTIGUOUS] = "Contiguous"};
    pattern_source pattern = read_pattern(component);
    const char *behavior = ls_field_required_span(component, "behavior").text;
    bool inverted = ls_field_required_flag(component, "invert");
    if (component->failed)
        return false;
    for (int i = 0; i < LS_COUNT(behaviors); i++)
        if (strcmp(behavior, behaviors[i]) == 0)
            return add_split_step(builder, pattern, (ls_delimiter)i, inverted, component->error);
    return ls_fail(component->error, "the behavior %s is not supported", behavior);
}

/* Digits splits numbers off from other text: each digit on its own, or each run of digits. */
static bool read_digits(void *builder, ls_fields *component) {
    bool individual = ls_field_required_flag(component, "individual_digits");
    ls_delimiter delimiter = individual ? LS_DELIMITER_ISOLATED : LS_DELIMITER_CONTIGUOUS;
    pattern_source digit = {.source = ls_span_of(digit_regex)};
    return !component->failed && add_split_step(builder, digit, delimiter, false, component->error);
}

/* ByteLevel may prepend a space and split words with GPT-2's regular expression. It then maps each
 * byte to a printable character. */
static bool read_byte_level(void *builder, ls_fields *component) {
    ls_error *error = component->error;
    bool add_prefix_space = ls_field_required_flag(component, "add_prefix_space");
    bool use_regex = ls_field_flag(component, "use_regex", true);
    if (component->failed)
        return false;
    if (add_prefix_space && !add_prefix_step(builder, LS_PREFIX_IF_MISSING, ls_span_of(" "), error))
        return false;
    pattern_source word = {.source = ls_span_of(byte_level_regex)};
    if (use_regex && !add_split_step(builder, word, LS_DELIMITER_ISOLATED, false, error))
        return false;
    return add_step(builder, (ls_pipeline_step){.kind = LS_STEP_BYTE_LEVEL}, error) != NULL;
}

/* Metaspace replaces each space with a marker (U+2581 in SentencePiece models). It may also prepend
 * the marker, and split before each one. */
static bool read_metaspace(void *target, ls_fields *component) {
    pipeline_builder *builder = target;
    ls_error *error = component->error;
    ls_span marker = ls_field_required_span(component, "replacement");
    const char *scheme = ls_field_text(component, "prepend_scheme", "always");
    bool add_prefix_space = ls_field_flag(component, "add_prefix_space", true);
    bool split = ls_field_flag(component, "split", true);
    if (component->failed)
        return false;
    bool first = strcmp(scheme, "first") == 0, never = strcmp(scheme, "never") == 0;
    if (!first && !never && strcmp(scheme, "always") != 0)
        return ls_fail(error, "the prepend_scheme %s is not supported", scheme);
    if (first && builder->first_piece_is_ambiguous)
        return ls_fail(error, "the prepend_scheme first is not supported after a split, or after a "
                              "Replace of more than one byte");

    pattern_source space = {.source = ls_span_of(" "), .literal = true};
    if (!add_replace_step(builder, space, marker, error))
        return false;
    ls_prefix when = first ? LS_PREFIX_IF_MISSING_AT_START : LS_PREFIX_IF_MISSING;
    if (add_prefix_space && !never && !add_prefix_step(builder, when, marker, error))
        return false;
    pattern_source word_start = {.source = marker, .literal = true};
    return !split || add_split_step(builder, word_start, LS_DELIMITER_WITH_NEXT, false, error);
}

static const ls_component_reader pre_tokenizers[] = {{"ByteLevel", read_byte_level},
                                                     {"Digits", read_digits},
                                                     {"Metaspace", read_metaspace},
                                                     {"Split", read_split},
                                                     {0}};

/* Post-processors */

/* Appends the ids of a template item {"SpecialToken": {"id": NAME}}. The component lists them under
 * special_tokens.NAME.ids. */
static bool append_special_token(ls_fields *component, json_t *item, ls_tokens *tokens) {
    const char *name =
        json_string_value(json_object_get(json_object_get(item, "SpecialToken"), "id"));
    if (!name)
        return ls_fail(component->error,
                       "each item of \"single\" must be sequence A or a SpecialToken with an id");
    json_t *definition = json_object_get(ls_field(component, "special_tokens"), name);
    json_t *ids = json_object_get(definition, "ids");
    bool ok = json_is_array(ids);
    for (size_t i = 0; ok && i < json_array_size(ids); i++) {
        json_t *id = json_array_get(ids, i);
        ok = json_is_integer(id) && (uint64_t)json_integer_value(id) < LS_ID_LIMIT;
        ls_tokens_push(tokens, (int32_t)json_integer_value(id));
    }
    return ok || ls_fail(component->error, "the special token %s has no list of token ids", name);
}

/* TemplateProcessing lists the special tokens, such as BOS, that surround the text. It calls the
 * text "sequence A". */
static bool read_template_processing(void *target, ls_fields *component) {
    pipeline_builder *builder = target;
    if (builder->has_template)
        return ls_fail(component->error, "a second template is not supported");
    builder->has_template = true;
    json_t *items = ls_field(component, "single");
    int sequence_a_count = 0;
    for (size_t i = 0; i < json_array_size(items); i++) {
        json_t *item = json_array_get(items, i), *sequence = json_object_get(item, "Sequence");
        ls_tokens *tokens = sequence_a_count ? &builder->pipeline->trailing_specials
                                             : &builder->pipeline->leading_specials;
        if (strcmp(ls_string_span(json_object_get(sequence, "id")).text, "A") == 0)
            sequence_a_count++;
        else if (!append_special_token(component, item, tokens))
            return false;
    }
    return sequence_a_count == 1 ||
           ls_fail(component->error, "\"single\" must hold sequence A once");
}

/* As a post-processor, ByteLevel changes only the tokens' offsets, which are not tracked here. */
static bool ignore_component(void *builder, ls_fields *component) {
    (void)builder;
    (void)component;
    return true;
}

static const ls_component_reader post_processors[] = {
    {"ByteLevel", ignore_component}, {"TemplateProcessing", read_template_processing}, {0}};

/* Added tokens */

/* Added tokens are matched by two steps: one before the normalizer's steps, and one after them. */
typedef struct {
    ls_added_set *raw, *normalized;
    int normalizer_end; /* the normalizer's steps are [1, normalizer_end) */
    int64_t next_id;    /* for the next token that is not in the model's vocabulary */
} added_token_steps;

/* Adds one entry of "added_tokens" to the step that matches it, in raw or in normalized text. Like
 * the tokenizers library, this ignores the entry's "id": a token keeps its id in the model's
 * vocabulary if it has one, and otherwise gets the next free id. */
static bool read_added_token(pipeline_builder *builder, added_token_steps *steps, json_t *entry,
                             ls_error *error) {
    ls_fields fields = {.object = entry, .error = error};
    ls_span content = ls_field_required_span(&fields, "content");
    ls_added_token token = {0};
    token.strips_left = ls_field_required_flag(&fields, "lstrip");
    token.strips_right = ls_field_required_flag(&fields, "rstrip");
    token.single_word = ls_field_required_flag(&fields, "single_word");
    bool normalized = ls_field_required_flag(&fields, "normalized");
    bool special = ls_field_required_flag(&fields, "special");
    if (fields.failed)
        return false;
    if (content.bytes == 0)
        return true;
    token.id = ls_vocabulary_find(builder->vocabulary, content);
    if (token.id == LS_UNKNOWN_TOKEN) {
        token.id = (int32_t)steps->next_id++;
        if (!ls_vocabulary_define(builder->vocabulary, token.id, content, error))
            return false;
    }
    builder->vocabulary->entries[token.id].special = special;

    ls_append(&token.content, content);
    /* A token that is matched in normalized text must be normalized itself. The normalizer's
     * steps start at 1, after the step that matches raw text. */
    if (normalized &&
        !ls_pipeline_rewrite(builder->pipeline, 1, steps->normalizer_end, &token.content, error)) {
        free(token.content.text);
        return false;
    }
    ls_added_insert(normalized ? steps->normalized : steps->raw, token);
    return true;
}

static bool read_added_tokens(pipeline_builder *builder, added_token_steps *steps, json_t *list,
                              ls_error *error) {
    if (!ls_is_absent(list) && !json_is_array(list))
        return ls_fail(error, "expected a list");
    /* Remove duplicates: a token that is listed twice keeps its first position and its last
     * settings. */
    json_t *by_content = json_object(), *entry;
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(list); i++) {
        entry = json_array_get(list, i);
        ls_span content = ls_string_span(json_object_get(entry, "content"));
        ok = strlen(content.text) == content.bytes ||
             ls_fail(error, "a token that contains NUL is not supported");
        json_object_set(by_content, content.text, entry);
    }
    const char *content;
    json_object_foreach (by_content, content, entry)
        ok = ok && read_added_token(builder, steps, entry, error);
    json_decref(by_content);
    ls_added_sort(steps->raw);
    ls_added_sort(steps->normalized);
    return ok;
}

/* Reads the components of the file's section `name`, and names that section in any error.
 * `list_key` is the key under which a "Sequence" in that section lists its components. */
static bool read_section(pipeline_builder *builder, json_t *file, const char *name,
                         const char *list_key, const ls_component_reader *readers,
                         ls_error *error) {
    return ls_read_components(json_object_get(file, name), list_key, readers, builder, error) ||
           ls_fail_in(name, error);
}

bool ls_read_pipeline(json_t *file, ls_pipeline *pipeline, ls_vocabulary *vocabulary,
                      ls_error *error) {
    pipeline_builder builder = {.pipeline = pipeline, .vocabulary = vocabulary};
    json_t *model = json_object_get(file, "model");
    if (!model)
        return ls_fail(error, "there is no \"model\", so this is not a tokenizer");
    pipeline->bpe = ls_bpe_create(model, vocabulary, error);
    if (!pipeline->bpe)
        return ls_fail_in("model", error);

    /* Added tokens are matched twice: in the raw text, and again after the normalizer. Their steps
     * are filled last, because some of the tokens must be normalized first. */
    added_token_steps added = {.next_id = (int64_t)vocabulary->base_token_count};
    added.raw = add_added_token_step(&builder, error);
    if (!read_section(&builder, file, "normalizer", "normalizers", normalizers, error))
        return false;
    added.normalizer_end = pipeline->step_count;
    added.normalized = add_added_token_step(&builder, error);
    if (!added.normalized ||
        !read_section(&builder, file, "pre_tokenizer", "pretokenizers", pre_tokenizers, error) ||
        !read_section(&builder, file, "post_processor", "processors", post_processors, error))
        return false;
    return read_added_tokens(&builder, &added, json_object_get(file, "added_tokens"), error) ||
           ls_fail_in("added_tokens", error);
}
