/* The list of the fields that a completion or a chat may have. */
#ifndef LOCKSTEP_LAUNCH_API_FIELDS_SUPPORTED_H
#define LOCKSTEP_LAUNCH_API_FIELDS_SUPPORTED_H

#include "base/fields.h"

/* Refuses, by its name, any field that could change the result and that nothing reads. */
void refuse_unsupported_fields(ls_fields *fields, bool is_chat);

#endif
