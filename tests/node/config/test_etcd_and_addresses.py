"""[controller] for etcd, and the addresses that a node advertises."""

import pytest

from kerolox.admin.targets import targets_of
from kerolox.node.config.credentials import load_credentials
from kerolox.node.config.errors import ConfigError
from kerolox.node.config.loader import load_config

HEAD = '[cluster]\nname = "live"\nsecret = "s"\n[access]\nopen_client_port = true\nfull_token = "t"\n'
ETCD = '[controller]\nbackend = "etcd"\n'
SECURE = ETCD + 'endpoints = "https://e:2379"\n'


def node(name, *lines):
    listeners = 'client = "[::]:9876"\npeer = "[::]:9886"\nadmin = "0.0.0.0:8080"\ndata = "/var/lib/kerolox"'
    return "\n".join([f"[nodes.{name}]", 'group = "g"', listeners, f'advertise = "{name}:9876"', *lines, ""])


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "cluster.toml").write_text(HEAD + text)
        return load_config(tmp_path / "cluster.toml")

    return load


def test_nodes_that_listen_on_wildcards_are_found_where_they_say(load):
    lines = ('advertise_peer = "[fd00::{}]:1"', 'advertise_admin = "MQ-{}.example.com:2"')
    cluster = load("".join(node(name, *(line.format(name) for line in lines)) for name in "ab"))
    assert [str(each.peer_address) for each in cluster.nodes.values()] == ["[fd00::a]:1", "[fd00::b]:1"]
    assert str(targets_of(cluster)["b"]) == "mq-b.example.com:2"


def test_etcds_settings_take_effect_and_its_password_is_shown_nowhere(load, tmp_path):
    (tmp_path / "password").write_bytes(b"\xef\xbb\xbfs3cr3t\r\n")
    lines = (
        'endpoints = ["HTTP://e1:2379/", "http://[::1]:2379"]\nuser = "u"\npassword = { file = "password" }'
    )
    cluster = load(f"{node('a')}{ETCD}{lines}")
    access = load_credentials(cluster).etcd
    assert access.endpoints == ("http://e1:2379", "http://[::1]:2379")
    assert (access.prefix, access.user, access.password, access.tls) == (
        "/kerolox/live/",
        "u",
        "s3cr3t",
        None,
    )
    assert "s3cr3t" not in f"{cluster} {access}"
    assert load(f'{node("a")}{SECURE}prefix = "mq"').etcd.prefix == "mq/"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[controller]\nendpoints = ["http://e:2379"]', 'only etcd needs this; write backend = "etcd"'),
        (ETCD + 'endpoints = ["e:2379"]', "'e:2379' is not an endpoint; write each one like"),
        (ETCD + 'endpoints = ["http://e"]', "is not an endpoint"),
        (ETCD + 'endpoints = ["http://u:s3cr3t@e:2379"]', "give it with the keys user and password"),
        (ETCD + 'endpoints = ["http://e:1", "https://e:2"]', "some have TLS and some not"),
        (ETCD + 'endpoints = ["http://e:1"]\nca = "ca.pem"', "controller.ca: the endpoints have no TLS"),
        (SECURE + 'user = "u"', "controller.password: this key is missing"),
        (SECURE + 'key = "k.pem"', "controller.certificate: this key is missing"),
        (SECURE + 'ca = "none.pem"', "none.pem: No such file"),
        (SECURE + 'prefix = ""', "controller.prefix: this is empty"),
        (node("b"), "nodes.b.peer: the other nodes cannot dial [::]:9886; give each node a line like"),
        ('advertise_peer = "0.0.0.0:1"', "nodes.a.advertise_peer: nobody can connect"),
        ('advertise_peer = "x:1"\n' + node("b", 'advertise_peer = "x:1"'), "x:1 is where a is dialled"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(load, text, words):
    with pytest.raises(ConfigError) as caught:
        load_credentials(load(node("a") + text))
    assert words in str(caught.value)
    assert "s3cr3t" not in str(caught.value)
