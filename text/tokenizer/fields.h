/* The JSON helpers are defined in base/fields.h. */
#include "base/fields.h"

#define ls_parse_file ls_load_json
