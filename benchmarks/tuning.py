"""Each plausible configuration of each peer, from which `compare` takes the best."""

from collections.abc import Callable
from typing import Any

from benchmarks.compare import latency, throughput
from benchmarks.harness import Benchmark, Case

_Configurations = dict[str, list[dict[str, Any]]]

_SQLITE: _Configurations = {
    "dbos": [
        {"threads": 1, "wal": False},
        *({"threads": threads} for threads in (1, 2, 8)),
        *({"pool": pool} for pool in (2, 20)),
    ],
    "langgraph": [{"threads": threads} for threads in (0, 1, 2, 8)],
    "temporal": [
        {"server": "temporal"},
        {"server": "temporal", "slots": 10},
        {"server": "temporal", "eager": False},
    ],
}
_POSTGRES: _Configurations = {
    "dbos": [*({"threads": threads} for threads in (1, 2, 4, 16)), {"pool": 4}, {"pool": 20}],
    "langgraph": [{"threads": 1}, {"threads": 4}, {"pool": 1}, {"pool": 4}, {"pool": 20}],
}
_RESTATE: _Configurations = {
    "restate": [
        {},
        {"embedded": True},
        {"workers": 2},
        {"settings": {"partitions": 4}},
        {"settings": {"retention": "1d"}},
    ]
}
_ALONE: _Configurations = {
    "dbos": [{"threads": 0}, {"threads": 1}],
    "langgraph": [{"threads": 0}, {"threads": 1}],
    "temporal": [{"server": "temporal", "eager": eager} for eager in (True, False)],
}


def _benchmark(
    name: str, title: str, measure: Callable[..., Any], systems: _Configurations, **shared: Any
) -> Benchmark:
    cases = []
    for system, configurations in systems.items():
        for options in configurations:
            settings = [f"{key}={value}" for key, value in options.items() if key != "server"]
            label = " ".join([system, *settings])
            cases.append(Case(label, measure, system=system, **options, **shared))
    return Benchmark(name, title, cases, default=False, isolated="restate" in systems)


BENCHMARKS = [
    _benchmark("sqlite", "Peers: workload W on SQLite", throughput, _SQLITE),
    _benchmark(
        "postgres", "Peers: workload W on PostgreSQL", throughput, _POSTGRES, server="postgres"
    ),
    _benchmark("alone", "Peers: one turn alone", latency, _ALONE),
    _benchmark("restate", "Restate: workload W", throughput, _RESTATE, server="restate"),
    _benchmark("restate-alone", "Restate: one turn alone", latency, _RESTATE, server="restate"),
]
