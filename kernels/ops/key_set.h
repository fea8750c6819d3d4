// A key set answers `isin` for integers, on every device. The prelude's _key_set() builds it.
//
// For n keys, from 1 to 2^31 with any repeats, it is 2n words of i64: a filter of 64n bits, and
// then the keys in ascending order. Each key sets one bit of the filter. So if keys are hashed, all
// but 1 in 64 of the absent ones are rejected with one load. The others take a binary search, which
// keeps the answer exact, and bounds the time whatever keys a client chooses.
#pragma once

#include "kernels/ops/bodies.h"

namespace halfpipe {

// The key's high 32 bits, as a fraction of the filter's length. Bit 0 is the lowest of word 0.
HP_BODY unsigned long long FilterBitOf(long long key, long long key_count) {
  return (static_cast<unsigned long long>(key) >> 32) * key_count >> 26;
}

}  // namespace halfpipe
