from pathlib import Path

import pytest
from check_layers import crowded_folders, violations

HEADERS = [
    "kernels/tensor/include/halfpipe/half.h",
    "kernels/simd/include/halfpipe/convert.h",
    "kernels/compiler/plan/plan.h",
    "kernels/cuda/cuda_devices.h",
    "kernels/cuda/testing/fake.h",
    "kernels/cpu/tape/walk.h",
    "proto/convert.h",
    "server/store/store.h",
    "server/schedule/policy.h",
    "server/rpc/service.h",
]


@pytest.mark.parametrize(
    ("file", "include", "complaint"),
    [
        ("kernels/cpu/a.cc", '"kernels/compiler/plan/plan.h"', None),
        ("kernels/simd/lanes/a.cc", "<hwy/highway.h>", None),
        ("client/a.cc", '"halfpipe/half.h"', None),
        ("server/main.cc", '"server/rpc/service.h"', None),
        ("server/main.cc", '"kernels/cuda/cuda_devices.h"', None),
        ("kernels/ops/a.cc", '"kernels/compiler/plan/plan.h"', "before it"),
        ("kernels/ops/a.cc", '"../compiler/plan/plan.h"', "before it"),
        ("kernels/ops/a.cc", '"halfpipe/convert.h"', "before it"),
        ("server/store/a.cc", '"server/schedule/policy.h"', "before it"),
        ("server/schedule/a.cc", '"server/rpc/service.h"', "before it"),
        ("server/store/a.cc", '"proto/convert.h"', "without gRPC"),
        ("client/a.cc", '"kernels/compiler/plan/plan.h"', "part of the SDK"),
        ("kernels/cpu/a.cc", '"hwy/highway.h"', "Highway"),
        ("kernels/cpu/a.cc", "<cuda.h>", "CUDA"),
        ("kernels/cuda/a.cc", '"halfpipe/v1/compute.pb.h"', "protobuf"),
        ("kernels/cpu/a.cc", '"kernels/cpu/tape/walk.h"', None),
        ("kernels/cpu/common/a.cc", '"kernels/cpu/tape/walk.h"', "before it"),
        ("kernels/compiler/syntax/a.cc", '"kernels/compiler/plan/plan.h"', "before it"),
        ("kernels/cuda/a_test.cc", '"kernels/cuda/testing/fake.h"', None),
        ("server/main.cc", '"kernels/cuda/testing/fake.h"', "only tests"),
        ("kernels/new/a.cc", "<vector>", "not among the layers"),
    ],
)
def test_includes(tmp_path, monkeypatch, file, include, complaint):
    monkeypatch.chdir(tmp_path)
    for path in map(Path, [*HEADERS, file]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#include {include}\n")
    found = list(violations(Path(file)))
    assert [complaint in line for line in found] == ([True] if complaint else [])


def test_a_folder_holds_25_sources_beside_its_tests(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = Path("kernels/cpu")
    folder.mkdir(parents=True)
    for number in range(25):
        (folder / f"{number}.cc").touch()
        (folder / f"{number}_test.cc").touch()
    assert list(crowded_folders([folder / "0.cc"])) == []
    (folder / "one_more.h").touch()
    assert ["has 26 source files" in line for line in crowded_folders([folder / "0.cc"])] == [True]
