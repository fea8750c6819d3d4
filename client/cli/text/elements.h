// The elements of a tensor that is being read from text, and the rule that gives them a type.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "halfpipe/dtype.h"
#include "halfpipe/tensor_file.h"

namespace halfpipe::cli {

// Without `forced`, the spelling decides: i64 if every value is written as an integer, bool if
// every one is true or false, and otherwise `floats`.
struct TextTypes {
  DType floats = DType::kF32;
  std::optional<DType> forced;
};

// Values are stored in their final type as they come. Integers are kept exact until the first
// float, and are then converted in place, so each value is still rounded only once.
class Elements {
 public:
  explicit Elements(TextTypes types) : types_(types), dtype_(types.forced) {}

  // False, with nothing added, if the text is no value of a type that these can have.
  bool Add(absl::string_view text);
  std::string WhyRefused(absl::string_view text) const;

  // Adds the lines at the start of `text` that are just `columns` numbers of the present type with
  // a separator between them, removes them from `text`, and returns how many they are. A number
  // shows where it ends, so this needs no splitting first, and is twice as fast as Add().
  int64_t AddPlainRows(absl::string_view& text, char separator, int64_t columns);

  // Whether the values so far are all integers, and one is too large for i64. That is an error
  // unless a float follows.
  bool beyond_i64() const { return !has_float_ && !types_.forced && dtype_ == types_.floats; }
  static std::string WhyBeyondI64(absl::string_view text);

  // For reading in parallel: an empty list for the values that follow these, and the way to join it
  // to them. While there are no values yet, only one continuation may be in use at a time.
  Elements Continuation() const;
  void Append(Elements more);

  // `shape` must hold exactly these elements.
  FileTensor Finish(Shape shape) &&;

 private:
  struct Free {
    void operator()(std::byte* bytes) const { std::free(bytes); }
  };

  template <typename T>
  bool AddAs(absl::string_view text);
  template <typename T>
  int64_t AddPlainRowsAs(absl::string_view& text, char separator, int64_t columns);
  void ConvertToFloats();
  void Reserve(int64_t bytes);

  TextTypes types_;
  std::optional<DType> dtype_;
  bool has_float_ = false;
  int64_t count_ = 0;
  int64_t overflows_ = 0;
  // The indices of integers that were written "-0", whose sign counts if they become floats.
  std::vector<int64_t> negative_zeros_;
  // Not a vector: realloc() grows a large block by remapping it, with no second copy in memory.
  std::unique_ptr<std::byte, Free> bytes_;
  int64_t capacity_ = 0;
};

}  // namespace halfpipe::cli
