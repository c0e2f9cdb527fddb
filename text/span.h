/* ls_span and ls_buffer are defined in base/span.h. */
#include "base/span.h"
