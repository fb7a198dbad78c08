import tenure
from tests.contract.agents import AGENTS


def runtime(request, folder, **settings):
    return tenure.open(AGENTS, home=folder / "home", **settings)
