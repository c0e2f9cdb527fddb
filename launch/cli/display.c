/* Prints errors, the progress bar and the start-up summary. "\r\033[K" erases a terminal's current
 * line. A striped KV cache splits a KV head's tokens among the ranks that share the head (context
 * parallelism), instead of replicating them. */
#include "launch/cli/display.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/host.h"
#include "base/numbers.h"
#include "base/process.h"
#include "launch/cli/options.h"
#include "text/unicode.h"

/* The state of standard error, which the whole process shares. */
static struct {
    enum { UNKNOWN, TERMINAL, LOG } kind;
    bool bar_shown;
    double drawn_s, started_s; /* when the current bar was last and first drawn; 0 without one */
} stderr_state;

bool ends_at_terminal(int descriptor) {
    if (isatty(descriptor))
        return true;
    char *link = ls_format("/proc/%d/fd/%d", ls_launcher_pid(), descriptor), target[16] = "";
    bool launcher_has_terminal = readlink(link, target, sizeof target - 1) > 0 &&
                                 (strstr(target, "/dev/pts/") || strstr(target, "/dev/tty"));
    free(link);
    return launcher_has_terminal;
}

static bool is_terminal(void) {
    if (stderr_state.kind == UNKNOWN)
        stderr_state.kind = ends_at_terminal(STDERR_FILENO) ? TERMINAL : LOG;
    return stderr_state.kind == TERMINAL;
}

void hide_bar(void) {
    if (stderr_state.bar_shown)
        fputs("\r\033[K", stderr);
    stderr_state.bar_shown = false;
}

/* Returns the character itself, or a symbol for it if it is a control character. */
static int32_t visible_character(int32_t character) {
    enum { CONTROL_PICTURES = 0x2400, REPLACEMENT_CHARACTER = 0xfffd };
    if (character < ' ' && character != '\n' && character != '\t')
        return CONTROL_PICTURES + character;
    return character >= 0x7f && character < 0xa0 ? REPLACEMENT_CHARACTER : character;
}

void print_untrusted(FILE *file, ls_span text) {
    ls_buffer valid = {0}, shown = {0};
    ls_append_valid_utf8(&valid, text);
    for (size_t offset = 0; offset < valid.bytes;) {
        int32_t character = ls_next_character(ls_contents(&valid), &offset);
        if (character != '\r') /* it is mostly half of a line end */
            ls_append_character(&shown, visible_character(character));
    }
    fwrite(ls_contents(&shown).text, 1, shown.bytes, file);
    free(valid.text);
    free(shown.text);
}

static void show_message(const char *message) {
    hide_bar();
    char *line = ls_format("lockstep: %s\n", message);
    print_untrusted(stderr, ls_span_of(line)); /* it may quote a checkpoint's files */
    free(line);
}

void show_error(const ls_error *error) {
    show_message(error->message);
}

void show_bar(const char *label, double share, bool is_last, const char *format, ...) {
    double now_s = ls_seconds();
    if (stderr_state.started_s == 0)
        stderr_state.started_s = stderr_state.drawn_s = now_s;
    if (!is_last && now_s - stderr_state.drawn_s < (is_terminal() ? 0.1 : 5))
        return;
    stderr_state.drawn_s = now_s;

    char bar[] = "--------------------", detail[128];
    memset(bar, '#', (size_t)(LS_MIN(share, 1) * (double)strlen(bar)));
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(detail, sizeof detail, format, arguments);
    va_end(arguments);
    stderr_state.bar_shown = is_terminal() && !is_last;
    fprintf(stderr, "%s%-8s [%s] %3.0f%% %s%s", is_terminal() ? "\r\033[K" : "", label, bar,
            100 * share, detail, stderr_state.bar_shown ? "" : "\n");
    if (is_last)
        stderr_state.started_s = 0;
}

/* The progress callback for downloads and loading: `done` of the `total` bytes of `what`, or a
 * notice if `total` is 0. */
static void show_byte_progress(void *context, const char *what, uint64_t done, uint64_t total) {
    (void)context;
    if (total == 0) {
        show_message(what);
        return;
    }
    double seconds = stderr_state.started_s > 0 ? ls_seconds() - stderr_state.started_s : 0;
    show_bar("Loading", (double)done / (double)total, done == total, "%s, %s, %.1f s", what,
             ls_size(total).text, seconds);
}

ls_progress byte_progress(void) {
    return (ls_progress){show_byte_progress, NULL};
}

table *create_rank_table(table_column last_column) {
    const table_column columns[] = {
        {.heading = "rank"},
        {.heading = "query heads"},
        {.heading = "KV heads"},
        {.heading = "copies", .meaning = "how many ranks store the same part of the KV cache"},
        {.heading = "weights"},
        {.heading = "KV cache"},
        {.heading = "scratch", .meaning = "memory for activations and the kernels' workspace"},
        {.heading = "state",
         .meaning = "what each sequence's recurrent state takes of the KV cache, at any length",
         .hidden_if_empty = true},
        last_column,
    };
    return table_create(columns, LS_COUNT(columns), 2);
}

static void add_range_cell(table *ranks, int first, int count) {
    if (count == 1)
        table_add(ranks, "%d", first);
    else
        table_add(ranks, "%d-%d", first, first + count - 1);
}

void add_rank_row(table *ranks, int index, const ls_rank_summary *rank, const char *last_cell) {
    table_add(ranks, "%d", index);
    add_range_cell(ranks, rank->first_query_head, rank->query_heads);
    add_range_cell(ranks, rank->first_kv_head, rank->kv_heads);
    table_add(ranks, "%d", rank->copies);
    table_add(ranks, "%s", ls_size(rank->weight_bytes).text);
    table_add(ranks, "%s", ls_size(rank->cache_bytes).text);
    table_add(ranks, "%s", ls_size(rank->scratch_bytes).text);
    table_add(ranks, "%s", rank->state_bytes ? ls_size(rank->state_bytes).text : "");
    table_add(ranks, "%s", last_cell);
}

/* `picks` is the number of experts that each token is routed to, `window` the sliding window, and
 * `latent_width` the width of MLA's compressed KV. */
void print_shape(FILE *file, const char *model, const ls_summary *summary) {
    bool billions = summary->parameters >= 1000000000;
    int decimals_of_millions = summary->parameters < 10000000 ? 2 : 0;
    fprintf(file, "Model    %s\n         %s, %.*f%s parameters, %d layer%s, %d query", model,
            summary->family, billions ? 1 : decimals_of_millions,
            (double)summary->parameters / (billions ? 1e9 : 1e6), billions ? "B" : "M",
            summary->layers, summary->layers == 1 ? "" : "s", summary->query_heads);
    if (summary->latent_width)
        fprintf(file, " heads and a latent of %d", summary->latent_width);
    else
        fprintf(file, " and %d KV head%s of %d", summary->kv_heads,
                summary->kv_heads == 1 ? "" : "s", summary->head_width);
    if (summary->window)
        fprintf(file, ", window %d", summary->window);
    if (summary->linear_attention_layers)
        fprintf(file, ", Gated DeltaNet in %d layer%s", summary->linear_attention_layers,
                summary->linear_attention_layers == 1 ? "" : "s");
    if (summary->experts)
        fprintf(file, ", %d of %d experts", summary->picks, summary->experts);
    fprintf(file, ", %s weights\n", summary->weight_format);
}

/* Returns new text such as "NVIDIA H100, GPU 1, CPUs 16-31, NUMA 1 on node2". */
static char *describe_device(const ls_rank_summary *rank, bool with_numa, bool with_host) {
    char gpu[24] = "";
    if (rank->gpu >= 0)
        snprintf(gpu, sizeof gpu, ", GPU %d", rank->gpu);
    with_numa = with_numa && *rank->numa_nodes;
    return ls_format("%s%s%s%s%s%s%s%s", rank->device, gpu, *rank->cpus ? ", CPUs " : "",
                     rank->cpus, with_numa ? ", NUMA " : "", with_numa ? rank->numa_nodes : "",
                     with_host ? " on " : "", with_host ? rank->host : "");
}

/* Prints the table of ranks, replica by replica. It names hosts only if there are several, and NUMA
 * nodes only if some rank is not on node 0 alone. */
static void show_ranks(const ls_summary *summary) {
    const ls_rank_summary *ranks = summary->rank;
    int rank_count = summary->ranks * summary->replicas;
    bool several_hosts = false, several_numa_nodes = false;
    for (int i = 0; i < rank_count; i++) {
        several_hosts |= strcmp(ranks[i].host, ranks[0].host) != 0;
        several_numa_nodes |= strcmp(ranks[i].numa_nodes, "0") != 0;
    }
    table *rows = create_rank_table((table_column){.heading = "device"});
    for (int i = 0; i < rank_count; i++) {
        char *device = describe_device(&ranks[i], several_numa_nodes, several_hosts);
        char *cell = summary->replicas > 1 ? ls_format("replica %d, %s", i / summary->ranks, device)
                                           : ls_format("%s", device);
        add_rank_row(rows, ranks[i].job_rank, &ranks[i], cell);
        free(cell);
        free(device);
    }
    table_print(rows, stderr);
    table_print_legend(rows, stderr);
    table_destroy(rows);
}

void show_summary(const ls_settings *settings, const ls_summary *summary) {
    print_shape(stderr, settings->model, summary);
    if (summary->rounded_from)
        fprintf(stderr, "         %s weights, held as %s\n", summary->rounded_from,
                summary->weight_format);
    if (settings->dummy_weights)
        fputs("         dummy weights\n", stderr);
    fprintf(stderr, "Device   %s (%s)\n", summary->on_gpu ? "cuda" : "cpu", summary->device_reason);
    if (summary->deterministic)
        fputs("         deterministic: the same bits in any batch, and with --deterministic at any "
              "rank count\n",
              stderr);
    if (summary->all_reduce)
        fprintf(stderr, "         all-reduce by %s\n", summary->all_reduce);
    if (summary->rank->drafter_weight_bytes > 0)
        fprintf(stderr, "Drafter  %s, which is %s of rank 0's weights\n", summary->drafter,
                ls_size(summary->rank->drafter_weight_bytes).text);
    if (summary->replicas > 1)
        fprintf(stderr,
                "Replicas %d, of %d rank%s each; the cache and batch sizes are per replica\n",
                summary->replicas, summary->ranks, summary->ranks == 1 ? "" : "s");
    show_ranks(summary);

    /* team_ranks is the number of ranks that split one KV head's tokens. */
    fprintf(stderr, "Cache    %lld tokens in %s%s", (long long)summary->cache_tokens,
            cache_type_names[settings->kv_type], summary->team_ranks > 1 ? ", striped" : "");
    if (summary->offload_tokens > 0)
        fprintf(stderr, ", and %lld on the host", (long long)summary->offload_tokens);
    fprintf(stderr, "; context up to %d, batch up to %d\n", summary->max_context,
            summary->max_batch);
    if (settings->kv_layout == LS_LAYOUT_AUTO && summary->kv_layout == LS_STRIPE)
        fputs("         striped because replicated KV heads would not hold the context or the "
              "batch\n",
              stderr);
    if (summary->striped_tokens > 0)
        fprintf(
            stderr,
            "         KV heads are replicated; --kv-layout stripe would hold %lld more tokens\n",
            (long long)(summary->striped_tokens - summary->cache_tokens));
}
