#pragma once

// The core has this header in oxcart/tree/, where it needs no libtorch.
#include "oxcart/tree/errors.h"
