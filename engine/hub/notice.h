/* Tells the user about something that is not an error, such as a long wait. */
#ifndef LOCKSTEP_ENGINE_HUB_NOTICE_H
#define LOCKSTEP_ENGINE_HUB_NOTICE_H

#include "lockstep/progress.h"

/* Formats a sentence as printf would, and passes it to the callback as a notice. */
void ls_report_notice(ls_progress progress, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

#endif
