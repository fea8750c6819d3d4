"""Writes the first inputs of the fuzzer NAME into FOLDER: python3 fuzz_seeds.py NAME FOLDER."""

import codecs
import io
import json
import re
import struct
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

MODELS = [
    "y = layer_norm(h + gelu(h @ net.0.weight.T + net.1.bias) @ net.0.weight, 1, 0)",
    "q = transpose(reshape(h, [2, -1, 4, 12]), [0, 2, 1, 3])\nt = arange(130)\n"
    "y = softmax(where(t[:, None] >= t, q @ q.mT / sqrt(12), -inf)) @ q",
    "s, i = topk(f32(h[0] @ net.1.weight.T) * gain.scale, 10)\ny = net.1.weight[i]\nreturn s, y",
    "e = concat([net.1.weight[ids][None], h[1:, ::2]], axis=1)\ny = mean(rms_norm(e, 1), axis=1)",
]


def compile_seeds() -> Iterator[bytes]:
    """The programs in the tables of the language's tests, and pieces of models."""
    for name in ("language_test.cc", "errors_test.cc", "control_test.cc", "prelude_test.cc"):
        source = (ROOT / "kernels/compiler/expand" / name).read_bytes()
        for literal in re.findall(rb'\{"((?:[^"\\]|\\.)*)",', source):
            yield codecs.decode(literal, "unicode_escape").encode("latin-1")
    yield from map(str.encode, MODELS)


def npy_seeds() -> Iterator[bytes]:
    integers = "|u1", "|i1", ">i2", "<i4", "<i8", ">u4", "<u8"
    for descr in ("<f2", ">f4", "<f8", "|V2", "|b1", *integers):
        for version, shape, count in ((1, (2, 3), 6), (2, (), 1), (3, (2, 1, 2), 4), (1, (0,), 0)):
            header = repr({"descr": descr, "fortran_order": version == 3, "shape": shape}).encode()
            size = struct.pack("<H" if version == 1 else "<I", len(header))
            data = bytes(count * int(descr[-1]))
            yield b"\x93NUMPY" + bytes([version, 0]) + size + header + data


def npz_seeds() -> Iterator[bytes]:
    """Each array beside a note and a sidecar, stored or deflated, with or without zip64."""
    for index, array in enumerate(npy_seeds()):
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w") as archive:
            for name, contents in {"w.npy": array, "note": b"x", "._w.npy": b"\0\5"}.items():
                info = zipfile.ZipInfo(name)
                info.compress_type = zipfile.ZIP_DEFLATED if index % 3 else zipfile.ZIP_STORED
                with archive.open(info, "w", force_zip64=index % 5 == 0) as member:
                    member.write(contents)
        yield data.getvalue()


def safetensors_seeds() -> Iterator[bytes]:
    widths = {"F16": 2, "BF16": 2, "F32": 4, "F64": 8, "I8": 1, "I64": 8, "BOOL": 1, "F8_E4M3": 1}
    for dtype, width in widths.items():
        entries = {
            "b": {"dtype": dtype, "shape": [2, 3], "data_offsets": [1, 1 + 6 * width]},
            "a": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]},
            "__metadata__": {"format": "pt"},
        }
        header = json.dumps(entries, separators=(",", ":")).encode()
        yield struct.pack("<Q", len(header)) + header + bytes(1 + 6 * width)


def text_seeds() -> Iterator[bytes]:
    yield b'\xef\xbb\xbfa,"b, c"\r\n1, 2.5\r\n\r\n"-3",4e3\r\n,\r\n'
    yield b"sep=;\n1;-0\n9223372036854775807;7\n3;4\n5;6\n99999999999999999999;nan\n"
    yield "true\tfalse\n".encode("utf-16")
    yield b'[[1, 2.5], [-0, "NaN"]]'
    yield b'{"2,1": [[[65520]], [[2049]]], "b": true, "c": {"d": [null]}}'


def field(number: int, body: bytes) -> bytes:
    """A length-delimited protobuf field of under 128 bytes."""
    return bytes([number << 3 | 2, len(body)]) + body


def decode_seeds() -> Iterator[bytes]:
    """An upload of two elements in each encoding, in the first message and as a chunk."""
    for dtype, width in {
        b"f16": 2,
        b"bf16": 2,
        b"f32": 4,
        b"i32": 4,
        b"i64": 8,
        b"bool": 1,
        b"u8": 1,
        b"i8": 1,
    }.items():
        for elements in (field(3, bytes(2 * width)), field(4, struct.pack("<2d", 0, 1))):
            tensor = field(1, dtype) + field(2, bytes([1, 2])) + elements
            start = field(1, field(2, field(1, b"x") + field(2, tensor)))
            chunk = field(2, field(1, b"x") + elements)
            yield b"".join(bytes([len(message)]) + message for message in (start, chunk))


def directory_seeds() -> Iterator[bytes]:
    """server/durable/directory_fuzzer.cc describes both kinds."""
    for file in range(3):
        for offset in (0, 16, 60, 100, 4090, 8192, 12288, 16380, 20470):
            yield struct.pack("<BBHB", 0, file, offset, 1)
    tensor = struct.pack("<BBBBBBB", 0, 1, 97, 6, 1, 0, 4)
    longer = struct.pack("<BBBBBBB", 0, 1, 98, 6, 1, 0, 6)
    run = struct.pack("<BBBBBB", 1, 1, 0, 0, 0, 6) + b"abcdef"
    scattered = struct.pack("<BBBBBBII", 1, 1, 0, 0, 1, 10, 1, 2) + b"XY"
    yield b"\1" + tensor + run
    yield b"\1" + tensor + longer + b"\3" + run[1:] + scattered


SEEDS = {
    "directory": directory_seeds,
    "compile": compile_seeds,
    "npy": npy_seeds,
    "npz": npz_seeds,
    "safetensors": safetensors_seeds,
    "text": text_seeds,
    "decode": decode_seeds,
}

if __name__ == "__main__":
    for index, seed in enumerate(SEEDS[sys.argv[1]]()):
        Path(sys.argv[2], f"seed-{index}").write_bytes(seed)
