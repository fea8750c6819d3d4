import pytest
from check_skips import complaints

EXPECTED = {"no IPv6": ["asan"]}


@pytest.mark.parametrize(
    ("stage", "cases", "complaint"),
    [
        ("test", "<testcase/>", None),
        ("asan", '<testcase><skipped message="no IPv6"/></testcase>', None),
        ("asan", '<testcase><skipped message="a.cc:7&#x0A;no IPv6"/></testcase>', None),
        ("test", '<testcase><skipped message="no IPv6"/></testcase>', "no IPv6"),
        ("asan", '<testcase><skipped message="no grpcurl"/></testcase>', "no grpcurl"),
        ("asan", "<testcase><skipped/></testcase>", "was skipped"),
        ("asan", '<testcase status="notrun"/>', "disabled"),
        ("asan", "", "ran no test"),
    ],
)
def test_reports(tmp_path, stage, cases, complaint):
    (tmp_path / "a.xml").write_text(f"<testsuites><testsuite>{cases}</testsuite></testsuites>")
    found = list(complaints(stage, tmp_path, EXPECTED))
    assert [complaint in line for line in found] == ([True] if complaint else [])


def test_a_stage_without_reports_fails(tmp_path):
    assert ["no test report" in line for line in complaints("test", tmp_path, EXPECTED)] == [True]
