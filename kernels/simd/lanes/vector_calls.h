// Calls to library functions that take wide vectors in registers. Clang passes such vectors in
// memory unless the whole file is compiled for them, so vector_calls.cc is, once for each width.
#pragma once

namespace halfpipe::simd {

// The result replaces the first operand.
template <typename Vector>
void CallInRegisters(Vector (*function)(Vector), Vector& x);
template <typename Vector>
void CallInRegisters(Vector (*function)(Vector, Vector), Vector& a, const Vector& b);

}  // namespace halfpipe::simd
