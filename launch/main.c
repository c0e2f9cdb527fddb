#include <signal.h>
#include <stdlib.h>

#include "launch/cli/display.h"
#include "launch/cli/output.h"
#include "launch/commands.h"
#include "launch/job.h"
#include "parallel/group/group.h"
#include "parallel/group/world.h"

enum { EXIT_USAGE = 2 };

static bool run_command(ls_group *group, const options *given, ls_error *error) {
    bool leads = ls_group_self(group)->rank == 0, ok = true;
    if (given->wants_version || given->wants_help) {
        if (leads)
            given->wants_help ? print_help(given->command) : print_version();
    } else if (given->command == GENERATE) {
        ok = run_generate(group, given, error);
    } else if (given->command == SERVE) {
        ok = run_serve(group, given, error);
    } else if (given->command == BENCH) {
        ok = run_bench(group, given, error);
    } else if (given->command == EVAL) {
        ok = run_eval(group, given, error);
    } else if (given->command == DOCTOR) {
        ok = run_doctor(group, given, error);
    } else if (leads) {
        ok = (given->command == TOKENIZE  ? run_tokenize
              : given->command == PLAN    ? run_plan
              : given->command == REPORT  ? run_report
              : given->command == CONVERT ? run_convert
                                          : run_fetch)(given, error);
    }
    return ok && flush_output(stdout, error);
}

int main(int count, char **arguments) {
    /* A reader that has left, and a file at its size limit, are errors like a full disk. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);

    options given;
    ls_error error;
    bool parsed = parse_options(count, arguments, &given, &error);
    ls_watch watch = watch_for(given.rank_timeout_s);
    ls_group *group = ls_world_join(&watch);
    if (!ls_group_matches(group, (uint64_t)given.command << 2 | given.wants_help << 1 |
                                     given.wants_version) &&
        parsed)
        parsed = ls_fail(&error, "its command is not rank 0's; start all ranks alike");
    int status = EXIT_USAGE;
    if (ls_group_agree(group, parsed, &error)) {
        given.settings.progress = byte_progress();
        bool ok = run_command(group, &given, &error);
        status = ls_group_agree(group, ok, &error) ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    /* Before leaving: mpirun kills the job as soon as one rank has exited with a failure. */
    fflush(stdout);
    if (status != EXIT_SUCCESS && ls_group_self(group)->rank == 0)
        show_error(&error);
    free_options(&given);
    ls_world_leave(group, &watch);
    return status;
}
