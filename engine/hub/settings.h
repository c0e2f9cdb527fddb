/* The hub settings in the environment, read as huggingface_hub reads them. */
#ifndef LOCKSTEP_ENGINE_HUB_SETTINGS_H
#define LOCKSTEP_ENGINE_HUB_SETTINGS_H

#include <stdbool.h>

typedef struct {
    char *cache;    /* the folder; NULL if no variable leads to one */
    char *endpoint; /* without a slash at the end */
    char *token;    /* NULL if there is none */
    /* The file or folder of trusted CA certificates, and the variable that names it; both NULL for
     * the system's. */
    char *certificates;
    const char *certificates_variable;
    const char *offline_variable; /* the variable that forbids requests; NULL if they are allowed */
    int stall_seconds;            /* a connection that is silent for this long is closed */
} ls_hub_settings;

ls_hub_settings ls_hub_settings_read(void);
void ls_hub_settings_free(ls_hub_settings *settings);

#endif
