/* `doctor` in three parts: every rank examines itself, and rank 0 judges and prints the records.
 * They are JSON throughout, as docs/doctor.md describes them. */
#ifndef LOCKSTEP_LAUNCH_DOCTOR_EXAMINATION_H
#define LOCKSTEP_LAUNCH_DOCTOR_EXAMINATION_H

#include <jansson.h>

#include "parallel/placement/placement.h"

enum { LATENCY_BYTES = 16 << 10, BANDWIDTH_BYTES = 16 << 20 }; /* of the timed all-reduces */

/* trials.c: these add to the rank's record. A device that is out of memory ends the job. */

/* Whether some check's name starts so. */
bool names_kernel_checks(const char *prefix);
/* Returns whether the device still works. */
bool try_kernels(ls_group *group, const ls_placement *placement, const char *prefix,
                 json_t *record);
/* Both are collective. */
void try_collectives(ls_group *group, const ls_placement *placement, json_t *record);
void measure_speeds(ls_group *group, const ls_placement *placement, json_t *record);

/* findings.c: from the array of all ranks' records, the whole report. */
json_t *judge_ranks(json_t *records);

/* print.c */
void print_doctors_report(const json_t *report);

/* "" and 0 where the record has no such field. */
static inline const char *text_at(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static inline double number_at(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

/* Bytes that are not UTF-8 become question marks. */
json_t *text_value(const char *text);

#endif
