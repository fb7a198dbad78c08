import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import tenure
from tenure.observability.meters import Histogram
from tests.observability.support import ask, get, host_of
from tests.protocol.hosts import ROOT
from tests.support.servers import program
from tests.support.waiting import eventually

OPS = ROOT / "ops"
ALERTS = yaml.safe_load((OPS / "alerts.yml").read_text())["groups"][0]["rules"]
QUERIES = [
    target["expr"].replace("$__rate_interval", "1m").replace("$instance", ".*")
    for panel in json.loads((OPS / "dashboard.json").read_text())["panels"]
    for target in panel["targets"]
]

# For each alert, series that should raise it. `{}` is filled with a bad value, or a good one.
SYMPTOMS = {
    "TenureDown": ({'up{job="tenure"}': "{}x300"}, 0, 1),
    "TenureNotReady": ({'tenure_capability_up{required="true"}': "{}x300"}, 0, 1),
    "TenureInvariantBroken": ({"tenure_invariant_violations_total": "0x295 {}x5"}, 1, 0),
    "TenureDegraded": ({'tenure_capability_up{required="false"}': "{}x300"}, 0, 1),
    "TenureActorsRestarting": ({'tenure_restarts_total{actor="session"}': "0+{}x300"}, 2, 0.5),
    "TenureTurnsFailing": (
        {
            'tenure_turns_total{outcome="failed"}': "0+{}x300",
            'tenure_turns_total{outcome="succeeded"}': "0+100x300",
        },
        20,
        5,
    ),
    "TenureInputsRejected": ({'tenure_rejections_total{code="RATE_LIMITED"}': "0+{}x300"}, 1, 0),
    "TenureBacklog": ({"tenure_backlog_sessions": "0x280 {}"}, "5x20", "5x3 0x17"),
    "TenureCommitsSlow": (
        {
            'tenure_append_seconds_bucket{le="0.1"}': "0+{}x300",
            'tenure_append_seconds_bucket{le="0.5"}': "0+100x300",
            'tenure_append_seconds_bucket{le="+Inf"}': "0+100x300",
        },
        80,
        99,
    ),
    "TenureDecisionsWaiting": ({"tenure_pending_decisions": "1x200 {} 1x100"}, 1, 0),
}


def promtool(*arguments, stdin=None):
    line = [program("promtool"), *arguments]
    done = subprocess.run(line, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def samples(text):
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


@pytest.fixture
async def scraped(home):
    """A turn that succeeded, one that failed, and one that waits with an input behind it."""
    async with host_of(home, listen="127.0.0.1:0") as host, tenure.connect(home=home) as runtime:
        await ask(runtime, "say hi", "margaret")
        await ask(runtime, "fail now", "failing")
        await runtime.session("asking").send("ask why")
        await eventually(runtime.pending)
        await runtime.session("asking").send("say more")
        await runtime.session("asking").send("say less", policy="reject")
        await runtime.kill("/timers")
        await eventually(lambda: host.meters.restarts["timers"])
        await get(f"{host.serving.url}/readyz")
        token = json.loads((home / "endpoint.json").read_text())["token"]
        return (await get(f"{host.serving.url}/metrics", token)).text


async def test_the_figures_are_those_of_the_work_done(scraped):
    found = samples(scraped)
    expected = {
        ("tenure_host_state", "Ready"): 1,
        ("tenure_turns_total", "succeeded"): 1,
        ("tenure_turns_total", "failed"): 1,
        ("tenure_inputs_total", "admitted"): 3,
        ("tenure_inputs_total", "queued"): 1,
        ("tenure_rejections_total", "CONFLICT"): 1,
        ("tenure_restarts_total", "timers"): 1,
        ("tenure_sessions", "IDLE"): 1,
        ("tenure_sessions", "FAILED"): 1,
        ("tenure_sessions", "WAITING_APPROVAL"): 1,
        ("tenure_queued_inputs",): 1,
        ("tenure_pending_decisions",): 1,
        ("tenure_capability_up", "store", "true"): 1,
        ("tenure_admission_seconds_count",): 5,
        ("tenure_turn_seconds_bucket", "+Inf"): 2,
        ("tenure_readiness_seconds_count",): 1,
    }
    assert {key: found.get(key) for key in expected} == expected
    assert all(found[f"tenure_{each}_seconds_sum",] > 0 for each in ("append", "load", "request"))
    assert "margaret" not in scraped and "default" not in scraped


async def test_promtool_accepts_them_and_each_is_documented(scraped):
    promtool("check", "metrics", stdin=scraped)
    page = (ROOT / "docs/reference/metrics.md").read_text()
    names = re.findall(r"^# TYPE (?!tenure_process_)(\S+)", scraped, re.MULTILINE)
    assert [name for name in names if f"`{name}`" not in page] == []


async def test_the_alerts_and_the_dashboard_ask_only_for_metrics_that_exist(scraped):
    used = set(re.findall(r"tenure_\w+", " ".join([*QUERIES, *(a["expr"] for a in ALERTS)])))
    assert used and used <= {name for name, *_ in samples(scraped)}
    rules = [{"record": f"panel:{n}", "expr": query} for n, query in enumerate(QUERIES)]
    Path("panels.yml").write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    promtool("check", "rules", "panels.yml", OPS / "alerts.yml")
    promtool("check", "config", "--syntax-only", OPS / "prometheus.yml")


def test_each_alert_fires_on_its_symptom_and_not_without_it():
    def case(alert, value, firing):
        series = [{"series": k, "values": v.format(value)} for k, v in SYMPTOMS[alert][0].items()]
        count = f'count(ALERTS{{alertname="{alert}",alertstate="firing"}})'
        expected = [{"labels": "{}", "value": 1}] if firing else []
        check = {"expr": count, "eval_time": "300m", "exp_samples": expected}
        return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}

    assert list(SYMPTOMS) == [alert["alert"] for alert in ALERTS]
    cases = [
        case(alert, value, value is bad)
        for alert, (_, bad, good) in SYMPTOMS.items()
        for value in (bad, good)
    ]
    Path("t.yml").write_text(json.dumps({"rule_files": [str(OPS / "alerts.yml")], "tests": cases}))
    promtool("test", "rules", "t.yml")


@pytest.mark.parametrize("alert", ALERTS, ids=lambda alert: alert["alert"])
def test_each_alert_has_a_runbook(alert):
    page, anchor = alert["annotations"]["runbook"].split("#")
    assert f"\n## {anchor}\n" in (ROOT / page).read_text().lower()


def test_quantiles_fall_in_the_right_bucket():
    histogram = Histogram()
    assert histogram.describe()["p50"] is None
    for seconds in [0.003] * 90 + [0.07] * 8 + [1e6] * 2:
        histogram.add(seconds)
    found = histogram.describe()
    assert 0.0025 < found["p50"] <= 0.005 and 0.05 < found["p95"] <= 0.1 and found["p99"] == 300
