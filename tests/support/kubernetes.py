"""Kubernetes' real API server, on etcd. No controller runs, so it judges objects and starts nothing."""

import contextlib
import http.client
import json
import secrets
import ssl
import subprocess
import time

from tests.support.servers import own_network, program

_IDLE_S = 30  # The server closes a connection that is idle for longer, so a new one is made.
_START_S = 300
_COLLECTIONS = {
    "Namespace": "/api/v1/namespaces",
    "CustomResourceDefinition": "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
    "ServiceAccount": "/api/v1/namespaces/{}/serviceaccounts",
    "ConfigMap": "/api/v1/namespaces/{}/configmaps",
    "Pod": "/api/v1/namespaces/{}/pods",
    "Job": "/apis/batch/v1/namespaces/{}/jobs",
    "NetworkPolicy": "/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies",
    "RayCluster": "/apis/ray.io/v1/namespaces/{}/rayclusters",
    "RayJob": "/apis/ray.io/v1/namespaces/{}/rayjobs",
}


class Refused(Exception):
    pass


class ApiServer:
    def __init__(self, token):
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        # Its certificate is self-signed, and nothing else is in its network.
        unverified = ssl.create_default_context()
        unverified.check_hostname = False
        unverified.verify_mode = ssl.CERT_NONE
        self._connection = http.client.HTTPSConnection("127.0.0.1", 6443, timeout=120, context=unverified)
        self._used_at = time.monotonic()

    def get(self, path):
        return self._request("GET", path, None)

    def create(self, manifest, namespace="default"):
        self._request("POST", _COLLECTIONS[manifest["kind"]].format(namespace), json.dumps(manifest))

    def refusal(self, manifest, namespace):
        """Returns why the server would refuse the object, or None. It is as strict as kubectl, and stores nothing."""
        collection = _COLLECTIONS[manifest["kind"]].format(manifest["metadata"].get("namespace", namespace))
        try:
            self._request("POST", f"{collection}?dryRun=All&fieldValidation=Strict", json.dumps(manifest))
        except Refused as error:
            return json.loads(str(error))["message"]
        return None

    def wait_for(self, path):
        deadline = time.monotonic() + _START_S
        while True:
            try:
                return self.get(path)
            except (OSError, Refused):
                if time.monotonic() > deadline:
                    raise
                self._connection.close()
                time.sleep(0.2)

    def _request(self, method, path, body):
        if time.monotonic() - self._used_at > _IDLE_S:
            self._connection.close()
        self._connection.request(method, path, body, self._headers)
        answer = self._connection.getresponse()
        text = answer.read().decode()
        self._used_at = time.monotonic()
        if answer.status >= 400:
            raise Refused(text)
        return text


@contextlib.contextmanager
def api_server(folder):
    """Starts the server in a network of its own, which the calling thread joins. Its files and logs go to `folder`."""
    token = secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key.pem", "2048"], check=True, capture_output=True)
    etcd = [program("etcd"), "--data-dir=etcd"]
    apiserver = [
        program("kube-apiserver"),
        "--etcd-servers=http://127.0.0.1:2379",
        "--cert-dir=certificates",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # It would not list a loopback address.
        "--allow-privileged",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        "--service-account-key-file=key.pem",
        "--service-account-signing-key-file=key.pem",
        "--service-account-issuer=https://localhost",
        "--service-cluster-ip-range=10.96.0.0/24",
    ]
    with own_network(), _running(etcd, folder), _running(apiserver, folder):
        server = ApiServer(token)
        server.wait_for("/readyz")
        yield server


@contextlib.contextmanager
def _running(command, folder):
    with (
        (folder / f"{command[0].name}.log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            yield
        finally:
            process.kill()
