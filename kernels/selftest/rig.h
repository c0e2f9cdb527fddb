/* What the checks of the operations share: the device under test, arrays that last for one case,
 * and comparisons. Device memory is touched only through the table of kernels. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_RIG_H
#define LOCKSTEP_KERNELS_SELFTEST_RIG_H

#include "kernels/selftest/random.h"
#include "kernels/selftest/selftest.h"

extern ls_device *device;
extern bool frugal;
#define RUN(operation, ...) device->kernels->operation(device, __VA_ARGS__)

/* A case seeds the random numbers from its name, reports its first failure under that name, and
 * releases all its arrays when it ends. */
void begin_case(const char *format, ...) __attribute__((format(printf, 1, 2)));
void end_case(void);
void skip_case(const char *reason); /* in the place of both */

/* The device's own figure. Fails the case if the planned one is less. */
size_t checked_workspace_bytes(const ls_limits *limits);

/* Gives the device a poisoned workspace of exactly the size that these limits ask for. */
void use_limits(ls_limits limits);

/* Waits for the device, and fails the case if it has an error to report. */
void finish(void);

/* Begins a graph, unless the back end has none. A graph that cannot be made fails the case. */
bool begin_recording(void);
ls_graph *end_recording(void);

/* Every array is an allocation of its own, so that a sanitizer sees where it ends. Poison is all
 * ones, which is NaN in fp32 and in bf16. Copies are complete on return. */
enum { POISON = 0xff };
void *host_array(size_t count, size_t size); /* zeroed */
void *host_poison(size_t count, size_t size);
void *staging_array(size_t count, size_t size);
void *poisoned(size_t count, size_t size);
void *uploaded(const void *host, size_t count, size_t size);
void *uploaded_if_any(const void *host, size_t count, size_t size); /* NULL stays NULL */
void *downloaded(const void *memory, size_t count, size_t size);
void overwrite(void *memory, const void *host, size_t count, size_t size);
bool is_poison(const void *host, size_t count, size_t size);

/* Host arrays of numbers that are uniform in (-bound, bound). */
float random_float(double bound);
float *random_floats(size_t count, double bound);
ls_bf16 *random_bf16s(size_t count, double bound);
uint32_t *random_words(size_t count);
int32_t *random_permutation(int count);

/* The most that one rounding to bf16 changes a number, relative to it. */
#define BF16_ROUNDING 0x1p-8
/* Covers a sum or a chain of functions in fp32, relative to the magnitudes that enter it. Tensor
 * cores truncate their sums, so it is some 16 times a single rounding. */
#define FP32_SLACK 0x1p-19

/* A rounding error is spread evenly, so this many times its bound is seven standard deviations. */
#define SEVEN_DEVIATIONS 4

static inline float exact_in_bf16(double number) {
    return ls_from_bf16(ls_to_bf16((float)number));
}

typedef struct {
    double value, error;
} bounded;

const bounded *exact_numbers(const ls_bf16 *numbers, int count);

/* A sum in double precision, with what it takes to bound the error of one in less. */
typedef struct {
    double value;
    double magnitudes; /* of the terms */
    double squares;
} exact_sum;

static inline void add_term(exact_sum *sum, double term) {
    sum->value += term;
    sum->magnitudes += fabs(term);
    sum->squares += term * term;
}

/* How far the sum moves when each term has a factor rounded to bf16. The worst case would hide a
 * term that is missing from a long sum, so it is capped at about seven standard deviations. */
static inline double rounded_terms_error(const exact_sum *sum) {
    return BF16_ROUNDING * fmin(sum->magnitudes, SEVEN_DEVIATIONS * sqrt(sum->squares));
}

/* The tolerance of a result that is within `error` of `expected` and then rounded to bf16. */
static inline double narrowed_error(double expected, double error) {
    return error + BF16_ROUNDING * (fabs(expected) + error);
}

/* Each returns whether it holds. NaN is near nothing; an infinity is near itself. */
bool expect(bool condition, const char *format, ...) __attribute__((format(printf, 2, 3)));
bool expect_near(const char *array, int row, int column, double actual, double expected,
                 double tolerance);

#endif
