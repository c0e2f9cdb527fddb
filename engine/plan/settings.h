/* Checks a run's settings, before anything is sized from them. */
#ifndef LOCKSTEP_ENGINE_PLAN_SETTINGS_H
#define LOCKSTEP_ENGINE_PLAN_SETTINGS_H

#include "engine/config/config.h"

/* Returns the most draft tokens for one step of a sequence. */
int ls_most_drafts(const ls_settings *settings);

/* Refuses enums and counts that are out of range, which only a caller of the library can pass, and
 * settings that no model can run together. */
bool ls_check_setting_ranges(const ls_settings *settings, ls_error *error);
/* Overrides the config's maximum context with settings->position_limit, if that is set. It then
 * refuses settings that the model rules out however much memory there is. */
bool ls_check_settings(ls_config *config, const ls_settings *settings, int ranks, ls_error *error);

#endif
