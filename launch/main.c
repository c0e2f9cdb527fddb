/* The program: parses the command line, joins the MPI job, and runs one command on all ranks. */
#include <signal.h>
#include <stdlib.h>

#include "launch/cli/display.h"
#include "launch/cli/help.h"
#include "launch/cli/local_ranks.h"
#include "launch/cli/standard_output.h"
#include "launch/cli/vllm.h"
#include "launch/commands.h"
#include "launch/job.h"
#include "parallel/group/group.h"
#include "parallel/group/world.h"
#include "parallel/watchdog/watchdog.h"

enum { EXIT_USAGE = 2 };

/* Each command has one of the two. */
static const struct {
    bool (*on_all_ranks)(ls_group *group, const options *given, ls_error *error);
    bool (*on_rank_0)(const options *given, ls_error *error);
} handlers[COMMANDS] = {
    [GENERATE] = {.on_all_ranks = run_generate}, [SERVE] = {.on_all_ranks = run_serve},
    [CHAT] = {.on_all_ranks = run_chat},         [BENCH] = {.on_all_ranks = run_bench},
    [EVAL] = {.on_all_ranks = run_eval},         [DOCTOR] = {.on_all_ranks = run_doctor},
    [TOKENIZE] = {.on_rank_0 = run_tokenize},    [FETCH] = {.on_rank_0 = run_fetch},
    [CONVERT] = {.on_rank_0 = run_convert},      [PLAN] = {.on_rank_0 = run_plan},
    [REPORT] = {.on_rank_0 = run_report},
};

static bool run_command(ls_group *group, const options *given, ls_error *error) {
    bool is_rank_0 = ls_group_rank(group) == 0;
    if (given->wants_help || given->wants_version) {
        if (is_rank_0 && given->wants_help)
            print_help(given->command);
        else if (is_rank_0)
            print_version();
        return true;
    }
    if (is_rank_0 && given->vllm.ignored)
        fprintf(stderr, "Ignored  %s; see vllm.md in the manual\n", given->vllm.ignored);
    if (handlers[given->command].on_all_ranks)
        return handlers[given->command].on_all_ranks(group, given, error);
    return !is_rank_0 || handlers[given->command].on_rank_0(given, error);
}

/* Whether this rank has the same command, --help and --version as rank 0, compared as one packed
 * number. Every rank must call it. mpirun can start the ranks with different command lines. */
static bool command_matches_rank_0(ls_group *group, const options *given) {
    return ls_group_matches_rank_0(group, (uint64_t)given->command << 2 | given->wants_help << 1 |
                                              given->wants_version);
}

/* Joins the MPI job, and runs the command. `parsed` is false if the command line is bad, and
 * `error` then says why. Returns the exit status. */
static int run_rank(options *given, bool parsed, ls_error *error) {
    ls_watch watch = watchdog_settings(given->rank_timeout_s);
    ls_group *group = ls_world_join(&watch);
    if (!command_matches_rank_0(group, given) && parsed)
        parsed = ls_fail(error, "its command is not rank 0's; start all ranks with the same one");
    parsed = parsed && check_rank_count(given, ls_group_self(group)->ranks, error);
    int status = EXIT_USAGE;
    /* ls_group_all_ok is true only if all ranks succeeded; otherwise all get one rank's error. */
    if (ls_group_all_ok(group, parsed, error)) {
        given->settings.progress = byte_progress();
        /* It gives up before the watchdog would suspect a hang. */
        if (ls_group_rank(group) == 0 && !has_supervisor())
            watch_standard_output(ls_watch_timeout_s(&watch) / 2);
        bool ok = finish_standard_output(run_command(group, given, error), error);
        status = ls_group_all_ok(group, ok, error) ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    /* Print everything before MPI ends: mpirun kills the job once any rank exits with a failure. */
    if (status != EXIT_SUCCESS && ls_group_rank(group) == 0)
        show_error(error);
    ls_world_leave(group, &watch);
    return status;
}

int main(int count, char **arguments) {
    /* Make a closed pipe and the file size limit ordinary write errors, like a full disk. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);

    ls_error error;
    if (has_supervisor() && !join_supervisor(&count, &arguments, &error)) {
        show_error(&error);
        return EXIT_FAILURE;
    }
    char **for_ranks = copy_arguments(count, arguments); /* parsing overwrites API keys */
    options given;
    bool parsed = parse_options(count, arguments, &given, &error);
    bool starts_ranks = parsed && count_wanted_ranks(&given) > 1 && !ls_world_has_launcher();
    int status = starts_ranks ? supervise_ranks(count_wanted_ranks(&given), for_ranks)
                              : run_rank(&given, parsed, &error);
    free_arguments(for_ranks);
    free_options(&given);
    return status;
}
