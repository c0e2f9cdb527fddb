/* Reads the configs of published models, if a copy of them lies beside the repository. */
#include <glob.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/host.h"
#include "engine/model/model.h"
#include "tests/support/suite.h"

#define CORPUS "../shared/corpus"

/* Loads the one config of the corpus whose folder has this name. */
static bool load(const char *name, ls_config *config, ls_error *error) {
    char *older = ls_format(CORPUS "/configs/%s", name);
    char *newer = ls_format(CORPUS "/newer/configs/%s", name);
    bool ok =
        ls_config_load(access(older, R_OK) == 0 ? older : newer, (ls_reshaping){0}, config, error);
    free(older);
    free(newer);
    return ok;
}

/* Returns the cause with which a config is refused, or NULL. docs/models.md lists each of them. */
static const char *refusal_of(const char *name) {
    static const struct {
        const char *name, *cause;
    } refusals[] = {
        {"Qwen--Qwen2-VL-2B-Instruct-AWQ", "the model_type \"qwen2_vl\" is not supported"},
        {"google--gemma-7b", "the model_type \"gemma\" is not supported"},
        {"SafeAILab--EAGLE3-LLaMA3.1-8B", "a draft head, which cannot run alone"},
        {"nvidia--Qwen3.6-27B-NVFP4", "\"modelopt MIXED_PRECISION\" is not supported"},
        {"nvidia--Qwen3.6-35B-A3B-NVFP4", "\"modelopt MIXED_PRECISION\" is not supported"},
    };
    for (int i = 0; i < LS_COUNT(refusals); i++)
        if (strcmp(name, refusals[i].name) == 0)
            return refusals[i].cause;
    return NULL;
}

static void each_is_read_or_refused_by_name(void) {
    glob_t found = {0};
    CU_ASSERT_EQUAL(glob(CORPUS "/{,newer/}configs/*", GLOB_BRACE, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        const char *name = strrchr(found.gl_pathv[i], '/') + 1, *cause = refusal_of(name);
        ls_config config;
        ls_error error = {""};
        bool is_read = load(name, &config, &error);
        CHECK(cause ? strstr(error.message, cause) != NULL : is_read, "%s: %s", name,
              error.message);
        ls_config_free(&config);
    }
    globfree(&found);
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
        {"google--gemma-4-26B-A4B", 25233141790, 1024},
        {"google--gemma-4-31B-it", 30697345340, 1024},
        {"openai--gpt-oss-20b", 20914757184, 128},
        {"Qwen--Qwen3-Next-80B-A3B-Instruct", 79674391296, 0},
        {"Qwen--Qwen3.5-27B", 26895998464, 0},
        {"Qwen--Qwen3.5-35B-A3B", 34660610688, 0},
        {"PrimeIntellect--INTELLECT-3", 106852251264, 0},
        {"HuggingFaceTB--SmolLM3-3B", 3075098624, 0},
        {"ibm-granite--granite-3.3-8b-instruct", 8170864640, 0},
        {"allenai--Olmo-3.1-32B-Instruct", 32233522176, 4096},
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
    if (access(CORPUS, R_OK) != 0) {
        puts("skipped: " CORPUS " is not there");
        return EXIT_SKIPPED;
    }
    return RUN_SUITE(TEST(each_is_read_or_refused_by_name),
                     TEST(parameter_counts_are_the_published_ones));
}
