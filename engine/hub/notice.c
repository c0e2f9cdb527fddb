#include "engine/hub/notice.h"

#include <stdlib.h>

#include "base/host.h"

void ls_report_notice(ls_progress progress, const char *format, ...) {
    if (!progress.report)
        return;
    va_list arguments;
    va_start(arguments, format);
    char *notice = ls_vformat(format, arguments);
    va_end(arguments);
    progress.report(progress.context, notice, 0, 0);
    free(notice);
}
