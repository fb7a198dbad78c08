from tests.support.fixtures import world as world
from tests.support.threads import few_threads as few_threads
from tests.support.threads import hang as hang
from tests.support.threads import slow_start as slow_start
