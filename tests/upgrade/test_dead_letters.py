"""Dead letters that this code has moved or discarded, as a node of release 1 then sees them."""

import pytest

from tests.admin.api import texts
from tests.admin.failures import fail
from tests.chaos.support import until
from tests.upgrade.test_from_release_1 import answer, over_wire, switch_over

LETTERS = "/v1/groups/g/dead-letters"


@pytest.mark.soak
def test_release_1_takes_over_letters_that_have_outlived_their_log(make_kerolox_cluster, release_1):
    settings = {"store": {"segment_size": "1MiB", "retention": "4s"}}
    cluster = make_kerolox_cluster(3, settings=settings, start=False)
    cluster["c"].env = release_1
    cluster.start()
    cluster.wait_until_in_sync()
    new, old = cluster["a"], cluster["c"]
    if cluster.master() != "a":
        switch_over(cluster, to="a", through="a")

    async def kill(wire):
        for body in (b"a", b"b", b"c"):
            await fail(wire, (await wire.stored("t", body)).fields["msgId"])
        assert (await wire.commit("t", 3)).code == 0

    def listed(node):
        return answer(node.get(LETTERS))["messages"]

    answer(new.post("/v1/topics", {"name": "t", "queues": 1}), 201)
    over_wire(new, kill)
    ids = [letter["id"] for letter in listed(new)]
    assert answer(new.post(f"{LETTERS}/discard", {"ids": ids[:1]}))["discarded"] == 1
    first_segment = old.data / "commitlog" / ("0" * 20)
    assert first_segment.exists()
    until(lambda: not first_segment.exists(), "the first segment to go")
    assert texts(listed(new)) == texts(listed(old)) == "bc"

    switch_over(cluster, to="c", through="a")
    assert texts(listed(old)) == "bc"
    assert [letter["id"] for letter in listed(new)] == ids[1:]
    assert answer(new.post(f"{LETTERS}/resend", {"all": True, "until": "-1"}))["resent"] == 1
    assert answer(new.post(f"{LETTERS}/resend", {"all": True})) == {"resent": 1, "skipped": 1, "next": None}
    assert answer(new.post(f"{LETTERS}/discard", {"all": True}), 503)["error"] == "not_served"
    assert texts(answer(old.get("/v1/topics/%25RETRY%25g/messages"))["messages"]) == "bc"
