#include "simd.h"

// Floats per vector in this build: 16 for AVX-512, 8 for AVX2 and 4 otherwise.
extern "C" int vector_lanes() { return LANES; }
