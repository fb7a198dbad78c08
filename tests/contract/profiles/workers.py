import tenure
from tests.protocol.hosts import CONTRACT_APP


def runtime(request, folder, **settings):
    return tenure.open(CONTRACT_APP, home=folder / "home", workers=2, **settings)
