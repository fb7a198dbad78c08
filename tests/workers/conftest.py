from tests.support.fixtures import world as world
