/* The hub's interface is public. */
#include "lockstep/hub.h"
