/* Tests the rules of `doctor` that compare ranks, on made-up records: one machine cannot trigger
 * them. */
#include <stdlib.h>
#include <string.h>

#include "launch/doctor/doctor.h"
#include "tests/support/suite.h"

/* Expects one warning that contains `words`, on the `ranks` given as a JSON array. With "[]" it
 * expects no finding. Frees `records`. */
static void expect_warning(json_t *records, const char *ranks, const char *words) {
    json_t *report = build_doctor_report(records), *expected = json_loads(ranks, 0, NULL);
    const json_t *findings = json_object_get(report, "findings");
    const json_t *first = json_array_get(findings, 0);
    bool warns = json_array_size(expected) > 0;
    CHECK(strcmp(string_field(report, "verdict"), warns ? "warnings" : "healthy") == 0, "%s",
          ranks);
    CHECK(json_array_size(findings) == warns, "%zu findings", json_array_size(findings));
    CHECK(!warns || json_equal(json_object_get(first, "ranks"), expected), "not on %s", ranks);
    CHECK(strstr(string_field(first, "text"), words), "no '%s' in: %s", words,
          string_field(first, "text"));
    json_decref(expected);
    json_decref(report);
    json_decref(records);
}

static json_t *with_speeds(const char *gb_per_s) {
    json_t *records = json_array();
    for (char *rest = NULL; *gb_per_s; gb_per_s = rest)
        json_array_append_new(
            records, json_pack("{sf}", "memory_bytes_per_s", 1e9 * strtod(gb_per_s, &rest)));
    return records;
}

static void a_rank_far_below_its_peers_is_named(void) {
    expect_warning(with_speeds("10"), "[]", "");
    expect_warning(with_speeds("100 80 90"), "[]", "");
    expect_warning(with_speeds("100 300 100 100"), "[]", "");
    expect_warning(with_speeds("60 100"), "[0]", "60 GB/s");
    expect_warning(with_speeds("100 50 100 50"), "[1, 3]", "50 GB/s");
}

static void other_versions_and_devices_are_named(void) {
    static const char form[] = "[{s{ss ss}} {s{ss ss}} {s{ss ss}}]";
    expect_warning(json_pack(form, "versions", "mpi", "4", "nccl", "2.28", "versions", "mpi", "4",
                             "nccl", "2.28", "versions", "mpi", "5", "nccl", "2.27"),
                   "[2]", "mpi is 5 here and 4 on rank 0; nccl is 2.27 here");
    expect_warning(json_pack("[{ss} {ss}]", "device", "H100", "device", "A100"), "[1]", "A100");
}

static void links_that_are_untested_are_named(void) {
    expect_warning(json_pack("[{s[ss]}]", "peer_access", "same", "hidden"), "[0]", "do not see");
    expect_warning(json_pack("[{s[]}]", "nccl_transports"), "[0]", "did not tell");
    expect_warning(json_pack("[{s[s] sb}]", "nccl_transports", "NET/Socket", "share_gpu", true),
                   "[0]", "--share-gpu");
}

int main(void) {
    return RUN_SUITE(TEST(a_rank_far_below_its_peers_is_named),
                     TEST(other_versions_and_devices_are_named),
                     TEST(links_that_are_untested_are_named));
}
