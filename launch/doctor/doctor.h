/* What the files of `doctor` share. Each rank tests itself and writes a record (doctor.c,
 * measurements.c). Rank 0 turns all records into a report (findings.c) and prints it (print.c).
 * Records and report are JSON throughout, in the form that docs/doctor.md describes. */
#ifndef LOCKSTEP_LAUNCH_DOCTOR_DOCTOR_H
#define LOCKSTEP_LAUNCH_DOCTOR_DOCTOR_H

#include <jansson.h>

#include "parallel/placement/placement.h"

enum { LATENCY_BYTES = 16 << 10, BANDWIDTH_BYTES = 16 << 20 }; /* of the timed all-reduces */

/* measurements.c. The functions that take a `record` add their results to it. If the device runs
 * out of memory, they end the job. */

/* Whether the name of any kernel check starts with `prefix`. */
bool any_kernel_check_matches(const char *prefix);
/* Runs the kernel checks whose names start with `prefix`. Returns whether the device still works.
 */
bool test_kernels(ls_group *group, const ls_placement *placement, const char *prefix,
                  json_t *record);
/* Every rank must call these two. The first checks the collectives' results, and the second times
 * memory reads and all-reduces. */
void test_collectives(ls_group *group, const ls_placement *placement, json_t *record);
void measure_speeds(ls_group *group, const ls_placement *placement, json_t *record);

/* findings.c. Builds the whole report from the array of all ranks' records. */
json_t *build_doctor_report(json_t *records);

/* print.c */
void print_doctor_report(const json_t *report);

/* These return a field of an object, or "" and 0 if it has no such field. */
static inline const char *string_field(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static inline double number_field(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

/* Makes a JSON string. If the text is not valid UTF-8, its non-ASCII bytes become question marks.
 */
json_t *lenient_json_string(const char *text);

#endif
