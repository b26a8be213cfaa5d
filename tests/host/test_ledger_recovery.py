"""How a host recovers the ledger of a dead worker."""

import pytest

from jobdsl.home import Home
from jobdsl.scheduling.pool import Ended
from jobdsl.scheduling.states import State
from jobdsl.workers.ledger import Claim, Ledger, get_boot_id
from jobdsl.workers.local import LocalPool


@pytest.mark.parametrize(("boot", "ended"), [(get_boot_id(), [1, 2]), ("an earlier one", [1, 2, 3])])
def test_the_rest_of_a_batch_runs_again_only_if_it_cannot_have_started(home, boot, ended):
    (home := Home(home)).create()
    ledger = Ledger.open(home.runtime / "dead.ledger")
    ledger.claim(Claim(1, 1, 0, "", ledger.size, 0, "one", 0.0, followers=((2, 1), (3, 1)), boot=boot))
    ledger.append(Ended(1, 1, State.FINISHED))
    ledger.claim(Claim(2, 1, 0, "", ledger.size, 0, "two", 0.0))
    pool = LocalPool(home)
    outcomes = {event.number: event.state for event in pool.poll() if isinstance(event, Ended)}
    pool.close()
    ledger.close()
    assert outcomes == {number: "Finished" if number == 1 else "Error" for number in ended}
