/* The incremental detokenizer, and its stop strings. */
#include <stdlib.h>

#include "base/numbers.h"
#include "base/span.h"
#include "tests/support/suite.h"
#include "tests/text/fixture.h"
#include "text/output/detokenizer.h"
#include "text/unicode.h"

static ls_tokenizer *tokenizer;
static ls_detokenizer_options options; /* for check_pieces */

#define IDS(...) (const int32_t[]){__VA_ARGS__}, LS_COUNT(((const int32_t[]){__VA_ARGS__}))
#define STOPS(...) (const char *[]){__VA_ARGS__}, LS_COUNT(((const char *[]){__VA_ARGS__}))
#define NO_STOPS NULL, 0

/* `expected` lists the text that each token releases and then the final text, separated by bars. A
 * # marks each text that reports a stop. */
static void check_pieces(const char *const *stops, int stop_count, const int32_t *ids, int count,
                         const char *expected) {
    ls_detokenizer *detokenizer = ls_detokenizer_create(tokenizer, stops, stop_count);
    ls_detokenizer_set_options(detokenizer, options);
    ls_buffer seen = {0};
    for (int i = 0; i <= count; i++) {
        ls_text_delta piece = i < count ? ls_detokenizer_push(detokenizer, ids[i])
                                        : ls_detokenizer_finish(detokenizer);
        ls_append(&seen, (ls_span){piece.text, piece.bytes});
        ls_append(&seen, ls_span_of(piece.stopped ? "#" : ""));
        ls_append(&seen, (ls_span){i < count ? "|" : "", 1});
    }
    CHECK(strcmp(seen.text, expected) == 0, "got %s, expected %s", seen.text, expected);
    free(seen.text);
    ls_detokenizer_destroy(detokenizer);
}

static void keeps_the_leading_space(void) {
    check_pieces(NO_STOPS, IDS(MARK_A, MARK, ADDED), " a| |x y|");
}

static void gives_whole_characters(void) {
    check_pieces(NO_STOPS, IDS(0xc3, 0xa9, 0xf0, 0x9f, BEGIN, 0x98, 0x80), "|é|||||😀|");
}

static void replaces_bad_bytes(void) {
    check_pieces(NO_STOPS, IDS(0x80, 0xe2, 0x82, A), "\ufffd|||\ufffda|");
    check_pieces(NO_STOPS, IDS(0xed, 0xa0, 0xc0), "|\ufffd\ufffd|\ufffd|");
    check_pieces(NO_STOPS, IDS(A, 0xf0, 0x9f), "a|||\ufffd");
}

static void skips_special_and_unknown_ids(void) {
    check_pieces(NO_STOPS, IDS(BEGIN, ID_COUNT, INT32_MAX, -1, A), "||||a|");
}

static void keeps_special_tags_of_a_reply(void) {
    ls_tokenizer *plain = tokenizer;
    json_t *file = fixture_file(), *added = json_object_get(file, "added_tokens");
    json_t *tag = json_copy(json_array_get(added, 0));
    json_object_set_new(tag, "content", json_string("</think>"));
    json_array_append_new(added, tag);
    ls_error error;
    tokenizer = load_file(file, &error);
    check_pieces(NO_STOPS, IDS(BEGIN, ID_COUNT, A), "|</think>|a|");
    ls_tokenizer_destroy(tokenizer);
    tokenizer = plain;
}

static void finds_a_stop_across_tokens(void) {
    check_pieces(STOPS("END"), IDS(A_E, 'N', D_B, A), "a||#|#|#");
    check_pieces(STOPS("END"), IDS(A_E, 'N'), "a||EN");
    check_pieces(STOPS("END"), IDS(A_E, 'N', A_E), "a||ENa|E");
    check_pieces(STOPS("aab"), IDS(AA, A, B), "|a|#|#");
    check_pieces(STOPS("éa"), IDS(0xc3, 0xa8, 0xc3, 0xa9, A), "|è|||#|#");
}

static void decodes_the_byte_level_alphabet(void) {
    ls_tokenizer *pieces = tokenizer;
    json_t *file = fixture_file();
    json_object_set_new(file, "decoder", parse("{'type': 'ByteLevel'}"));
    ls_error error;
    tokenizer = load_file(file, &error);
    check_pieces(NO_STOPS, IDS(SPELLED_SPACE_A, MARK_A, ADDED), " a|▁a|x y|");
    ls_tokenizer_destroy(tokenizer);
    tokenizer = pieces;

    for (int byte = 0; byte < 256; byte++) {
        ls_buffer spelling = {0}, back = {0};
        ls_byte_level_encode((ls_span){&(char){(char)byte}, 1}, &spelling);
        CHECK(ls_byte_level_decode(ls_contents(&spelling), &back) && back.bytes == 1 &&
                  (uint8_t)back.text[0] == byte,
              "byte %d does not come back", byte);
        free(spelling.text);
        free(back.text);
    }
}

static void fill_randomly(char *text, int bytes) {
    for (int i = 0; i < bytes; i++)
        text[i] = random_unit() < 0.7 ? 'a' : 'b';
    text[bytes] = '\0';
}

/* The text before the stop that ends first; of two that end together, the longer. */
static size_t bytes_before_stop(const char *text, const char *const *stops, int stop_count) {
    size_t begin = strlen(text), end = SIZE_MAX;
    for (int i = 0; i < stop_count; i++) {
        const char *found = strstr(text, stops[i]);
        size_t at = found ? (size_t)(found - text) : 0, to = at + strlen(stops[i]);
        if (found && (to < end || (to == end && at < begin))) {
            begin = at;
            end = to;
        }
    }
    return begin;
}

static void stops_alike_however_the_text_is_cut(void) {
    random_seed(2);
    for (int trial = 0; trial < 5000; trial++) {
        char text[32] = "", words[3][8];
        const char *stops[] = {words[0], words[1], words[2]};
        fill_randomly(text, random_between(0, 30));
        for (int i = 0; i < LS_COUNT(words); i++)
            fill_randomly(words[i], random_between(2, 7));
        ls_detokenizer *detokenizer = ls_detokenizer_create(tokenizer, stops, LS_COUNT(stops));
        ls_buffer seen = {0};
        ls_text_delta piece;
        for (const char *rest = text; *rest;) {
            int most = random_between(1, 6), bytes = LS_MIN((int)strspn(rest, "a"), most);
            bytes = bytes >= 4 ? 4 : bytes >= 2 ? 2 : 1;
            piece = ls_detokenizer_push(detokenizer, bytes == 4 ? AAAA : bytes == 2 ? AA : *rest);
            ls_append(&seen, (ls_span){piece.text, piece.bytes});
            rest += bytes;
        }
        piece = ls_detokenizer_finish(detokenizer);
        ls_append(&seen, (ls_span){piece.text, piece.bytes});
        size_t expected = bytes_before_stop(text, stops, LS_COUNT(stops));
        CHECK(seen.bytes == expected && ls_begins_with(ls_span_of(text), ls_contents(&seen)) &&
                  piece.stopped == (expected < strlen(text)),
              "%s with stops %s %s %s gave %zu bytes", text, words[0], words[1], words[2],
              seen.bytes);
        free(seen.text);
        ls_detokenizer_destroy(detokenizer);
    }
}

/* The stop almost matches all the time. Quadratic work would run into the test's time limit. */
static void holds_back_a_long_stop(void) {
    enum { STOP_BYTES = 1 << 20, TOKENS = 1 << 20 };
    char *stop = ls_alloc(STOP_BYTES + 1, 1);
    memset(stop, 'a', STOP_BYTES - 1);
    stop[STOP_BYTES - 1] = 'b';
    ls_detokenizer *detokenizer = ls_detokenizer_create(tokenizer, STOPS(stop));
    free(stop);
    size_t given_bytes = 0;
    for (int i = 0; i < TOKENS; i++)
        given_bytes += ls_detokenizer_push(detokenizer, AAAA).bytes;
    CU_ASSERT_EQUAL(given_bytes, 4 * TOKENS - (STOP_BYTES - 1));
    ls_text_delta last = ls_detokenizer_push(detokenizer, B);
    CU_ASSERT(last.stopped && last.bytes == 0);
    ls_detokenizer_destroy(detokenizer);
}

static void follows_its_options(void) {
    options = (ls_detokenizer_options){.keeps_special_tokens = true};
    check_pieces(STOPS("s>b"), IDS(BEGIN, A, BEGIN, B), "<|s>a|<|#|#");
    options = (ls_detokenizer_options){.keeps_stop_string = true};
    check_pieces(STOPS("baa"), IDS(A, B, AAAA, B), "a|b|aa#|#|#");
    /* The match that counts overlaps one that does not. */
    options = (ls_detokenizer_options){.min_tokens = 3};
    check_pieces(STOPS("aba"), IDS(A, B, A, B, A), "|||ab|#|#");
    options = (ls_detokenizer_options){0};
}

static void tells_which_stop_matched(void) {
    ls_detokenizer *detokenizer = ls_detokenizer_create(tokenizer, STOPS("b", "ab", "aab"));
    ls_detokenizer_push(detokenizer, A);
    CU_ASSERT_EQUAL(ls_detokenizer_matched_stop(detokenizer), -1);
    ls_detokenizer_push(detokenizer, B);
    CU_ASSERT_EQUAL(ls_detokenizer_matched_stop(detokenizer), 1);
    ls_detokenizer_destroy(detokenizer);
}

int main(void) {
    ls_error error;
    tokenizer = load_file(fixture_file(), &error);
    int status = RUN_SUITE(TEST(keeps_the_leading_space), TEST(gives_whole_characters),
                           TEST(replaces_bad_bytes), TEST(skips_special_and_unknown_ids),
                           TEST(keeps_special_tags_of_a_reply), TEST(finds_a_stop_across_tokens),
                           TEST(decodes_the_byte_level_alphabet), TEST(follows_its_options),
                           TEST(tells_which_stop_matched),
                           TEST(stops_alike_however_the_text_is_cut), TEST(holds_back_a_long_stop));
    ls_tokenizer_destroy(tokenizer);
    return status;
}
