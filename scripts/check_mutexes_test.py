import pytest
from check_mutexes import violations


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("  mutable Mutex mutex_;\n  int count_ ABSL_GUARDED_BY(mutex_);", None),
        ("  Mutex& SharedMutex();  // not a std::mutex", None),
        ("  Mutex a_;\n  Mutex b_;\n  int count_ ABSL_GUARDED_BY(a_);", "GUARDED_BY(b_)"),
        ("  std::shared_mutex mutex_;", "has std::shared_mutex"),
        ("  std::condition_variable wake_;", "has std::condition_variable"),
    ],
)
def test_sources(tmp_path, source, complaint):
    (tmp_path / "a.h").write_text(source)
    found = list(violations(tmp_path / "a.h"))
    assert [complaint in line for line in found] == ([True] if complaint else [])
