/* The life of a compiled grammar, and the public calls that need no JSON. */
#include "text/grammar/grammar.h"

#include <stdlib.h>

#include "base/numbers.h"

ls_grammar *ls_grammar_create(const ls_tokenizer *tokenizer, ls_automaton automaton, ls_rule root) {
    ls_grammar *grammar = ls_alloc(1, sizeof *grammar);
    grammar->tokenizer = tokenizer;
    atomic_init(&grammar->references, 1);
    atomic_init(&grammar->heap_bytes, ls_automaton_bytes(&automaton));
    pthread_mutex_init(&grammar->lock, NULL);
    grammar->automaton = automaton;
    grammar->root = root;
    grammar->shared_work = INT64_MAX;
    grammar->rule_count = grammar->kept_count = automaton.count;
    return grammar;
}

ls_grammar *ls_grammar_retain(const ls_grammar *grammar) {
    /* A grammar's language is constant, but its count and its caches are not. */
    ls_grammar *shared = (ls_grammar *)grammar;
    atomic_fetch_add(&shared->references, 1);
    return shared;
}

void ls_grammar_release(ls_grammar *grammar) {
    if (!grammar || atomic_fetch_sub(&grammar->references, 1) > 1)
        return;
    ls_mask_cache_clear(&grammar->masks);
    ls_automaton_free(&grammar->automaton);
    pthread_mutex_destroy(&grammar->lock);
    free(grammar);
}

size_t ls_grammar_bytes(const ls_grammar *grammar) {
    return grammar->heap_bytes;
}

/* In a written grammar, the rules follow this. */
typedef struct {
    uint64_t digest; /* of all the bytes after it */
    int32_t root, token_count;
} written_header;

static uint64_t digest_of(ls_span written) {
    return ls_digest(0, written.text + sizeof(uint64_t), written.bytes - sizeof(uint64_t));
}

void ls_grammar_write(const ls_grammar *grammar, ls_buffer *bytes) {
    pthread_mutex_t *lock = (pthread_mutex_t *)&grammar->lock;
    size_t start = bytes->bytes;
    pthread_mutex_lock(lock);
    written_header header = {.root = grammar->root,
                             .token_count = grammar->automaton.trie->token_count};
    ls_append(bytes, (ls_span){(const char *)&header, sizeof header});
    ls_append(bytes, (ls_span){(const char *)grammar->automaton.expressions,
                               grammar->rule_count * sizeof(ls_expression)});
    pthread_mutex_unlock(lock);
    header.digest = digest_of(ls_slice(ls_contents(bytes), start, bytes->bytes));
    memcpy(bytes->text + start, &header, sizeof header);
}

ls_grammar *ls_grammar_read(const ls_tokenizer *tokenizer, ls_span bytes, ls_error *error) {
    const ls_token_trie *trie = ls_tokenizer_trie(tokenizer);
    written_header header = {0};
    if (bytes.bytes > sizeof header)
        memcpy(&header, bytes.text, sizeof header);
    if (bytes.bytes <= sizeof header || header.digest != digest_of(bytes)) {
        ls_error_set(error, "the bytes of the grammar are damaged");
        return NULL;
    }
    if (header.token_count != trie->token_count) {
        ls_error_set(error, "the grammar was compiled for a tokenizer of %d tokens, not %d",
                     header.token_count, trie->token_count);
        return NULL;
    }
    ls_automaton automaton;
    ls_automaton_init(&automaton, trie, bytes.text + sizeof header,
                      (bytes.bytes - sizeof header) / sizeof(ls_expression));
    return ls_grammar_create(tokenizer, automaton, header.root);
}

ls_grammar *ls_grammar_from_regex(const ls_tokenizer *tokenizer, const char *pattern,
                                  ls_error *error) {
    ls_grammar_builder *builder = ls_grammar_builder_create(tokenizer);
    ls_rule root;
    if (ls_rule_regex(builder, ls_span_of(pattern), LS_REGEX_WHOLE, &root, error))
        return ls_grammar_builder_finish(builder, root, error);
    ls_grammar_builder_destroy(builder);
    return NULL;
}

ls_grammar *ls_grammar_from_choices(const ls_tokenizer *tokenizer, const char *const *choices,
                                    size_t count, ls_error *error) {
    if (!count) {
        ls_error_set(error, "the list of choices is empty");
        return NULL;
    }
    ls_grammar_builder *builder = ls_grammar_builder_create(tokenizer);
    ls_rule *rules = ls_alloc(count, sizeof *rules);
    for (size_t i = 0; i < count; i++)
        rules[i] = ls_rule_string(builder, choices[i]);
    ls_rule root = ls_rule_choice(builder, rules, count);
    free(rules);
    return ls_grammar_builder_finish(builder, root, error);
}
