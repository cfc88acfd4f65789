// The loops, in the compiler's generic vectors. A file includes this in a namespace of its own,
// after standard.h and after it has defined kVectorBytes and kTileVectors.

#include "vectors.h"
#include "products.h"
#include "shard.h"
#include "forward.h"
#include "backward.h"
#include "equations.h"
#include "noise.h"
#include "grams.h"

constexpr InstructionSet Named(const char* name) {
  return {name,
          {RunForward<float>, RunBackward<float>},
          {RunForward<double>, RunBackward<double>},
          AddNoise,
          MultiplyGrams};
}
