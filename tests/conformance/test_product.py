"""`beer client` and `beer relay` pass every case, and the cases reach every rule."""

import re
import tomllib
from itertools import chain, repeat

import pytest

from beer_flwr.conformance import catalog
from tests.conformance.lagging import lagging
from tests.conformance.support import MANUAL, play, run_documented
from tests.support.processes import ROOT

SUITES = ["client", "relay"]
RULES_OF_BOTH = {"V3", "B1", "B2", "S4"}


def named_rules(suite):
    return {rule for case in catalog.cases(suite) for rule in case.rules}


@pytest.mark.parametrize("suite", SUITES)
def test_the_product_conforms(suite):
    output = run_documented(MANUAL, f"beer conformance {suite} -- beer {suite}")
    assert output.endswith(f"\n{len(catalog.cases(suite))} passed.\n")


@pytest.mark.parametrize(
    ("case", "delays"),
    [
        ("apply", [(0, 0), (0, 0), (0.3, 0)]),  # c hears of the old run when the new has begun
        ("non-neighbour", [(0, 0), (0, 0.3), (0, 0.3)]),  # only a has reported when it is refused
    ],
)
def test_a_right_relay_passes_when_streams_lag(case, delays):
    with lagging(chain(delays, repeat((0, 0))).__next__):
        result = play("relay", case, ["beer", "relay"])
    assert result.verdict == "passed", "\n".join(result.details)


def test_every_rule_has_a_case_and_every_case_a_rule():
    client, relay = map(named_rules, SUITES)
    assert client | relay == set(catalog.rules())
    assert client & relay == RULES_OF_BOTH
    assert all(case.rules for suite in SUITES for case in catalog.cases(suite))


def test_each_must_stands_in_a_rule_with_a_number_of_its_own():
    text = (ROOT / "docs" / "protocol.md").read_text().partition("## 1. Overview")[2]
    numbers = re.findall(r"^- \*\*([A-Z]\d+)\*\* ", text, re.MULTILINE)
    assert numbers == list(catalog.rules())
    assert text.count("MUST") == sum(rule.count("MUST") for rule in catalog.rules().values())


def test_a_rule_of_a_feature_binds_only_those_who_declare_it():
    for suite in SUITES:
        for case in catalog.cases(suite):
            for rule in case.rules:
                features = re.findall(r"^\(feature `(.+?)`\)", catalog.rules()[rule])
                assert set(features) <= set(case.features), case.name


def test_the_manual_lists_the_features():
    for suite in SUITES:
        [row] = re.findall(f"^\\| A {suite} \\|(.*)", MANUAL.text, re.MULTILINE)
        assert sorted(re.findall("`(.+?)`", row)) == catalog.features(suite)


def test_the_manuals_case_is_a_real_one():
    sample = MANUAL.sample("toml")
    [(name, keys)] = tomllib.loads(sample).items()
    assert catalog.Case(name=name, **keys) in catalog.cases("client")
