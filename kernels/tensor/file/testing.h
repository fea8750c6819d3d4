// Hand-made files, and short descriptions of what is read from them.
#pragma once

#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "gtest/gtest.h"
#include "halfpipe/tensor_file.h"

namespace halfpipe {

template <typename T>
std::string Bytes(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

inline std::string RawNpy(const std::string& dictionary, const std::string& data, char major = 1) {
  const std::string length = Bytes<size_t>({dictionary.size()}).substr(0, major == 1 ? 2 : 4);
  return std::string("\x93NUMPY") + major + '\0' + length + dictionary + data;
}

inline std::string Npy(const std::string& descr, const std::string& shape, const std::string& data,
                       bool fortran = false, char major = 1) {
  return RawNpy(absl::StrCat("{'descr': '", descr, "', 'fortran_order': ",
                             fortran ? "True" : "False", ", 'shape': (", shape, "), }  \n"),
                data, major);
}

// As in "a = f16[2] 1 2; b = i32[] 3", or the error.
inline std::string Describe(const absl::StatusOr<TensorFile>& file) {
  if (!file.ok()) return file.status().ToString();
  return absl::StrJoin(file->tensors, "; ", [](std::string* out, const FileTensor& entry) {
    absl::StrAppend(out, entry.name, entry.name.empty() ? "" : " = ",
                    entry.tensor.type().ToString());
    for (int64_t i = 0; i < entry.tensor.elements(); ++i) {
      absl::StrAppend(out, " ", entry.tensor.ValueAt(i));
    }
  });
}

inline testing::AssertionResult Holds(const std::string& text, const std::string& part) {
  if (absl::StrContains(text, part)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << '"' << text << "\" lacks \"" << part << '"';
}

}  // namespace halfpipe
