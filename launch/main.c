#include <signal.h>
#include <stdlib.h>

#include "launch/answers.h"
#include "launch/commands.h"
#include "launch/display.h"
#include "parallel/group.h"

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
    } else if (leads) {
        ok = (given->command == TOKENIZE ? run_tokenize
              : given->command == PLAN   ? run_plan
                                         : run_fetch)(given, error);
    }
    return ok && flush_answers(stdout, error);
}

int main(int count, char **arguments) {
    signal(SIGPIPE, SIG_IGN); /* a reader that has left is an error like a full disk */

    ls_group *group = ls_group_join();
    options given;
    ls_error error;
    int status = EXIT_USAGE;
    if (ls_group_agree(group, parse_options(count, arguments, &given, &error), &error)) {
        given.settings.progress = byte_progress();
        bool ok = run_command(group, &given, &error);
        status = ls_group_agree(group, ok, &error) ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    /* Before leaving: mpirun kills the job as soon as one rank has exited with a failure. */
    fflush(stdout);
    if (status != EXIT_SUCCESS && ls_group_self(group)->rank == 0)
        show_error(&error);
    free_options(&given);
    ls_group_leave(group);
    return status;
}
