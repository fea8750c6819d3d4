#include "kernels/tensor/file/zip.h"

#include <zip.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/file/stored_tensor.h"

namespace halfpipe {
namespace {

// An open archive whose bytes come from a ByteSource or go to an OutputFile, so that libzip never
// handles a path, or makes a temporary file, itself.
class Archive {
 public:
  Archive(std::shared_ptr<const ByteSource> input, OutputFile* output)
      : input_(std::move(input)), output_(output) {
    HP_DCHECK((input_ == nullptr) != (output_ == nullptr));
    zip_error_init(&error_);
  }
  Archive(const Archive&) = delete;
  Archive& operator=(const Archive&) = delete;
  ~Archive() {
    member_.reset();
    if (zip_ != nullptr) zip_discard(zip_);
    zip_error_fini(&error_);
  }

  absl::Status Open() {
    zip_source_t* const source = zip_source_function_create(Serve, this, &error_);
    if (source == nullptr) return Failure(&error_);
    zip_ = zip_open_from_source(source, input_ ? ZIP_RDONLY : ZIP_TRUNCATE, &error_);
    if (zip_ != nullptr) return absl::OkStatus();
    zip_source_free(source);
    return Failure(&error_);
  }

  zip_t* zip() const { return zip_; }

  // The failure of the source or the file if there was one, and otherwise libzip's own.
  absl::Status Failure(zip_error_t* error) const {
    if (!io_status_.ok()) return io_status_;
    return absl::InvalidArgumentError(zip_error_strerror(error));
  }
  absl::Status Failure() const { return Failure(zip_get_error(zip_)); }

  // Reads from the member at `index`, whose directory entry says that it has `size` bytes.
  absl::Status ReadMember(uint64_t index, int64_t size, int64_t offset, std::span<std::byte> out) {
    if (!member_ || index != member_index_ || offset < member_position_) {
      member_.reset(zip_fopen_index(zip_, index, 0));
      if (!member_) return Failure();
      member_index_ = index;
      member_position_ = 0;
    }
    while (member_position_ < offset) {
      std::array<std::byte, 4096> skipped{};
      const int64_t count = std::min(std::ssize(skipped), offset - member_position_);
      HP_RETURN_IF_ERROR(Inflate(std::span(skipped).first(count)));
    }
    HP_RETURN_IF_ERROR(Inflate(out));
    if (member_position_ < size) return absl::OkStatus();
    // libzip compares the CRC only when a read finds the end.
    std::byte extra{};
    const int64_t count = zip_fread(member_.get(), &extra, 1);
    if (count < 0) return Failure(zip_file_get_error(member_.get()));
    if (count > 0) return absl::InvalidArgumentError("it is longer than the archive says");
    return absl::OkStatus();
  }

  // Writes the members that have been added.
  absl::Status Close() {
    if (zip_close(zip_) != 0) return Failure();
    zip_ = nullptr;
    return absl::OkStatus();
  }

 private:
  absl::Status Inflate(std::span<std::byte> out) {
    // zlib counts bytes in 32 bits.
    constexpr size_t kMaxStep = size_t{1} << 30;
    while (!out.empty()) {
      const int64_t count = zip_fread(member_.get(), out.data(), std::min(out.size(), kMaxStep));
      if (count < 0) return Failure(zip_file_get_error(member_.get()));
      if (count == 0) return absl::InvalidArgumentError("it is shorter than the archive says");
      member_position_ += count;
      out = out.subspan(count);
    }
    return absl::OkStatus();
  }

  // libzip's callback. See zip_source_function(3).
  static zip_int64_t Serve(void* state, void* data, zip_uint64_t length, zip_source_cmd_t command) {
    Archive& self = *static_cast<Archive*>(state);
    const absl::StatusOr<int64_t> result = self.Answer(command, data, length);
    if (result.ok()) return *result;
    self.io_status_ = result.status();
    zip_error_set(&self.error_, self.input_ ? ZIP_ER_READ : ZIP_ER_WRITE, 0);
    return -1;
  }

  absl::StatusOr<int64_t> Answer(zip_source_cmd_t command, void* data, uint64_t length) {
    const int64_t size = input_ ? input_->size() : 0;
    auto* const bytes = static_cast<std::byte*>(data);
    switch (command) {
      case ZIP_SOURCE_SUPPORTS:
        return input_ ? ZIP_SOURCE_SUPPORTS_SEEKABLE : ZIP_SOURCE_SUPPORTS_WRITABLE;
      case ZIP_SOURCE_ERROR:
        return zip_error_to_data(&error_, data, length);
      case ZIP_SOURCE_STAT: {
        auto& info = *static_cast<zip_stat_t*>(data);
        info.size = size;
        info.valid |= ZIP_STAT_SIZE;
        return static_cast<int64_t>(sizeof(info));
      }
      case ZIP_SOURCE_READ: {
        const size_t count = std::min<uint64_t>(length, size - position_);
        if (count > 0) HP_RETURN_IF_ERROR(input_->Read(position_, {bytes, count}));
        position_ += static_cast<int64_t>(count);
        return static_cast<int64_t>(count);
      }
      case ZIP_SOURCE_SEEK: {
        const int64_t target =
            zip_source_seek_compute_offset(position_, size, data, length, &error_);
        if (target < 0) return -1;
        position_ = target;
        return 0;
      }
      case ZIP_SOURCE_TELL:
        return position_;
      case ZIP_SOURCE_WRITE:
        HP_RETURN_IF_ERROR(output_->Write({bytes, length}));
        return static_cast<int64_t>(length);
      case ZIP_SOURCE_SEEK_WRITE: {
        const auto& seek = *static_cast<const zip_source_args_seek_t*>(data);
        HP_RETURN_IF_ERROR(output_->Seek(seek.offset, seek.whence).status());
        return 0;
      }
      case ZIP_SOURCE_TELL_WRITE:
        return output_->Seek(0, SEEK_CUR);
      default:
        // Nothing to do for open, close, commit and rollback: the owner of the file handles those.
        return 0;
    }
  }

  const std::shared_ptr<const ByteSource> input_;
  OutputFile* const output_;
  int64_t position_ = 0;
  absl::Status io_status_;
  zip_error_t error_{};
  zip_t* zip_ = nullptr;

  // Only one member is open at a time, since each takes some 50 KiB of zlib's state.
  std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> member_{nullptr, zip_fclose};
  uint64_t member_index_ = 0;
  int64_t member_position_ = 0;
};

class MemberSource final : public ByteSource {
 public:
  MemberSource(std::shared_ptr<Archive> archive, const zip_stat_t& info)
      : ByteSource(static_cast<int64_t>(info.size)),
        archive_(std::move(archive)),
        index_(info.index),
        method_(info.comp_method) {}

  bool sequential() const override { return true; }

  absl::Status Read(int64_t offset, std::span<std::byte> out) const override {
    // Other methods have no useful bound on how far they expand.
    if (method_ != ZIP_CM_STORE && method_ != ZIP_CM_DEFLATE) {
      return absl::InvalidArgumentError(
          absl::StrCat("zip compression method ", method_,
                       " is not supported; save it with numpy.savez or numpy.savez_compressed"));
    }
    return archive_->ReadMember(index_, size(), offset, out);
  }

 private:
  std::shared_ptr<Archive> archive_;
  uint64_t index_;
  int method_;
};

}  // namespace

bool IsZip(absl::string_view start) {
  // The second is an archive with no members.
  return absl::StartsWith(start, "PK\x03\x04") || absl::StartsWith(start, "PK\x05\x06");
}

absl::StatusOr<std::vector<ZipMember>> OpenZip(std::shared_ptr<const ByteSource> archive) {
  // libzip would take this for an archive with no members.
  if (archive->size() == 0) return absl::InvalidArgumentError("the file is empty");
  // The members must fit the archive together. Overlapping ones would let a small file claim any
  // amount of memory.
  uint64_t unclaimed = archive->size();
  const auto reader = std::make_shared<Archive>(std::move(archive), nullptr);
  HP_RETURN_IF_ERROR(InContext("the zip archive is damaged or truncated", reader->Open()));
  std::vector<ZipMember> members;
  for (int64_t i = 0; i < zip_get_num_entries(reader->zip(), 0); ++i) {
    zip_stat_t info;
    if (zip_stat_index(reader->zip(), i, 0, &info) != 0) return reader->Failure();
    const uint64_t ratio = info.comp_method == ZIP_CM_STORE ? 1 : kMaxDeflateRatio;
    if (info.comp_size > unclaimed || info.size > info.comp_size * ratio) {
      return absl::InvalidArgumentError(
          absl::StrCat("the zip member ", QuoteFileText(info.name), " claims ", info.size,
                       " bytes, which is more than the archive can hold"));
    }
    unclaimed -= info.comp_size;
    members.push_back({info.name, std::make_unique<MemberSource>(reader, info)});
  }
  return members;
}

absl::Status WriteZip(std::span<const NewZipMember> members, OutputFile& file) {
  // libzip would write no bytes at all, which is no archive.
  if (members.empty()) return absl::InvalidArgumentError("there is nothing to write");
  Archive writer(nullptr, &file);
  HP_RETURN_IF_ERROR(writer.Open());
  for (const NewZipMember& member : members) {
    std::vector<zip_buffer_fragment_t> fragments;
    for (const auto piece : {std::as_bytes(std::span(member.header)), member.body}) {
      // The const_cast is safe, because libzip only reads the fragments.
      auto* const data = reinterpret_cast<zip_uint8_t*>(const_cast<std::byte*>(piece.data()));
      if (!piece.empty()) fragments.push_back({data, piece.size()});
    }
    zip_source_t* const source =
        zip_source_buffer_fragment(writer.zip(), fragments.data(), fragments.size(), /*freep=*/0);
    if (source == nullptr) return writer.Failure();
    const int64_t index = zip_file_add(writer.zip(), member.name.c_str(), source, ZIP_FL_ENC_UTF_8);
    if (index < 0) zip_source_free(source);
    if (index < 0 || zip_set_file_compression(writer.zip(), index, ZIP_CM_STORE, 0) != 0) {
      return InContext(QuoteFileText(member.name), writer.Failure());
    }
  }
  return writer.Close();
}

}  // namespace halfpipe
