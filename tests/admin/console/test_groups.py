"""The console on a cluster of two replica groups."""

from playwright.sync_api import expect

from tests.admin.console.driver import member, post


def test_queues_are_named_by_group_and_a_missing_group_shows(console, make_kerolox_cluster):
    cluster = make_kerolox_cluster(1, groups=2, witnesses=1)
    node = cluster["c"]
    post(node, "topics", name="orders", queues=2)
    page = console.open(node)
    expect(console.card("Nodes of broker-b")).to_contain_text("master")
    expect(console.card("Witnesses").get_by_role("listitem")).to_have_count(1)

    console.open(node, "#/topics/orders")
    expect(console.main).to_contain_text("2 × 2 replica groups")
    for queue in ("broker-a/1", "broker-b/1"):
        console.button("Send a message").click()
        console.fill(body=f"for {queue}", queue=queue)
        console.button("Send").click()
        expect(page.locator("#toast")).to_contain_text(f"Stored in queue {queue} at offset 0")
    page.get_by_role("link", name="Queue 1").last.click()
    expect(console.main.locator("tbody tr")).to_have_count(1)
    expect(console.main.locator("tbody")).to_contain_text("for broker-b/1")
    assert "for broker-b/1" in console.run_shown_command(console.main)

    with member(cluster["a"], "billing", "orders"), member(cluster["b"], "billing", "orders"):
        console.open(node, "#/groups/billing")
        expect(console.card("Offsets").locator("tbody tr")).to_have_count(4)
        console.button("Seek").click()
        console.fill(queue="broker-b/1", to="latest")
        page.keyboard.press("Enter")
        expect(console.dialog.locator("tbody tr")).to_have_count(1)
        console.button("Seek").click()
        expect(page.locator("#toast")).to_contain_text("in 1 queue")
    assert node.get("/v1/groups/billing")[1]["lag_messages"] == 1

    cluster.kill("b")
    console.open(node, "#/topics/orders/browse")
    expect(console.main).to_contain_text("Incomplete: there is no answer from broker-b")
    expect(console.main.locator("tbody")).to_contain_text("for broker-a/1")
