/* Writes the manual page to standard output at build time, from the tables that give --help. */
#include <limits.h>
#include <stdlib.h>

#include "base/host.h"
#include "launch/cli/option_table.h"

/* Escapes text for roff, so that none of it is taken for markup, and so that an option which is
 * copied from the page has the plain hyphens and quotes that a shell expects. */
static void put_roff_text(const char *text) {
    static const char *const escapes[UCHAR_MAX + 1] = {
        ['-'] = "\\-", ['\\'] = "\\e", ['^'] = "\\(ha", ['\''] = "\\(aq"};
    fputs("\\&", stdout); /* of zero width, so that a leading "." is no roff request */
    for (; *text; text++) {
        const char *escape = escapes[(unsigned char)*text];
        if (escape)
            fputs(escape, stdout);
        else
            putchar(*text);
    }
}

/* A command or an option: its name in bold, its arguments, and its help on the next line. */
static void put_entry(const char *prefix, const char *name, const char *arguments,
                      const char *help) {
    printf("\\fB%s", prefix);
    put_roff_text(name);
    fputs("\\fR ", stdout);
    put_roff_text(arguments ? arguments : "");
    putchar('\n');
    put_roff_text(help);
    putchar('\n');
}

/* Writes a subsection (.SS) for the command, with a tagged paragraph (.TP) for each option. */
static void put_command(command which) {
    const command_row *about = &command_table[which];
    puts(".SS");
    put_entry("lockstep ", about->name, about->arguments, about->help);
    for (const option_row *row = option_table; row < option_table + option_table_rows; row++)
        if (is_option_of(row, which)) {
            puts(".TP");
            put_entry("\\-\\-", row->name, row->value_name, row->help);
        }
}

int main(void) {
    printf(".TH LOCKSTEP 1 \"\" \"Lockstep %s\"\n", ls_version);
    puts(".nh\n.ad l\n"
         ".SH NAME\n"
         "lockstep \\- tensor-parallel LLM decoding on MPI ranks\n"
         ".SH SYNOPSIS\n"
         "[\\fBmpirun \\-np\\fR N] \\fBlockstep\\fR COMMAND [ARGUMENT...] [OPTION...]\n"
         ".SH DESCRIPTION\n"
         "Runs an LLM with tensor parallelism over the ranks of an MPI job, on NVIDIA GPUs or on\n"
         "CPUs. Without a launcher there is one rank, unless \\-\\-tensor\\-parallel\\-size starts "
         "more.\n"
         "MODEL is a folder in Hugging Face's format,\n"
         "or a model's name on the hub. Results go to standard output, and progress and messages\n"
         "to standard error.\n"
         ".SH COMMANDS");
    for (command which = 0; which < COMMANDS; which++)
        put_command(which);
    puts(".SH EXIT STATUS\n"
         "0 for success, 1 for a failure, and 2 for a wrong command line.\n"
         ".SH SEE ALSO\n"
         ".BR mpirun (1),\n"
         ".BR srun (1),\n"
         "and the full manual in share/doc/lockstep, under the prefix of the installation.");
    return fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
