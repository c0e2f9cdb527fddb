/* Whether the ranks are about to run the same thing. On several nodes each has its own copy of the
 * program, and often of the checkpoint. Both checks are collective. */
#ifndef LOCKSTEP_ENGINE_RUNTIME_AGREEMENT_H
#define LOCKSTEP_ENGINE_RUNTIME_AGREEMENT_H

#include "lockstep/lockstep.h"

bool ls_agree_on_settings(ls_group *group, const ls_settings *settings, ls_error *error);
/* `what` was digested in the folder. */
bool ls_agree_on_digest(ls_group *group, const char *what, const char *folder, uint64_t digest,
                        ls_error *error);

/* Of the files that an ls_config is read from. */
uint64_t ls_digest_config(const char *folder);

#endif
