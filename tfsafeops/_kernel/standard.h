// All that the loops include. It comes before a file chooses its instruction set, because the
// linker keeps one copy of each inline function, which every CPU must be able to run.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "allocation.h"
#include "problem.h"
