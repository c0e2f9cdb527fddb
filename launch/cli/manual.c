/* Writes the manual page to standard output at build time, from the tables that give --help. */
#include <stdlib.h>

#include "base/host.h"
#include "launch/cli/options.h"

/* Text that roff would take for its own stays text, and hyphens stay those that a shell reads. */
static void put_text(const char *text) {
    fputs("\\&", stdout);
    for (; *text; text++) {
        const char *escape = *text == '-'    ? "\\-"
                             : *text == '\\' ? "\\e"
                             : *text == '^'  ? "\\(ha"
                             : *text == '\'' ? "\\(aq"
                                             : NULL;
        escape ? fputs(escape, stdout) : putchar(*text);
    }
}

static void put_entry(const char *prefix, help_entry entry) {
    printf("\\fB%s", prefix);
    put_text(entry.name);
    fputs("\\fR ", stdout);
    put_text(entry.arguments);
    putchar('\n');
    put_text(entry.help);
    putchar('\n');
}

int main(void) {
    printf(".TH LOCKSTEP 1 \"\" \"Lockstep %s\"\n", ls_version);
    puts(".nh\n.ad l\n"
         ".SH NAME\n"
         "lockstep \\- tensor-parallel LLM decoding on MPI ranks\n"
         ".SH SYNOPSIS\n"
         "[\\fBmpirun \\-np\\fR N] \\fBlockstep\\fR COMMAND [ARGUMENT...] [OPTION...]\n"
         ".SH DESCRIPTION\n"
         "The ranks of an MPI job share a model's heads and decode together, on NVIDIA GPUs or on\n"
         "CPUs. Without a launcher there is one rank. MODEL is a Hugging Face folder or hub name.\n"
         "Results go to standard output, progress to standard error. An option's default is in\n"
         "parentheses.\n"
         ".SH COMMANDS");
    for (command which = 0; which < COMMANDS; which++) {
        puts(".SS");
        put_entry("lockstep ", command_help(which));
        help_entry option;
        for (int cursor = 0; next_option_help(which, &cursor, &option);) {
            puts(".TP");
            put_entry("\\-\\-", option);
        }
    }
    puts(".SH EXIT STATUS\n"
         "0 for success, 1 for a failure, and 2 for a wrong command line.\n"
         ".SH SEE ALSO\n"
         ".BR mpirun (1),\n"
         ".BR srun (1),\n"
         "and the full manual in share/doc/lockstep, under the prefix of the installation.");
    return fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
