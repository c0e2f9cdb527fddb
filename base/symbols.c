#include "base/symbols.h"

#include <dlfcn.h>
#include <string.h>

bool ls_load_symbols(const char *soname, const char *const *names, void *pointers,
                     ls_error *error) {
    void *library = dlopen(soname, RTLD_NOW);
    if (!library)
        return ls_fail(error, "%s; add its folder to LD_LIBRARY_PATH", dlerror());
    for (int i = 0; names[i]; i++) {
        void *address = dlsym(library, names[i]);
        if (!address)
            return ls_fail(error, "%s; the library is too old, so install a newer version",
                           dlerror());
        memcpy((void **)pointers + i, &address, sizeof address);
    }
    return true;
}
