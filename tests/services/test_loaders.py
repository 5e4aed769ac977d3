import pytest
from lab.notebooks.outages import LOADERS, SUPPLY

from lab.trials.faults import campaign
from lab.trials.faults.checks import judge
from lab.trials.faults.schedule import parse

FAMILIES = {
    "BlindRetry": "network",
    "LookBeforeRetry": "network",
    "EarlyAcknowledgement": "kill",
    "Reload": "reader",
    "AsynchronousCommit": "power",
}


@pytest.fixture
def mistakes(services):
    from lab.notebooks.postgres_loaders import MISTAKES

    return {name: parse(text, supply=SUPPLY) for name, text in MISTAKES.items()}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_mistake_is_convicted_under_its_family(mistakes, name):
    (history,) = campaign.run(f"{LOADERS}:{name}", [mistakes[name]])
    assert (judge(history).breaks_promise, judge(history).families) == (True, [FAMILIES[name]])


def test_the_careful_loader_passes_the_same_schedules(mistakes):
    assert [judge(history).why for history in campaign.run(LOADERS, mistakes.values())] == [""] * len(FAMILIES)
