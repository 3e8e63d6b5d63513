from contextlib import ExitStack

import pytest

from kerolox.testing import LocalCluster
from tests.access.support import SECRETS, SETTINGS, write_certificate
from tests.stock.drivers import (
    ClientError,
    Clients,
    by_body,
    fresh_name,
    numbered,
    run_go,
    run_java,
    run_java_4,
)

RUN = {
    "java": run_java,
    "java_binary": lambda home: run_java(home, "-Drocketmq.serialize.type=ROCKETMQ"),
    "go": run_go,
}
SHOP = {"user": "shop", "secret": SECRETS["shop"]}


@pytest.fixture(scope="module", params=RUN)
def driver(request, tmp_path_factory):
    with RUN[request.param](tmp_path_factory.mktemp(request.param)) as driver:
        yield driver


@pytest.fixture
def clients(guarded, driver):
    with ExitStack() as cleanup:
        servers = [guarded[guarded.slaves()[0]].client]
        yield lambda topic, **options: Clients(cleanup, driver, servers, topic, **options)


def test_a_user_sends_and_consumes_with_no_right_but_its_topic_and_group(guarded, clients):
    refusals_before = guarded.logs(1000).count("Refused a client")
    shop = clients(fresh_name("shop-topic"), **SHOP)
    producer = shop.producer()
    sent = []
    for mode in ("sync", "async", "batch", "one_way"):
        sent += producer.send(numbered(2, label=f"{mode}-é"), mode)
    for consumer in shop.push_consumer(fresh_name("billing")), shop.pull_consumer(fresh_name("billing")):
        assert consumer.receive_all(sent) == by_body(sent)
    assert guarded.logs(1000).count("Refused a client") == refusals_before


def test_a_security_token_is_accepted_whether_or_not_the_client_signs_it(clients):
    (sent,) = clients("audit-tokens", **SHOP, token="anything").producer().send(numbered(1))
    assert sent.id


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "the request is not signed"),
        (SHOP | {"secret": "wrong"}, "its secret key is wrong"),
        (SHOP, "may not send to 'payroll'"),
    ],
)
def test_a_refused_send_tells_the_application_why(clients, options, expected):
    with pytest.raises(ClientError, match=expected):
        clients("payroll", **options).producer().send(numbered(1))


@pytest.mark.parametrize("version", ["4.9.8", pytest.param("4.9.3", marks=pytest.mark.soak)])
def test_java_4_signs_its_sends_pulls_and_look_ups(guarded, tmp_path, version):
    with run_java_4(tmp_path, version) as java, ExitStack() as cleanup:
        shop = Clients(cleanup, java, [guarded["a"].client], fresh_name("shop-topic"), **SHOP)
        producer = shop.producer()
        sent = producer.send(numbered(2))
        assert shop.push_consumer(fresh_name("billing")).receive_all(sent) == sent
        assert producer.find_by_key(sent[1].keys) == [sent[1]]
        assert producer.find_by_id(sent[0].unique_id) == sent[0]


def test_java_sends_consumes_looks_up_and_traces_over_tls(tmp_path):
    tracer = {
        "secret": SECRETS["shop"],
        "write": ["RMQ_SYS_TRACE_TOPIC"],
        "admin": ["shop-*"],
        "groups": "b*",
    }
    settings = SETTINGS | {"tls": write_certificate(tmp_path), "users.shop": tracer}
    # Out of its test mode, the client checks the node's certificate.
    properties = ["enable=true", "test.mode.enable=false", "client.authServer=true"]
    properties.append(f"client.trustCertPath={settings['tls']['ca']}")
    with (
        LocalCluster(1, settings=settings) as cluster,
        run_java(tmp_path, *(f"-Dtls.{each}" for each in properties)) as java,
        ExitStack() as cleanup,
    ):
        servers = [cluster["a"].client]
        shop = Clients(cleanup, java, servers, "shop-orders", **SHOP, trace=True)
        producer = shop.producer()
        sent = producer.send(numbered(3))
        assert shop.push_consumer("billing").receive_all(sent) == sent
        assert producer.find_by_id(sent[0].id) == sent[0]
        assert producer.find_by_key(sent[1].keys) == [sent[1]]
        root = Clients(cleanup, java, servers, "RMQ_SYS_TRACE_TOPIC", user="root", secret=SECRETS["root"])
        assert b"shop-orders" in root.reader().read_from(0, 0)[0].body
        assert cluster.problems() == []
        assert "Refused" not in cluster.logs()
