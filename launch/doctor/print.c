/* The doctor's report for a person. */
#include <stdio.h>

#include "base/host.h"
#include "launch/doctor/examination.h"

static void print_versions(const json_t *leader) {
    puts("Versions on rank 0");
    const char *name = NULL;
    json_t *version = NULL;
    json_object_foreach (json_object_get(leader, "versions"), name, version) {
        printf("  %-20s%s\n", name, json_string_value(version));
    }
}

static const char *or_dash(const char *text) {
    return *text ? text : "-";
}

/* Leaves out a column that is empty for every rank. */
static void print_map(const json_t *ranks) {
    static const char *const columns[][2] = {
        {"host", "Host"},   {"device", "Device"},        {"gpu", "GPU"},
        {"cores", "Cores"}, {"numa_nodes", "NUMA node"}, {"network_card", "Network card"},
    };
    int widths[LS_COUNT(columns)] = {0};
    size_t i = 0;
    const json_t *rank = NULL;
    printf("\nRank");
    for (int column = 0; column < LS_COUNT(columns); column++) {
        json_array_foreach (ranks, i, rank) {
            widths[column] = LS_MAX(widths[column], (int)strlen(text_at(rank, columns[column][0])));
        }
        if (widths[column] > 0) {
            widths[column] = LS_MAX(widths[column], (int)strlen(columns[column][1]));
            printf("  %-*s", widths[column], columns[column][1]);
        }
    }
    puts("  Memory GB/s");
    json_array_foreach (ranks, i, rank) {
        printf("%4zu", i);
        for (int column = 0; column < LS_COUNT(columns); column++)
            if (widths[column] > 0)
                printf("  %-*s", widths[column], or_dash(text_at(rank, columns[column][0])));
        double bytes_per_s = number_at(rank, "memory_bytes_per_s");
        bytes_per_s > 0 ? printf("  %11.1f\n", bytes_per_s / 1e9) : printf("  %11s\n", "-");
    }
}

static void print_lists(const json_t *ranks, const char *key, const char *title) {
    size_t i = 0, j = 0;
    const json_t *rank = NULL, *item = NULL;
    json_array_foreach (ranks, i, rank) {
        if (json_array_size(json_object_get(rank, key)) == 0)
            continue;
        if (title)
            printf("\n%s\n", title);
        title = NULL;
        printf("%4zu", i);
        json_array_foreach (json_object_get(rank, key), j, item) {
            printf("  %6s", json_string_value(item));
        }
        putchar('\n');
    }
}

static void print_tally(const json_t *ranks, const char *key, const char *title) {
    const json_t *leaders = json_object_get(json_array_get(ranks, 0), key), *each = NULL;
    if (!leaders)
        return;
    size_t i = 0, passed = 0;
    json_array_foreach (ranks, i, each) {
        passed += json_array_size(json_object_get(json_object_get(each, key), "failures")) == 0;
    }
    printf("%-13s%.0f cases, right on %zu of %zu ranks\n", title, number_at(leaders, "cases"),
           passed, json_array_size(ranks));
    if (number_at(leaders, "checks_left_out") > 0)
        printf("%13sleft out: %.0f checks\n", "", number_at(leaders, "checks_left_out"));
    json_array_foreach (json_object_get(leaders, "skipped"), i, each) {
        printf("%13sleft out: %s\n", "", json_string_value(each));
    }
}

static void print_finding(const json_t *finding, const json_t *ranks) {
    const json_t *concerned = json_object_get(finding, "ranks"), *each = NULL;
    size_t i = 0, count = json_array_size(concerned);
    printf("\n%s on", strcmp(text_at(finding, "severity"), "failure") == 0 ? "FAILURE" : "Warning");
    if (count > 1 && count == json_array_size(ranks))
        printf(" all ranks");
    else
        json_array_foreach (concerned, i, each) {
            size_t rank = (size_t)json_integer_value(each);
            printf("%s rank %zu (%s)", i ? "," : "", rank,
                   text_at(json_array_get(ranks, rank), "host"));
        }
    printf("\n  %s.\n  Fix: %s\n", text_at(finding, "text"), text_at(finding, "fix"));
}

void print_doctors_report(const json_t *report) {
    const json_t *ranks = json_object_get(report, "ranks"), *leader = json_array_get(ranks, 0);
    print_versions(leader);
    print_map(ranks);
    print_lists(ranks, "peer_access", "Rank  Peer access to the GPU of each rank of its node");
    print_lists(ranks, "nccl_transports", "Rank  NCCL's connections");
    putchar('\n');
    if (*text_at(leader, "cpu_because"))
        printf("%-13s%s\n", "No GPU", text_at(leader, "cpu_because"));
    print_tally(ranks, "kernels", "Kernels");
    print_tally(ranks, "collectives", "Collectives");
    if (number_at(leader, "all_reduce_latency_s") > 0)
        printf("%-13s%.1f us for %s, %.1f GB/s for %s\n", "All-reduce",
               1e6 * number_at(leader, "all_reduce_latency_s"), ls_size(LATENCY_BYTES).text,
               number_at(leader, "all_reduce_bytes_per_s") / 1e9, ls_size(BANDWIDTH_BYTES).text);
    size_t i = 0;
    const json_t *finding = NULL;
    json_array_foreach (json_object_get(report, "findings"), i, finding) {
        print_finding(finding, ranks);
    }
    printf("\nVerdict: %s\n", text_at(report, "verdict"));
}
