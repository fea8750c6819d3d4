// Matrix products in memory, as a strategy gets them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/simd/matmul/widen_matrix.h"

namespace halfpipe::cpu {

// "Depth" is K, and a chain is a span of this many consecutive multiply-adds along it. Every
// strategy sums an element in the same order: along each chain, and then the chains' sums one after
// another. So the element's bits depend only on its own row and column.
inline constexpr int64_t kChainDepth = 4096;

// a[rows, depth] @ b[depth, columns]
struct Product {
  simd::Matrix a;
  simd::Matrix b;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;

  // The product restricted to the chain that begins at depth `start`.
  Product ChainAt(int64_t start) const {
    return {a.From(0, start), b.From(start, 0), rows, columns,
            std::min(kChainDepth, depth - start)};
  }
  Product ColumnsFrom(int64_t column) const {
    return {a, b.From(0, column), rows, columns - column, depth};
  }
  // (a @ b).T is b.T @ a.T, bit for bit.
  Product Transposed() const { return {b.Transposed(), a.Transposed(), columns, rows, depth}; }
};

// Products of one shape whose operands are evenly spaced in memory.
struct Batch {
  Product first;
  int64_t count = 1;
  // From one product to the next, in elements.
  int64_t a_stride = 0;
  int64_t b_stride = 0;
  // Whether `a` is `b` transposed. It is set only in a shape, which has no data to tell by.
  bool is_gram = false;

  // Chains `begin` to `end` of a product, as products of their own. If they are several, all must
  // have the full depth of a chain.
  static Batch OfChains(const Product& product, int64_t begin, int64_t end) {
    return {product.ChainAt(begin * kChainDepth), end - begin,
            kChainDepth * product.a.column_stride, kChainDepth * product.b.row_stride};
  }

  Product operator[](int64_t index) const {
    Product product = first;
    product.a.data += index * a_stride * SizeOf(first.a.dtype);
    product.b.data += index * b_stride * SizeOf(first.b.dtype);
    return product;
  }
};

}  // namespace halfpipe::cpu
