/* `fetch`: downloads a model into the cache, or updates it, and prints its folder. */
#include "launch/commands.h"
#include "lockstep/hub.h"

bool run_fetch(const options *given, ls_error *error) {
    const bool refresh = true;
    ls_location location = {0};
    if (!ls_hub_locate(given->settings.model, LS_HUB_ALL, refresh, given->settings.progress,
                       &location, error))
        return false;
    puts(location.folder);
    return true;
}
