/* The `convert` command: writes a copy of a model with fewer KV heads, and prints a summary. */
#include "engine/convert/convert.h"

#include <stdlib.h>
#include <string.h>

#include "base/host.h"
#include "launch/cli/display.h"
#include "launch/cli/input.h"
#include "launch/commands.h"

enum { MAX_TEXT_BYTES = 16 << 20 };

/* The conversion's progress callback. `what` is "layers" while heads are being merged, and then the
 * counts are of layers. Otherwise it names what is being written, and they are of bytes. */
static void show_progress(void *context, const char *what, uint64_t done, uint64_t total) {
    (void)context;
    double share = (double)done / (double)total;
    if (strcmp(what, "layers") == 0)
        show_bar("Merging", share, done == total, "%d of %d layers", (int)done, (int)total);
    else
        show_bar("Writing", share, done == total, "%s, %s", what, ls_size(total).text);
}

/* Prints what was written. A result without a `method` means that no heads had to be merged. */
static void print_result(const ls_conversion *request, const ls_conversion_result *result) {
    printf("Wrote    %s", request->path);
    if (result->family)
        printf(", as %s", result->family);
    if (!result->method) {
        printf("\n         an unchanged copy: the model has %d KV heads already\n",
               request->kv_heads);
        return;
    }
    printf("\nHeads    %d KV heads merged into %d, with method %s\n", result->old_kv_heads,
           request->kv_heads, result->method);
    if (result->calibration_source)
        printf("Fitted   on %d tokens of %s\n", result->calibration_tokens,
               result->calibration_source);
    printf("Cache    %s a token in bf16, from %s: %.0f%% saved\n",
           ls_size(result->token_bytes).text, ls_size(result->old_token_bytes).text,
           100 - 100.0 * (double)result->token_bytes / (double)result->old_token_bytes);
    puts("This is a changed model: expect worse answers until it has been trained further.\n"
         "Before you use it, compare it with the original: see lockstep eval --versus.");
}

bool run_convert(const options *given, ls_error *error) {
    ls_conversion request = {.model = given->settings.model,
                             .path = given->new_folder,
                             .kv_heads = given->settings.reshaping.kv_heads,
                             .method = given->method,
                             .calibration_tokens = given->calibration_tokens,
                             .threads = given->settings.threads,
                             .downloads = given->settings.progress,
                             .progress = {.report = show_progress}};
    ls_buffer text = {0};
    bool ok = !given->calibration || read_text(given->calibration, MAX_TEXT_BYTES, &text, error);
    if (given->calibration) {
        request.text = text.text ? text.text : "";
        request.text_bytes = text.bytes;
    }
    ls_conversion_result result;
    ok = ok && ls_convert(&request, &result, error);
    if (ok)
        print_result(&request, &result);
    free(text.text);
    return ok;
}
