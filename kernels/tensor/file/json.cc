#include "kernels/tensor/file/json.h"

#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace halfpipe {
namespace {

using Json = nlohmann::json;
using Kind = JsonValue::Kind;

class Walker final : public Json::json_sax_t {
 public:
  explicit Walker(absl::FunctionRef<absl::Status(const JsonValue&)> visit) : visit_(visit) {}

  const absl::Status& status() const { return status_; }

  bool null() override { return Visit(Kind::kOther); }
  bool boolean(bool /*value*/) override { return Visit(Kind::kOther); }
  bool binary(binary_t& /*value*/) override { return Visit(Kind::kOther); }
  bool number_integer(int64_t /*negative*/) override { return Visit(Kind::kOther); }
  bool number_float(double /*value*/, const std::string& /*text*/) override {
    return Visit(Kind::kOther);
  }
  bool number_unsigned(uint64_t value) override {
    if (!std::in_range<int64_t>(value)) return Visit(Kind::kOther);
    return Visit(Kind::kCount, {}, static_cast<int64_t>(value));
  }
  bool string(std::string& text) override { return Visit(Kind::kString, text); }
  bool key(std::string& text) override {
    path_.back() = text;
    return true;
  }
  bool start_object(size_t /*size*/) override { return Enter(Kind::kObject); }
  bool start_array(size_t /*size*/) override { return Enter(Kind::kArray); }
  bool end_object() override { return Leave(); }
  bool end_array() override { return Leave(); }
  bool parse_error(size_t position, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    status_ = absl::InvalidArgumentError(absl::StrCat("invalid JSON at byte ", position));
    return false;
  }

 private:
  static constexpr size_t kMaxDepth = 64;

  bool Visit(Kind kind, absl::string_view text = {}, int64_t count = 0) {
    status_ = visit_({path_, kind, text, count});
    return status_.ok();
  }
  bool Enter(Kind kind) {
    if (path_.size() == kMaxDepth) {
      status_ = absl::InvalidArgumentError(absl::StrCat("JSON nested over ", kMaxDepth, " deep"));
      return false;
    }
    if (!Visit(kind)) return false;
    path_.emplace_back();
    return true;
  }
  bool Leave() {
    path_.pop_back();
    return true;
  }

  absl::FunctionRef<absl::Status(const JsonValue&)> visit_;
  std::vector<std::string> path_;
  absl::Status status_;
};

}  // namespace

absl::Status WalkJson(absl::string_view json,
                      absl::FunctionRef<absl::Status(const JsonValue&)> visit) {
  Walker walker(visit);
  Json::sax_parse(json.data(), json.data() + json.size(), &walker);
  return walker.status();
}

absl::StatusOr<std::string> JsonString(absl::string_view text) {
  try {
    return Json(std::string(text)).dump();
  } catch (const Json::type_error&) {
    return absl::InvalidArgumentError("its name is not UTF-8");
  }
}

}  // namespace halfpipe
