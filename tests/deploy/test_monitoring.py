"""A real Prometheus scrapes a real daemon, and answers the dashboard's queries."""

import json
import re
import urllib.parse

import pytest
import yaml
from conftest import ROOT, eventually, get, run

MONITORING = ROOT / "deploy/monitoring"
METRIC = re.compile(r"\bkvdepot_[a-z_]+")


@pytest.fixture
def daemon(start_daemon, folder):
    disk = ["--disk-path", folder / "disk", "--disk-size", "64MiB"]
    daemon = start_daemon("--tcp-metrics", "127.0.0.1:0", *disk)
    daemon.cli("quota", "default", "8MiB")
    run("round_trip", daemon.socket)
    return daemon


def test_promtool_accepts_the_settings_and_each_alert_fires_for_its_fault():
    run("promtool", "check", "config", MONITORING / "prometheus.yaml")
    run("promtool", "test", "rules", ROOT / "tests/deploy/alerts_test.yaml")


def test_promtool_accepts_the_metrics_and_the_docs_and_alerts_name_those_that_exist(daemon):
    page = get(f"http://{daemon.cli('status')['metrics_address']}/metrics")
    run("promtool", "check", "metrics", input=page)
    families = set(re.findall(r"^# TYPE (\w+)", page, re.MULTILINE))
    assert set(METRIC.findall((ROOT / "docs/monitoring.md").read_text())) == families
    assert set(METRIC.findall((MONITORING / "alerts.yaml").read_text())) <= set(
        METRIC.findall(page)
    )


def test_prometheus_scrapes_it_and_every_query_of_the_dashboard_has_an_answer(
    daemon, folder, start
):
    settings = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
    settings["global"]["scrape_interval"] = "200ms"
    settings["rule_files"] = [str(MONITORING / "alerts.yaml")]
    target = daemon.cli("status")["metrics_address"]
    settings["scrape_configs"][0]["static_configs"][0]["targets"] = [target]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(settings))
    log = folder / "log"
    with log.open("w") as errors:
        start(
            "prometheus",
            f"--config.file={folder / 'prometheus.yaml'}",
            f"--storage.tsdb.path={folder / 'data'}",
            "--web.listen-address=127.0.0.1:0",
            stderr=errors,
        )
    eventually(lambda: "ready to receive web requests" in log.read_text())
    address = eventually(lambda: re.search(r'"Listening on" address=(\S+)', log.read_text()))[1]

    def query(text):
        answer = get(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': text})}")
        return [series["value"][1] for series in json.loads(answer)["data"]["result"]]

    eventually(lambda: query('count_over_time(kvdepot_ready{job="kvdepot"}[1m]) > 2'))
    assert query("sum(kvdepot_hit_tokens_total)") == ["32"]
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(queries) > 10
    for text in queries:
        assert query(text.replace("$instance", ".*").replace("$__rate_interval", "1m")), text
    for name in METRIC.findall(json.dumps(dashboard)):
        assert query(name), name
