from importlib import import_module

import pytest

from tests.fuzz import TARGETS, past_findings


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_takes_or_refuses_its_seeds_and_all_that_once_broke_it(name):
    target = import_module(f"tests.fuzz.{name}")
    seeds, findings = list(target.seeds()), past_findings(name)
    assert seeds and findings
    with target.fuzzing() as feed:
        for data in seeds + findings:
            feed(data)
