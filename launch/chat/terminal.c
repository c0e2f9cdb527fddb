#include "launch/chat/terminal.h"

#include <ctype.h>
#include <errno.h>
#include <histedit.h>
#include <locale.h>
#include <signal.h>
#include <stdlib.h>
#include <termios.h>
#include <unistd.h>

#include "launch/cli/display.h"

enum { HISTORY_LINES = 1000 };

struct terminal {
    EditLine *editor; /* NULL unless standard input and standard error are a terminal */
    History *history;
    bool is_interactive;
    char *prompt;
    char *line; /* getline's, without an editor */
    size_t line_capacity;
};

/* What the signal handlers use. */
static volatile sig_atomic_t interrupted;
static struct termios original_mode;

static void on_interrupt(int unused) {
    (void)unused;
    interrupted = true;
}

/* After Ctrl-Z, the shell has reset the terminal. Interrupting the editor's read makes it start a
 * new line, for which it sets the terminal up again. */
static void on_resume(int number) {
    if (gettid() != getpid()) /* the main thread is the one that reads */
        tgkill(getpid(), getpid(), number);
}

static void restore_mode_and_exit(int number) {
    tcsetattr(STDIN_FILENO, TCSANOW, &original_mode);
    signal(number, SIG_DFL);
    raise(number);
}

static char *current_prompt(EditLine *editor) {
    terminal *self = NULL;
    el_get(editor, EL_CLIENTDATA, &self);
    return self->prompt;
}

/* libedit's own signal handlers stay off, because they signal the whole process group. */
static void open_editor(terminal *self) {
    if (!setlocale(LC_CTYPE, "C.UTF-8"))
        setlocale(LC_CTYPE, "");
    tcgetattr(STDIN_FILENO, &original_mode);
    signal(SIGTERM, restore_mode_and_exit);
    sigaction(SIGCONT, &(struct sigaction){.sa_handler = on_resume}, NULL);
    self->editor = el_init("lockstep", stdin, stderr, stderr);
    self->history = history_init();
    history(self->history, &(HistEvent){0}, H_SETSIZE, HISTORY_LINES);
    el_set(self->editor, EL_CLIENTDATA, self);
    el_set(self->editor, EL_PROMPT, current_prompt);
    el_set(self->editor, EL_EDITOR, "emacs");
    el_set(self->editor, EL_HIST, history, self->history);
    el_source(self->editor, NULL); /* the user's ~/.editrc */
}

/* Without `restarts`, Ctrl-C makes a waiting read or write fail. */
static void catch_interrupts(bool restarts) {
    sigaction(
        SIGINT,
        &(struct sigaction){.sa_handler = on_interrupt, .sa_flags = restarts ? SA_RESTART : 0},
        NULL);
}

terminal *open_terminal(void) {
    terminal *self = ls_alloc(1, sizeof *self);
    self->is_interactive = ends_at_terminal(STDIN_FILENO);
    if (isatty(STDIN_FILENO) && isatty(STDERR_FILENO))
        open_editor(self);
    if (isatty(STDIN_FILENO))
        fputs("Ready    Ctrl-C stops a reply, and Ctrl-D leaves; /clear starts a new conversation\n"
              "         put a message of several lines between two \"\"\"\n",
              stderr);
    else if (self->is_interactive)
        fputs(
            "Ready    Ctrl-D leaves; for line editing, and to stop a reply with Ctrl-C, start the\n"
            "         ranks with --tensor-parallel-size instead of mpirun\n",
            stderr);
    return self;
}

void close_terminal(terminal *self) {
    if (self->editor) {
        el_end(self->editor);
        history_end(self->history);
    }
    if (self->is_interactive)
        fputc('\n', stderr); /* after the last prompt */
    free(self->line);
    free(self);
}

bool is_interactive(const terminal *self) {
    return self->is_interactive;
}

bool is_interrupted(void) {
    return interrupted;
}

typedef enum { LINE_READ, LINE_DISCARDED, INPUT_ENDED } line_status;

static line_status edit_line(terminal *self, ls_span *line) {
    int count = 0;
    el_resize(self->editor);
    const char *text = el_gets(self->editor, &count);
    if (!text)
        return count < 0 && errno == EINTR ? LINE_DISCARDED : INPUT_ENDED;
    *line = ls_span_of(text);
    char *entry = ls_format("%.*s", (int)strcspn(text, "\n"), text);
    if (*entry)
        history(self->history, &(HistEvent){0}, H_ENTER, entry);
    free(entry);
    return LINE_READ;
}

static line_status read_plain_line(terminal *self, ls_span *line) {
    if (self->is_interactive)
        fputs(self->prompt, stderr);
    ssize_t bytes = getline(&self->line, &self->line_capacity, stdin);
    if (bytes > 0) {
        *line = (ls_span){self->line, (size_t)bytes};
        return LINE_READ;
    }
    bool was_interrupted = ferror(stdin) && errno == EINTR;
    if (was_interrupted)
        clearerr(stdin);
    return was_interrupted ? LINE_DISCARDED : INPUT_ENDED;
}

/* Reads a line, without the white space at its end. It is valid until the next call. */
static line_status read_line(terminal *self, char *prompt, ls_span *line) {
    self->prompt = prompt;
    *line = ls_span_of("");
    if (isatty(STDIN_FILENO))
        catch_interrupts(/*restarts=*/false);
    line_status status = self->editor ? edit_line(self, line) : read_plain_line(self, line);
    if (isatty(STDIN_FILENO))
        catch_interrupts(/*restarts=*/true);
    interrupted = false;
    if (status == LINE_DISCARDED)
        fputc('\n', stderr);
    while (line->bytes > 0 && isspace((unsigned char)line->text[line->bytes - 1]))
        line->bytes--;
    return status;
}

/* Appends the lines of a quoted message, from the rest of its first line up to the closing quotes
 * or the end of the input. Ctrl-C discards the message. */
static void read_quoted_lines(terminal *self, ls_span line, ls_span quotes, ls_buffer *message) {
    static char prompt[] = "... ";
    line_status status = LINE_READ;
    while (status == LINE_READ) {
        bool is_last =
            line.bytes >= quotes.bytes &&
            ls_spans_equal(ls_slice(line, line.bytes - quotes.bytes, line.bytes), quotes);
        line.bytes -= is_last ? quotes.bytes : 0;
        if (message->bytes > 0 && (line.bytes > 0 || !is_last))
            ls_append(message, ls_span_of("\n"));
        ls_append(message, line);
        status = is_last ? INPUT_ENDED : read_line(self, prompt, &line);
    }
    if (status == LINE_DISCARDED)
        message->bytes = 0;
}

bool read_message(terminal *self, ls_buffer *message) {
    static char prompt[] = ">>> ";
    const ls_span quotes = ls_span_of("\"\"\"");
    message->bytes = 0;
    while (message->bytes == 0) {
        ls_span line;
        if (read_line(self, prompt, &line) == INPUT_ENDED)
            return false;
        if (ls_begins_with(line, quotes))
            read_quoted_lines(self, ls_slice(line, quotes.bytes, line.bytes), quotes, message);
        else
            ls_append(message, line);
    }
    return true;
}
