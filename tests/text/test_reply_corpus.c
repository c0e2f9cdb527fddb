/* Detects the reply format of published chat templates. It is skipped without the corpus. */
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "tests/support/suite.h"
#include "text/output/reply.h"

static const char pattern[] = "../shared/corpus/templates/*.jinja";
static glob_t paths;

/* The models whose replies have markup, by a part of their file name. All others have none. */
static const struct {
    const char *model;
    ls_reply_format format;
} known[] = {
    {"Qwen2.5-7B", {.tool_calls = LS_TOOL_CALLS_HERMES}},
    {"Qwen3-8B", {.tool_calls = LS_TOOL_CALLS_HERMES, .may_reason = true}},
    {"Llama-3.1", {.tool_calls = LS_TOOL_CALLS_LLAMA3}},
    {"Llama-3.2", {.tool_calls = LS_TOOL_CALLS_LLAMA3}},
    {"SmolLM3", {.may_reason = true}},
    {"GLM-4.7", {.may_reason = true}},
};

static ls_reply_format expected_format(const char *path) {
    for (int i = 0; i < LS_COUNT(known); i++)
        if (strstr(path, known[i].model))
            return known[i].format;
    return (ls_reply_format){0};
}

static void has_every_known_model(void) {
    for (int row = 0; row < LS_COUNT(known); row++) {
        bool found = false;
        for (size_t i = 0; i < paths.gl_pathc; i++)
            found = found || strstr(paths.gl_pathv[i], known[row].model);
        CHECK(found, "the corpus has no template of %s", known[row].model);
    }
}

static void detects_the_format_of_published_templates(void) {
    for (size_t i = 0; i < paths.gl_pathc; i++) {
        const char *path = paths.gl_pathv[i];
        FILE *file = fopen(path, "r");
        if (!file) {
            CHECK(false, "cannot open %s", path);
            continue;
        }
        char *source = NULL;
        CU_ASSERT_FATAL(getdelim(&source, &(size_t){0}, '\0', file) > 0);
        fclose(file);
        ls_reply_format found = ls_detect_reply_format(ls_span_of(source), ls_span_of(""));
        ls_reply_format expected = expected_format(path);
        CHECK(found.tool_calls == expected.tool_calls && found.may_reason == expected.may_reason,
              "%s is taken for another format", path);
        free(source);
    }
}

int main(void) {
    if (glob(pattern, 0, NULL, &paths) != 0) {
        printf("Skipped: there is no %s\n", pattern);
        return EXIT_SKIPPED;
    }
    int status =
        RUN_SUITE(TEST(has_every_known_model), TEST(detects_the_format_of_published_templates));
    globfree(&paths);
    return status;
}
