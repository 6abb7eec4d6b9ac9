#pragma once

#include "oxcart/tree/torch_bridge.h"
