/* Sets of numbers as regular languages of decimals, such as 12, -0.5 and 3.000. These have no
 * exponent and no negative zero, and all arithmetic on them is exact. */
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/grammar/schema/compiler.h"

enum {
    USUAL_DIGITS = 20,  /* on each side of the point; enough for 64-bit integers and for doubles */
    MOST_DIGITS = 350,  /* enough for any double without an exponent */
    MAX_MODULUS = 2000, /* multipleOf needs a state for each remainder */
};

/* The digits have no leading zeros before the point, but for a lone 0, and no trailing zeros after
 * it. */
typedef struct {
    bool negative;
    int whole_count, count; /* of the digits before the point, and of all */
    char digits[2 * MOST_DIGITS];
} decimal;

static decimal decimal_of_integer(json_int_t value) {
    decimal number = {.negative = value < 0};
    unsigned long long magnitude = (unsigned long long)value;
    number.whole_count = number.count =
        snprintf(number.digits, sizeof number.digits, "%llu", value < 0 ? -magnitude : magnitude);
    return number;
}

/* Returns the shortest decimal that reads back as the same double, which is the one that the
 * schema's author wrote. */
static decimal decimal_of_real(double value) {
    char text[40], significand[DBL_DECIMAL_DIG] = {0};
    int precision = -1, count = 0;
    do
        snprintf(text, sizeof text, "%.*e", ++precision, fabs(value));
    while (strtod(text, NULL) != fabs(value));
    const char *at = text;
    for (; *at != 'e'; at++)
        if (*at >= '0' && *at <= '9')
            significand[count++] = *at;
    int exponent = (int)strtol(at + 1, NULL, 10), leading_zeros = LS_MAX(-exponent, 0);
    decimal number = {.negative = value < 0, .whole_count = LS_MAX(exponent, 0) + 1};
    number.count = LS_MAX(number.whole_count, leading_zeros + count);
    memset(number.digits, '0', (size_t)number.count);
    memcpy(number.digits + leading_zeros, significand, (size_t)count);
    return number;
}

static decimal decimal_of(const json_t *number) {
    return json_is_integer(number) ? decimal_of_integer(json_integer_value(number))
                                   : decimal_of_real(json_real_value(number));
}

static ls_rule digit_between(ls_grammar_builder *builder, int lowest, int highest) {
    return ls_rule_characters(builder, &(ls_code_range){'0' + lowest, '0' + highest},
                              lowest <= highest);
}

static ls_rule digits(ls_grammar_builder *builder, int least, int most) {
    return ls_rule_repeat(builder, digit_between(builder, 0, 9), least, most);
}

static ls_rule zeros(ls_grammar_builder *builder, int least, int most) {
    return ls_rule_repeat(builder, ls_rule_string(builder, "0"), least, most);
}

static ls_rule after_point(ls_grammar_builder *builder, ls_rule fraction) {
    return LS_SEQUENCE(builder, ls_rule_string(builder, "."), fraction);
}

static ls_rule any_fraction(ls_grammar_builder *builder, int most_digits) {
    return ls_rule_optional(builder, after_point(builder, digits(builder, 1, most_digits)));
}

static ls_rule zero_fraction(ls_grammar_builder *builder) {
    return ls_rule_optional(builder, after_point(builder, zeros(builder, 1, LS_UNBOUNDED)));
}

static ls_rule nonzero_digits(ls_grammar_builder *builder) {
    return LS_SEQUENCE(builder, zeros(builder, 0, LS_UNBOUNDED), digit_between(builder, 1, 9),
                       digits(builder, 0, LS_UNBOUNDED));
}

static ls_rule minus(ls_grammar_builder *builder, ls_rule magnitude) {
    return LS_SEQUENCE(builder, ls_rule_string(builder, "-"), magnitude);
}

static ls_rule either_sign(ls_grammar_builder *builder, ls_rule magnitude) {
    return LS_CHOICE(builder, magnitude, minus(builder, magnitude));
}

/* Matches 0, or at most this many digits that do not begin with 0. */
static ls_rule whole_part(ls_grammar_builder *builder, int most_digits) {
    int more = most_digits == LS_UNBOUNDED ? LS_UNBOUNDED : most_digits - 1;
    return LS_CHOICE(builder, ls_rule_string(builder, "0"),
                     LS_SEQUENCE(builder, digit_between(builder, 1, 9), digits(builder, 0, more)));
}

static ls_rule without_negative_zero(ls_grammar_builder *builder, ls_rule fraction) {
    ls_rule magnitude = LS_SEQUENCE(builder, whole_part(builder, LS_UNBOUNDED), fraction);
    ls_rule zero = LS_SEQUENCE(builder, ls_rule_string(builder, "0"), zero_fraction(builder));
    return LS_CHOICE(builder, magnitude,
                     minus(builder, ls_rule_difference(builder, magnitude, zero)));
}

ls_rule ls_all_numbers(ls_grammar_builder *builder) {
    return without_negative_zero(builder, any_fraction(builder, LS_UNBOUNDED));
}

ls_rule ls_all_integers(ls_grammar_builder *builder) {
    return without_negative_zero(builder, zero_fraction(builder));
}

ls_rule ls_number_equal_to(ls_schema_compiler *compiler, const json_t *number) {
    ls_grammar_builder *builder = compiler->builder;
    decimal value = decimal_of(number);
    ls_span all = {value.digits, (size_t)value.count};
    ls_span whole = ls_slice(all, 0, (size_t)value.whole_count);
    ls_span fraction = ls_slice(all, whole.bytes, all.bytes);
    compiler->constant_digits = LS_MAX(compiler->constant_digits, value.count);
    ls_rule end = fraction.bytes
                      ? after_point(builder, LS_SEQUENCE(builder, ls_rule_text(builder, fraction),
                                                         zeros(builder, 0, LS_UNBOUNDED)))
                      : zero_fraction(builder);
    ls_rule magnitude = LS_SEQUENCE(builder, ls_rule_text(builder, whole), end);
    return value.negative ? minus(builder, magnitude) : magnitude;
}

/* Matches the unsigned decimals that are at least the bound's magnitude, or above it. Such a number
 * has more digits before its point, or as many and a higher one where the two first differ. */
static ls_rule magnitudes_from(ls_grammar_builder *builder, const decimal *bound, bool exclusive) {
    ls_rule fraction = any_fraction(builder, LS_UNBOUNDED);
    ls_rule rest = exclusive ? nonzero_digits(builder) : digits(builder, 0, LS_UNBOUNDED);
    for (int i = bound->count - 1; i >= 0; i--) {
        if (i == bound->whole_count - 1) {
            bool may_end = !exclusive && bound->count == bound->whole_count;
            rest = may_end ? fraction : after_point(builder, rest);
        }
        int digit = bound->digits[i] - '0', whole_left = bound->whole_count - 1 - i;
        ls_rule anything =
            whole_left < 0
                ? digits(builder, 0, LS_UNBOUNDED)
                : LS_SEQUENCE(builder, digits(builder, whole_left, whole_left), fraction);
        rest = LS_CHOICE(builder, LS_SEQUENCE(builder, digit_between(builder, digit, digit), rest),
                         LS_SEQUENCE(builder, digit_between(builder, digit + 1, 9), anything));
    }
    return LS_CHOICE(
        builder, rest,
        LS_SEQUENCE(builder, digits(builder, bound->whole_count + 1, LS_UNBOUNDED), fraction));
}

ls_rule ls_numbers_within(ls_schema_compiler *compiler, const json_t *bound, bool is_maximum,
                          bool exclusive) {
    ls_grammar_builder *builder = compiler->builder;
    decimal limit = decimal_of(bound);
    /* A bound such as 2^64 - 1 was rounded when it was read, so the next double takes its place. */
    double value = json_real_value(bound);
    if (fabs(value) > 0x1p53 && strpbrk(limit.digits + DBL_DIG, "123456789"))
        limit = decimal_of_real(nextafter(value, is_maximum ? -DBL_MAX : DBL_MAX));
    compiler->excludes_numbers |= exclusive && json_number_value(bound) != 0;
    /* A maximum leaves what a minimum at the same place refuses. */
    exclusive ^= is_maximum;
    ls_rule magnitudes =
        LS_SEQUENCE(builder, digits(builder, 1, LS_UNBOUNDED), any_fraction(builder, LS_UNBOUNDED));
    ls_rule above = magnitudes_from(builder, &limit, exclusive ^ limit.negative);
    if (limit.negative)
        above = LS_CHOICE(builder, magnitudes,
                          minus(builder, ls_rule_difference(builder, magnitudes, above)));
    return is_maximum ? ls_rule_difference(builder, either_sign(builder, magnitudes), above)
                      : above;
}

/* Matches a digit, and then the rule of the remainder that it leads to. */
static ls_rule next_digit(ls_grammar_builder *builder, int remainder, int modulus,
                          const ls_rule *rules) {
    ls_rule choices[10];
    for (int digit = 0; digit < 10; digit++)
        choices[digit] = LS_SEQUENCE(builder, digit_between(builder, digit, digit),
                                     rules[(10 * remainder + digit) % modulus]);
    return ls_rule_choice(builder, choices, 10);
}

/* Returns, for each remainder of the digits before the point, the fractions with which the number
 * times 10^places is a multiple of the modulus. */
static ls_rule *fractions_by_remainder(ls_schema_compiler *compiler, int modulus, int places) {
    ls_grammar_builder *builder = compiler->builder;
    ls_rule *rules = ls_schema_alloc(compiler, (size_t)modulus, sizeof *rules);
    rules[0] = zeros(builder, 0, LS_UNBOUNDED);
    int scale = 1; /* what the places that are left multiply a remainder by */
    for (int place = places; place > 0 && ls_schema_spend(compiler, 1); place--) {
        scale = scale * 10 % modulus;
        ls_rule *earlier = ls_schema_alloc(compiler, (size_t)modulus, sizeof *earlier);
        for (int r = 0; r < modulus; r++)
            earlier[r] = LS_CHOICE(builder, r * scale % modulus ? LS_RULE_NOTHING : LS_RULE_EMPTY,
                                   next_digit(builder, r, modulus, rules));
        rules = earlier;
    }
    for (int r = 0; r < modulus; r++)
        rules[r] = LS_CHOICE(builder, r * scale % modulus ? LS_RULE_NOTHING : LS_RULE_EMPTY,
                             after_point(builder, rules[r]));
    return rules;
}

ls_rule ls_multiples_of(ls_schema_compiler *compiler, const json_t *number) {
    ls_grammar_builder *builder = compiler->builder;
    /* The step is modulus * 10^trailing_zeros / 10^places. */
    decimal step = decimal_of(number);
    int places = step.count - step.whole_count, trailing_zeros = 0, modulus = 0;
    while (step.digits[step.count - 1 - trailing_zeros] == '0')
        trailing_zeros++;
    for (int i = 0; i < step.count - trailing_zeros && modulus <= MAX_MODULUS; i++)
        modulus = 10 * modulus + step.digits[i] - '0';
    if (modulus < 1 || modulus > MAX_MODULUS) {
        ls_schema_fail(compiler, compiler->keyword,
                       "cannot be enforced unless its significant digits come to at most %d",
                       MAX_MODULUS);
        return LS_RULE_NOTHING;
    }
    ls_rule *ends = fractions_by_remainder(compiler, modulus, places), magnitudes;
    ends[0] = LS_SEQUENCE(builder, zeros(builder, trailing_zeros, trailing_zeros), ends[0]);
    if (modulus == 1) {
        magnitudes = LS_SEQUENCE(builder, digits(builder, 1, LS_UNBOUNDED), ends[0]);
    } else {
        ls_rule *states = ls_schema_alloc(compiler, (size_t)modulus, sizeof *states);
        for (int r = 0; r < modulus; r++) {
            states[r] = ls_rule_declare(builder);
            ends[r] = LS_CHOICE(builder, states[r], ends[r]);
        }
        for (int r = 0; r < modulus; r++)
            ls_rule_define(builder, states[r], next_digit(builder, r, modulus, ends));
        magnitudes = states[0];
    }
    ls_rule zero = LS_SEQUENCE(builder, ls_rule_string(builder, "0"), zero_fraction(builder));
    return LS_CHOICE(builder, zero, either_sign(builder, magnitudes));
}

/* Matches the decimals with at most this many digits on each side of the point. */
static ls_rule decimals(ls_grammar_builder *builder, int most_digits, bool with_fractions) {
    return LS_SEQUENCE(builder, either_sign(builder, whole_part(builder, most_digits)),
                       with_fractions ? any_fraction(builder, most_digits) : LS_RULE_EMPTY);
}

/* Of the decimals, matches the integers and those with at most this many significant digits. */
static ls_rule with_significant_digits(ls_grammar_builder *builder, int most) {
    static const ls_code_range digit_or_point[] = {{'.', '.'}, {'0', '9'}};
    ls_rule from_one = LS_SEQUENCE(
        builder, digit_between(builder, 1, 9),
        ls_rule_repeat(builder, ls_rule_characters(builder, digit_or_point, 2), 0, most));
    ls_rule below_one = LS_SEQUENCE(builder, ls_rule_string(builder, "0."),
                                    zeros(builder, 0, LS_UNBOUNDED), digits(builder, 0, most));
    return either_sign(builder,
                       LS_CHOICE(builder, digits(builder, 1, LS_UNBOUNDED), from_one, below_one));
}

ls_rule ls_write_numbers(ls_schema_compiler *compiler, ls_rule numbers) {
    ls_grammar_builder *builder = compiler->builder;
    if (numbers == LS_RULE_NOTHING)
        return numbers;
    if (numbers == compiler->integers)
        return decimals(builder, USUAL_DIGITS, false);
    if (numbers == compiler->all_values->scalars[LS_NUMBERS]) {
        static const ls_code_range letters[] = {{'E', 'E'}, {'e', 'e'}};
        static const ls_code_range signs[] = {{'+', '+'}, {'-', '-'}};
        ls_rule exponent =
            LS_SEQUENCE(builder, ls_rule_characters(builder, letters, 2),
                        ls_rule_optional(builder, ls_rule_characters(builder, signs, 2)),
                        digits(builder, 1, 2));
        return LS_SEQUENCE(builder, decimals(builder, USUAL_DIGITS, true),
                           ls_rule_optional(builder, exponent));
    }
    bool has_fractions = ls_texts_except(compiler, numbers, compiler->integers) != LS_RULE_NOTHING;
    int most = LS_MAX(USUAL_DIGITS, compiler->constant_digits);
    ls_rule spellings = decimals(builder, most, has_fractions);
    /* Readers round to a double, so 0.99999999999999999 would not be below 1. With DBL_DIG digits,
     * no number rounds to another. */
    if (has_fractions && compiler->excludes_numbers)
        spellings = ls_rule_intersection(
            builder, spellings,
            with_significant_digits(builder, LS_MAX(DBL_DIG, compiler->constant_digits)));
    ls_rule written = ls_common_texts(compiler, numbers, spellings);
    if (written == LS_RULE_NOTHING)
        written = ls_common_texts(compiler, numbers, decimals(builder, MOST_DIGITS, has_fractions));
    return written;
}
