#include "kernels/simd/lanes/vector_calls.h"

namespace halfpipe::simd {

template <typename Vector>
void CallInRegisters(Vector (*function)(Vector), Vector& x) {
  x = function(x);
}

template <typename Vector>
void CallInRegisters(Vector (*function)(Vector, Vector), Vector& a, const Vector& b) {
  a = function(a, b);
}

using Floats = float __attribute__((vector_size(HP_VECTOR_BYTES)));
template void CallInRegisters(Floats (*)(Floats), Floats&);
template void CallInRegisters(Floats (*)(Floats, Floats), Floats&, const Floats&);

}  // namespace halfpipe::simd
