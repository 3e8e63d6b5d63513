"""etcd as a careful site runs it: with TLS, client certificates, users, and tokens that expire."""

import itertools
import ssl
from base64 import b64decode, b64encode
from contextlib import closing, contextmanager

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from kerolox.replication.controller.etcd.gateway import EtcdAccess
from kerolox.testing.etcd import LocalEtcd, etcd_remedy
from kerolox.testing.ports import Ports
from kerolox.testing.processes import Processes
from tests.access.support import write_certificate

USER, PASSWORD = "kerolox", "etcd-s3cr3t"
TOKEN_LIFE_S = 2


def encoded(text):
    return b64encode(text if isinstance(text, bytes) else text.encode()).decode()


class GuardedEtcd(LocalEtcd):
    def __init__(self, folder, processes, ports, *, jwt):
        authority = trustme.CA()
        server = write_certificate(folder / "server", authority)
        self.files = write_certificate(folder / "client", authority, "client.example.com")
        self.context = ssl.create_default_context(cafile=self.files["ca"])
        self.context.load_cert_chain(self.files["certificate"], self.files["key"])
        key = serialization.load_pem_private_key(server["key"].read_bytes(), None).public_key()
        public = folder / "public.pem"
        public.write_bytes(
            key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
        )
        signing = f"pub-key={public},priv-key={server['key']},sign-method=ES256"
        options = [
            *("--cert-file", server["certificate"], "--key-file", server["key"]),
            *("--trusted-ca-file", server["ca"], "--client-cert-auth", "--bcrypt-cost", 4),
            *("--auth-token", f"jwt,{signing},ttl={TOKEN_LIFE_S}s" if jwt else "simple"),
        ]
        super().__init__(folder, processes, ports, options=[*map(str, options)], tls=self.context)
        self._numbers = itertools.count()

    def switch_users_on(self, with_our_user):
        rights = {"permType": "READWRITE", "key": encoded("/kerolox/"), "range_end": encoded("/kerolox0")}
        steps = []
        for name in ("root", USER) if with_our_user else ("root",):
            steps += [("user/add", {"name": name, "password": PASSWORD}), ("role/add", {"name": name})]
            steps += [("user/grant", {"user": name, "role": name})]
        if with_our_user:
            steps += [("role/grant", {"name": USER, "perm": rights})]
        for path, body in (*steps, ("enable", {})):
            status, answer = self.call(f"/v3/auth/{path}", body)
            assert status == 200, answer

    def new_access(self):
        prefix = f"/kerolox/{next(self._numbers)}/"
        return EtcdAccess(tuple(self.endpoints), prefix, USER, PASSWORD, self.context)

    def as_root(self, path, **body):
        token = self.call("/v3/auth/authenticate", {"name": "root", "password": PASSWORD})[1]["token"]
        status, answer = self.call(f"/v3/{path}", body, token=token)
        assert status == 200, answer
        return answer

    def get(self, key):
        found = self.as_root("kv/range", key=encoded(key)).get("kvs")
        return found and b64decode(found[0]["value"])

    def put(self, key, value):
        self.as_root("kv/put", key=encoded(key), value=encoded(value))

    def delete(self, key):
        assert self.as_root("kv/deleterange", key=encoded(key))["deleted"] == "1"


@contextmanager
def run_guarded_etcd(folder, *, with_our_user=True, jwt=True):
    if remedy := etcd_remedy():
        pytest.skip(remedy)
    ports = Ports()
    with closing(Processes()) as processes:
        etcd = GuardedEtcd(folder, processes, ports, jwt=jwt)
        etcd.start()
        etcd.switch_users_on(with_our_user)
        yield etcd
    ports.release()
