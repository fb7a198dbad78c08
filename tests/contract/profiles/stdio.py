import tenure
from tests.protocol.hosts import CONTRACT_APP, ROOMY


def runtime(request, folder, **settings):
    return tenure.spawn(CONTRACT_APP, home=folder / "home", **ROOMY | settings)
