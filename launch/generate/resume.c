#include "launch/generate/resume.h"

#include <errno.h>
#include <stdlib.h>

#include "base/numbers.h"

/* An entry of the index that finds a request by the key of its fingerprint. */
typedef struct {
    uint64_t key;
    size_t request;
    /* Identical request lines are neighbours. The first of them counts how many have an answer. */
    size_t answered;
} index_entry;

typedef struct {
    answer_file *answers;
    const input *requests;
    const line_reader *reader;
    index_entry *index; /* [request], sorted by key and then by request */
    bool has_passed_error;
} file_scan;

static int compare_entries(const void *left, const void *right) {
    const index_entry *a = left, *b = right;
    if (a->key != b->key)
        return a->key < b->key ? -1 : 1;
    return (a->request > b->request) - (a->request < b->request);
}

static index_entry *index_requests(const job_digests *job, const input *requests) {
    index_entry *index = ls_alloc(requests->count, sizeof *index);
    for (size_t i = 0; i < requests->count; i++)
        index[i] = (index_entry){make_fingerprint(job, requests->lines[i], NULL).key, i, 0};
    qsort(index, requests->count, sizeof *index, compare_entries);
    return index;
}

/* Finds the first request that has this key and no answer yet, and counts it as answered. */
static bool take_request(file_scan *scan, uint64_t key, size_t *request) {
    size_t first = 0, count = scan->requests->count;
    for (size_t end = count; first < end;) { /* bsearch would not find the first of equal keys */
        size_t middle = (first + end) / 2;
        if (scan->index[middle].key < key)
            first = middle + 1;
        else
            end = middle;
    }
    size_t next = first < count ? first + scan->index[first].answered++ : count;
    if (next == count || scan->index[next].key != key)
        return false;
    *request = scan->index[next].request;
    return true;
}

/* Fails if the line's fingerprint differs from `expected` in the parts from `first` to `last`. */
static bool check_parts(const answer_file *answers, const stored_answer *line, fingerprint expected,
                        fingerprint_part first, fingerprint_part last, ls_error *error) {
    const char *difference = find_difference(&line->fingerprint, &expected, first, last);
    return !difference ||
           ls_fail(error,
                   "cannot resume %s: the answer in its line %zu was computed with %s; go back to "
                   "that setup, or name another --output",
                   answers->path, line->number, difference);
}

/* Tells whether a choice came to its own end within `max_tokens`, and so was not cut short. */
static bool has_stopped_within(const json_t *choice, int max_tokens) {
    ls_span reason = ls_string_span(json_object_get(choice, "finish_reason"));
    return !ls_spans_equal(reason, ls_span_of("length")) &&
           json_array_size(json_object_get(choice, "token_ids")) <= (size_t)max_tokens;
}

/* Tells whether all choices of an answer came to their own ends within both limits. */
static bool is_within_both_limits(const json_t *answer, int old_max_tokens, int max_tokens) {
    /* A Batch line's answer has no token ids, so the total of its choices has to be within them. */
    const json_t *body = json_object_get(json_object_get(answer, "response"), "body");
    if (body) {
        const json_t *usage = json_object_get(body, "usage");
        json_int_t tokens = json_integer_value(json_object_get(usage, "completion_tokens")) +
                            json_integer_value(json_object_get(usage, "output_tokens"));
        return tokens < old_max_tokens && tokens <= max_tokens;
    }
    /* The first choice is the answer itself, and only several choices have a list. */
    bool is_within = has_stopped_within(answer, max_tokens);
    const json_t *choices = json_object_get(answer, "choices");
    for (size_t i = 0; is_within && i < json_array_size(choices); i++)
        is_within = has_stopped_within(json_array_get(choices, i), max_tokens);
    return is_within;
}

/* Fails if the answer was computed with another max_tokens, unless that cannot have changed it. In
 * a beam search it always can, since a longer beam may have a better score. */
static bool check_max_tokens(const answer_file *answers, const stored_answer *line,
                             const json_t *answer, const parsed_request *request, ls_error *error) {
    int max_tokens = request->prompts[0].max_tokens;
    uint32_t old_max_tokens = line->fingerprint.parts[PART_MAX_TOKENS];
    bool is_unaffected = request->settings.beam_width <= 1 &&
                         is_within_both_limits(answer, (int)old_max_tokens, max_tokens);
    return old_max_tokens == (uint32_t)max_tokens || is_unaffected ||
           ls_fail(error,
                   "cannot resume %s: the answer in its line %zu could change, because its default "
                   "max_tokens was %u and is now %d (--max-output-tokens, --max-context and the "
                   "size of the KV cache limit it); delete such answers to have them computed "
                   "again, go back to the old limit, or name another --output",
                   answers->path, line->number, old_max_tokens, max_tokens);
}

/* Checks the parts of a fingerprint that depend on its request, which has to be read for that. */
static bool check_request_parts(file_scan *scan, const stored_answer *line, const json_t *answer,
                                size_t index, ls_error *error) {
    const answer_file *answers = scan->answers;
    line_request request;
    const parsed_request *parsed = &request.call.parsed;
    bool ok = read_line_request(scan->reader, index, &request);
    if (ok)
        ok = check_parts(answers, line, make_fingerprint(&answers->job, request.line, parsed),
                         PART_TEMPLATE, PART_TEMPLATE, error) &&
             (count_prompts(&request) == 0 ||
              check_max_tokens(answers, line, answer, parsed, error));
    else
        ls_error_set(error,
                     "cannot resume %s: its line %zu answers a request that now fails (%s); go "
                     "back to the earlier setup, or name another --output",
                     answers->path, line->number, request.call.error.message);
    free_line_request(&request);
    return ok;
}

/* Records a good answer for its request. Fails unless this job would compute the same answer. */
static bool keep_answer(file_scan *scan, const stored_answer *line, const json_t *answer,
                        ls_error *error) {
    answer_file *answers = scan->answers;
    bool has_parts = line->fingerprint.has_parts;
    size_t request = 0;
    if (!check_parts(answers, line, make_fingerprint(&answers->job, (input_line){0}, NULL),
                     PART_CONFIGS, PART_OPTIONS, error))
        return false;
    if (!take_request(scan, line->fingerprint.key, &request))
        return ls_fail(
            error,
            "cannot resume %s: its line %zu answers a request that is not in the "
            "input%s; delete that one line, restore what has changed, or name another --output",
            answers->path, line->number,
            has_parts ? "" : ", or comes from another model or other options");
    if (has_parts && !check_request_parts(scan, line, answer, request, error))
        return false;
    answers->stored[request] = *line;
    answers->needs_sorting |= scan->has_passed_error || request != answers->kept;
    answers->kept++;
    answers->reached = LS_MAX(answers->reached, request + 1);
    return true;
}

/* Tells whether a last line that lacks its newline is the start of an answer. */
static bool is_start_of_answer(ls_span text) {
    ls_span opening = ls_span_of("{\"fingerprint\": \"");
    return ls_begins_with(text, opening) || ls_begins_with(opening, text);
}

/* Keeps a good answer, and skips an error, an incomplete answer or a blank line. Fails on any other
 * line. */
static bool scan_line(file_scan *scan, const char *text, stored_answer line, ls_error *error) {
    bool is_complete = text[line.bytes - 1] == '\n';
    bool is_blank = strspn(text, " \t\r\n") == line.bytes;
    if (is_blank || (!is_complete && is_start_of_answer((ls_span){text, line.bytes})))
        return true;
    json_t *answer = is_complete ? json_loadb(text, line.bytes, JSON_ALLOW_NUL, NULL) : NULL;
    ls_span fingerprint_text = ls_string_span(json_object_get(answer, "fingerprint"));
    bool ok = true;
    if (!parse_fingerprint(fingerprint_text.text, &line.fingerprint))
        ok = ls_fail(error,
                     "cannot resume %s: its line %zu is not an answer that --output has "
                     "written; name another --output",
                     scan->answers->path, line.number);
    else if (is_error_answer(answer))
        scan->has_passed_error = true;
    else
        ok = keep_answer(scan, &line, answer, error);
    json_decref(answer);
    return ok;
}

bool read_stored_answers(answer_file *answers, const line_reader *reader, ls_error *error) {
    const input *requests = reader->file;
    file_scan scan = {answers, requests, reader, index_requests(&answers->job, requests), false};
    answers->stored = ls_alloc(requests->count, sizeof *answers->stored);
    stored_answer line = {0};
    char *text = NULL;
    size_t capacity = 0;
    bool ok = true;
    rewind(answers->file);
    for (ssize_t bytes; ok && (bytes = getline(&text, &capacity, answers->file)) > 0;) {
        line.bytes = bytes;
        line.number++;
        ok = scan_line(&scan, text, line, error);
        line.offset += bytes;
    }
    if (ok && !feof(answers->file))
        ok = ls_fail(error, "cannot read %s: %s", answers->path, strerror(errno));
    answers->gaps = answers->reached - answers->kept;
    free(text);
    free(scan.index);
    return ok;
}

bool check_stored_weights(const answer_file *answers, ls_error *error) {
    fingerprint expected = make_fingerprint(&answers->job, (input_line){0}, NULL);
    for (size_t i = 0; i < answers->reached; i++)
        if (!check_parts(answers, &answers->stored[i], expected, PART_WEIGHTS, PART_WEIGHTS, error))
            return false;
    return true;
}
