/* Reads the configs of published models, if a copy of them lies beside the repository. */
#include <dirent.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/host.h"
#include "engine/model/model.h"
#include "tests/support/suite.h"

#define CONFIGS "../shared/corpus/configs"

static bool load(const char *name, ls_config *config, ls_error *error) {
    char *folder = ls_format(CONFIGS "/%s", name);
    bool ok = ls_config_load(folder, (ls_reshaping){0}, config, error);
    free(folder);
    return ok;
}

static void each_is_read_or_refused_by_name(void) {
    struct dirent **entries = NULL;
    int count = scandir(CONFIGS, &entries, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        ls_config config = {0};
        ls_error error;
        if (entries[i]->d_name[0] != '.' && !load(entries[i]->d_name, &config, &error))
            CHECK(strstr(error.message, "\" is not supported"), "%s", error.message);
        ls_config_free(&config);
        free(entries[i]);
    }
    free((void *)entries);
    CU_ASSERT(count > 2);
}

static void parameter_counts_are_the_published_ones(void) {
    static const struct {
        const char *name;
        int64_t parameters;
        int window;
    } models[] = {
        {"HuggingFaceTB--SmolLM2-135M", 134515008, 0},
        {"meta-llama--Llama-2-7b-hf", 6738415616, 0},
        {"meta-llama--Llama-3.2-1B-Instruct", 1235814400, 0},
        {"meta-llama--Meta-Llama-3.1-70B", 70553706496, 0},
        {"mistralai--Mistral-7B-v0.1", 7241732096, 4096},
        {"Qwen--Qwen2.5-0.5B", 494032768, 0},
        {"Qwen--Qwen3-8B", 8190735360, 0},
        {"Qwen--Qwen3-30B-A3B", 30532122624, 0},
        {"mistralai--Mixtral-8x7B-v0.1", 46702792704, 0},
        {"deepseek-ai--DeepSeek-V2-Lite", 15706484224, 0},
        {"openai-community--gpt2", 124439808, 0},
        {"microsoft--Phi-3-mini-128k-instruct", 3821079552, 262144},
        {"google--gemma-2-9b", 9241705984, 4096},
        {"google--gemma-3-1b-it", 999885952, 512},
    };
    for (int i = 0; i < LS_COUNT(models); i++) {
        ls_config config;
        ls_error error = {""};
        if (CHECK(load(models[i].name, &config, &error), "%s", error.message)) {
            ls_model model;
            ls_model_init(&model, &config, NULL, &(ls_settings){0}, 3, 1);
            ls_model_lay_out(&model, &(ls_arena){0});
            int64_t parameters = ls_count_parameters(&model.specs);
            CHECK(parameters == models[i].parameters, "%s has %lld", models[i].name,
                  (long long)parameters);
            CU_ASSERT_EQUAL(config.window, models[i].window);
            ls_model_free(&model);
        }
        ls_config_free(&config);
    }
}

int main(void) {
    if (access(CONFIGS, R_OK) != 0) {
        puts("skipped: " CONFIGS " is not there");
        return EXIT_SKIPPED;
    }
    return RUN_SUITE(TEST(each_is_read_or_refused_by_name),
                     TEST(parameter_counts_are_the_published_ones));
}
