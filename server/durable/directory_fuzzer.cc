// Starts from a data directory that the input has made. Its first byte picks one of two ways.
//
// Even: the rest damages a directory that a server left when it was killed. Each four bytes are a
// file, a 16-bit offset and a mask to XOR there, or with a mask of 0 to cut the file off there.
// Whatever then opens must hold what one of the server's commits did.
//
// Odd: the rest is rows for the catalogue. They get the right checksums, which damage never would,
// so they reach the code behind those checks.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <iterator>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "server/durable/load_directory.h"
#include "server/durable/testing/contents.h"
#include "server/durable/testing/image.h"

namespace halfpipe::durable {
namespace {

void Require(bool condition) {
  if (!condition) std::abort();
}

class Input {
 public:
  explicit Input(std::span<const uint8_t> bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }
  // 0 after the end.
  int64_t Byte() {
    const Bytes byte = Take(1);
    return byte.empty() ? 0 : std::to_integer<int64_t>(byte[0]);
  }
  // A byte, scaled by a power of two that the byte before it gives.
  int64_t Number() {
    const int64_t shift = Byte() % 64;
    return static_cast<int64_t>(static_cast<uint64_t>(Byte()) << shift);
  }
  Bytes Take(size_t count) {
    const auto taken = rest_.first(std::min(count, rest_.size()));
    rest_ = rest_.subspan(taken.size());
    return std::as_bytes(taken);
  }

 private:
  std::span<const uint8_t> rest_;
};

struct Sample {
  Image image;
  std::vector<Contents> commits;
};

// Its first commit is in the database, and the others are in the log.
Sample MakeSample() {
  const ScratchFolder folder;
  const char key = 0;
  Sample sample{{}, {Contents()}};
  for (int session = 0; session < 2; ++session) {
    const auto directory = *DataDirectory::Lock(folder.path());
    std::map<std::string, int64_t> storages;
    Require(ReadContents(*directory, &storages).ok() && directory->BeginWriting().ok());
    const auto commit = [&](auto make) {
      Edit edit(*directory, sample.commits.back());
      Require(make(edit).Commit().ok());
      sample.commits.push_back(edit.after());
    };
    if (session == 0) {
      commit([&](Edit& edit) {
        return edit.Put("t", Noise(kMostInlineBytes + 1, 1), &key).Put("a", "abc").Put("b", "");
      });
      continue;
    }
    directory->SetKey(storages["t"], &key);
    commit([&](Edit& edit) { return edit.Scatter("t", {3, 1}, "wxyz", &key); });
    commit([&](Edit& edit) { return edit.Append("t", "tail", "longer", &key).Erase("a"); });
    sample.image = ReadImage(folder.path());
  }
  sample.commits.erase(sample.commits.begin());
  return sample;
}

void Damage(Input& input, const std::string& path) {
  static const Sample sample = MakeSample();
  constexpr std::array kFiles = {"catalogue.db", "catalogue.db-wal", "pieces/000000000001.bin"};
  Image image = sample.image;
  while (!input.empty()) {
    std::string& file = image.at(kFiles[input.Byte() % kFiles.size()]);
    const int64_t low = input.Byte();
    const int64_t offset = low + 256 * input.Byte();
    const int64_t mask = input.Byte();
    if (offset >= std::ssize(file)) continue;
    file[offset] = static_cast<char>(file[offset] ^ mask);
    if (mask == 0) file.resize(offset);
  }
  WriteImage(image, path);
  const absl::StatusOr<Contents> found = ReadContents(path);
  Require(!found.ok() || std::ranges::count(sample.commits, *found) > 0);
}

// A tensor: an even byte, a storage, a name, a dtype, a rank, and a Number() for each axis.
// A piece: an odd byte, whose next bit asks for a file, a storage, a Number() for the offset, a
// count of ranges, a size, and the payload.
absl::Status AddRows(Input& input, Catalogue& catalogue, PieceFolder& files) {
  for (int64_t id = 1; !input.empty(); ++id) {
    const int64_t kind = input.Byte();
    const int64_t storage = input.Byte();
    if (kind % 2 == 0) {
      NamedType tensor{{static_cast<char>(input.Byte())}, {static_cast<DType>(input.Byte() % 8)}};
      tensor.type.shape.resize(input.Byte() % kMaxRank);
      for (int64_t& size : tensor.type.shape) size = input.Number();
      if (CheckShape(tensor.type.shape).ok()) catalogue.AddTensor(tensor, storage).IgnoreError();
      continue;
    }
    Piece piece{{}, id, storage, (kind & 2) != 0 ? id : 0};
    piece.offset = input.Number();
    piece.ranges = input.Byte();
    piece.bytes = input.Byte();
    const Bytes payload = input.Take(piece.bytes);
    piece.checksum = Checksum(payload);
    if (piece.file != 0) HP_RETURN_IF_ERROR(files.WriteAs(piece.file, payload));
    HP_RETURN_IF_ERROR(catalogue.AddPiece(piece, piece.file != 0 ? Bytes() : payload));
  }
  return absl::OkStatus();
}

void Forge(Input& input, const std::string& path) {
  WriteImage({}, path);
  PieceFolder files(path);
  Require(Catalogue::Create(path).ok() && files.Prepare({}).ok());
  Catalogue catalogue = *Catalogue::Open(path, Database::Access::kWrite);
  Require(catalogue.Transact([&] { return AddRows(input, catalogue, files); }).ok());
}

void Fuzz(Input input) {
  static const ScratchFolder folder;
  const std::string path = folder / "data";
  (input.Byte() % 2 == 0 ? Damage : Forge)(input, path);
  const Image before = ReadImage(path);
  {
    MemoryBudget budget(64 * kMiB);
    TensorStore store(budget);
    LoadDirectory(**DataDirectory::Lock(path), budget, store).IgnoreError();
  }
  Require(ReadImage(path) == before);
}

}  // namespace
}  // namespace halfpipe::durable

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  halfpipe::durable::Fuzz(halfpipe::durable::Input({data, size}));
  return 0;
}
