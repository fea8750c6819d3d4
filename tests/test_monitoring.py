"""The dashboard and the alert rules, against a real server. promtool's checks are in scripts/."""

import re

import halfpipe
import pytest
from harness import ROOT, Server, free_address, scrape

FOLDER = ROOT / "deploy/monitoring"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Each metric's name, with the names of its labels."""
    folder, address = tmp_path_factory.mktemp("monitored"), free_address()
    (folder / "one.hp").write_text("f32(1)")
    flags = [f"--programs={folder}", f"--data_dir={folder}/data", f"--metrics_listen={address}"]
    with Server(*flags) as server:
        server.run(halfpipe.Named("one"), store={"result": "one"})
        return {s.split("{")[0]: set(re.findall(r'(\w+)="', s)) for s in scrape(address)}


@pytest.mark.parametrize("file", ["dashboard.json", "alerts.yaml"])
def test_every_metric_and_label_is_exported(exported, file):
    selectors = re.findall(r"(halfpipe_\w+)(\{.*?\})?", (FOLDER / file).read_text())
    assert len(selectors) >= 10
    for name, matchers in selectors:
        assert name in exported
        # Prometheus adds these two.
        assert set(re.findall(r"(\w+)[=!]", matchers)) <= exported[name] | {"job", "instance"}, name


def test_every_alert_has_a_unit_test():
    alerts = re.findall(r"- alert: (\w+)", (FOLDER / "alerts.yaml").read_text())
    assert alerts == re.findall(r"- alertname: (\w+)", (FOLDER / "alerts_test.yaml").read_text())
