/* Matches modules' names against the lists and patterns of a quantization_config. */
#include "engine/config/schemes.h"

#include <ctype.h>
#include <stdlib.h>
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/host.h"
#include "base/numbers.h"

/* A rule has names, or a pattern, or else matches every module. */
typedef struct ls_scheme_rule {
    json_t *names; /* a set, since a list may name each of thousands of experts */
    pcre2_code *pattern;
    ls_scheme scheme;
} rule;

static void append_rule(ls_schemes *schemes, rule added) {
    schemes->rules =
        ls_reserve(schemes->rules, &schemes->capacity, schemes->count + 1, sizeof added);
    schemes->rules[schemes->count++] = added;
}

void ls_schemes_free(ls_schemes *schemes) {
    for (size_t i = 0; i < schemes->count; i++) {
        json_decref(schemes->rules[i].names);
        pcre2_code_free(schemes->rules[i].pattern);
    }
    free(schemes->rules);
}

/* A multimodal model's configs and tensors disagree on where "language_model." goes in a name, so
 * names and patterns are compared without it. The caller frees the result. */
static char *without_language_model(const char *name) {
    static const char part[] = "language_model";
    const char *found = strstr(name, part);
    if (found) {
        const char *dot = found + strlen(part);
        dot += *dot == '\\';
        if (*dot == '.' && isalpha((unsigned char)dot[1]))
            return ls_format("%.*s%s", (int)(found - name), name, dot + 1);
    }
    return ls_format("%s", name);
}

void ls_schemes_add_all(ls_schemes *schemes, ls_scheme scheme) {
    append_rule(schemes, (rule){.scheme = scheme});
}

void ls_schemes_add_pattern(ls_schemes *schemes, const char *pattern, ls_scheme scheme,
                            ls_fields *fields) {
    char *shortened = without_language_model(pattern);
    char *limited = ls_format("(*LIMIT_MATCH=10000)%s", shortened); /* bounds backtracking */
    int problem = 0;
    pcre2_code *compiled = pcre2_compile((PCRE2_SPTR)limited, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED,
                                         &problem, &(PCRE2_SIZE){0}, NULL);
    if (compiled)
        append_rule(schemes, (rule){.pattern = compiled, .scheme = scheme});
    else
        ls_fields_fail(fields, "the quantisation's pattern \"%s\" is not a regular expression",
                       pattern);
    free(limited);
    free(shortened);
}

/* Adds a name such as "model.layers.*.self_attn" or "*mlp.gate", which also stands for the modules
 * inside those that it matches. */
static void add_wildcards(ls_schemes *schemes, const char *name, ls_scheme scheme,
                          ls_fields *fields) {
    ls_buffer pattern = {0};
    for (const char *next = name; *next; next++) {
        if (*next == '*' && (next == name || next[-1] != '.'))
            ls_append(&pattern, ls_span_of("."));
        ls_append(&pattern, (ls_span){next, 1});
    }
    char *whole_parts = ls_format("(?:%.*s)(?=\\.|$)", (int)pattern.bytes, pattern.text);
    ls_schemes_add_pattern(schemes, whole_parts, scheme, fields);
    free(whole_parts);
    free(pattern.text);
}

/* Lists that are meant to be matched as substrings put dots around a name, as in "model.layers.0.".
 * The set holds it without them. */
static void add_to_set(json_t *names, const char *name) {
    char *shortened = without_language_model(name + (*name == '.'));
    size_t length = strlen(shortened);
    if (length > 0 && shortened[length - 1] == '.')
        shortened[length - 1] = '\0';
    json_object_set_new(names, shortened, json_true());
    free(shortened);
}

void ls_schemes_add_name(ls_schemes *schemes, const char *name, ls_scheme scheme) {
    json_t *names = json_object();
    add_to_set(names, name);
    append_rule(schemes, (rule){.names = names, .scheme = scheme});
}

/* Adds a list's entries, and puts its plain names in the set `names`. GPTQ's lists are nested. */
static void add_entries(ls_schemes *schemes, const json_t *list, json_t *names, ls_scheme scheme,
                        ls_fields *fields) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *entry = json_array_get(list, i);
        const char *name = json_string_value(entry);
        if (json_is_array(entry))
            add_entries(schemes, entry, names, scheme, fields);
        else if (!name)
            ls_fields_reject(fields, "an entry in a list of modules", entry, "a name");
        else if (strncmp(name, "re:", strlen("re:")) == 0)
            ls_schemes_add_pattern(schemes, name + strlen("re:"), scheme, fields);
        else if (strchr(name, '*'))
            add_wildcards(schemes, name, scheme, fields);
        else if (strcmp(name, "Linear") == 0)
            ls_schemes_add_all(schemes, scheme);
        else
            add_to_set(names, name);
    }
}

void ls_schemes_add_list(ls_schemes *schemes, ls_fields *fields, const char *key,
                         ls_scheme scheme) {
    const json_t *list = ls_field(fields, key);
    if (!list)
        return;
    if (!json_is_array(list))
        ls_fields_reject(fields, key, list, "a list of modules");
    json_t *names = json_object();
    append_rule(schemes, (rule){.names = names, .scheme = scheme});
    add_entries(schemes, list, names, scheme, fields);
}

/* Whether the set has any run of the name's dot-separated parts. The name is cut short after each
 * part in turn, and restored. */
static bool has_part_of(const json_t *names, char *name) {
    size_t length = strlen(name);
    bool found = false;
    for (size_t end = 0; !found && end < length; end++) {
        end += strcspn(name + end, ".");
        char after = name[end];
        name[end] = '\0';
        for (size_t start = 0; !found && start < end; start += strcspn(name + start, ".") + 1)
            found = json_object_get(names, name + start);
        name[end] = after;
    }
    return found;
}

static bool matches(const rule *candidate, char *name) {
    if (!candidate->pattern)
        return !candidate->names || has_part_of(candidate->names, name);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    int result = pcre2_match(candidate->pattern, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED,
                             /*startoffset=*/0, /*options=*/0, match, NULL);
    pcre2_match_data_free(match);
    return result >= 0;
}

/* Returns the first rule with one of `packings` that matches the module, or NULL. A NULL module
 * matches every rule. */
static const rule *find_rule(const ls_schemes *schemes, const char *module, unsigned packings) {
    char *name = module ? without_language_model(module) : NULL;
    const rule *found = NULL;
    for (size_t i = 0; !found && i < schemes->count; i++) {
        const rule *candidate = &schemes->rules[i];
        if (packings >> candidate->scheme.packing & 1 && (!name || matches(candidate, name)))
            found = candidate;
    }
    free(name);
    return found;
}

ls_scheme ls_declared_scheme(const ls_schemes *schemes, const char *module) {
    const rule *found = find_rule(schemes, module, /*packings=*/~0U);
    return found ? found->scheme : (ls_scheme){0};
}

ls_scheme ls_scheme_with_packing(const ls_schemes *schemes, const char *module, unsigned packings) {
    const rule *found = find_rule(schemes, module, packings);
    found = found ? found : find_rule(schemes, NULL, packings);
    return found ? found->scheme : (ls_scheme){0};
}
