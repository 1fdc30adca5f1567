"""A user with rights in one namespace, on a host that reaches the API and no pod."""

import json
import shutil
from contextlib import contextmanager
from functools import cached_property

from helpers import SYSTEM_PATH, TESTS, eventually, give_to_user, needs
from places import Place

from kube.layout import ROUTER_HOST
from kube.stub_image import write_stub_image

KINDS = "rayclusters,pods,services,jobs,secrets,configmaps,serviceaccounts,roles,rolebindings"
# nginx in the place of OpenShift's proxies. Like the Gateway it removes the bearer token that it
# has checked; like oauth-proxy, at the root, it puts an Authorization header of its own there.
PROXY = """
daemon off; user root; pid nginx.pid; error_log stderr notice; events {}
http {
  access_log nginx-access.log; client_max_body_size 0; client_body_temp_path nginx-body;
  proxy_temp_path nginx-proxy; fastcgi_temp_path nginx-f; uwsgi_temp_path nginx-u;
  scgi_temp_path nginx-s;
  map $uri $own { ~^/ray/ ""; default "Basic YWxpY2U6"; }
  server {
    listen 443 ssl; ssl_certificate public.crt; ssl_certificate_key private.key;
    if ($http_authorization != "Bearer TOKEN") { return 401 "Log in to OpenShift"; }
    proxy_http_version 1.1;
    proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade;
    proxy_set_header Authorization $own;
    location /ray/team/NAME/ { proxy_pass http://HEAD:8265/; }
    location / { proxy_pass http://HEAD:8265; }
  }
}
"""


class Client(Place):
    site = "openshift"
    uses_stub_image = False  # set by the fixture `stubbed`

    def __init__(self, bed, installed, image):
        self.bed, self.installed = bed, installed
        self.folder = self.home = bed.home
        self.work = self.home / "project"
        shutil.copytree(TESTS.parent / "examples", self.work / "examples")
        shutil.copytree(TESTS / "support/jobs", self.work / "jobs")
        built = self.home / "xdg/cache/launcher/builds" / image.path.parent.name
        others = shutil.ignore_patterns("*.sif*", "*.zst*", "work", ".*")
        shutil.copytree(image.path.parent, built, ignore=others)
        self.archive, self.digest = built / image.path.name, image.manifest.image_digest
        give_to_user(self.home)
        self.registry = f"{bed.start_registry()}/team"
        self.note_objects()

    def enter(self, host):
        return [*self.bed.enter(), f"SSL_CERT_FILE={self.bed.authority}"]

    @cached_property
    def image(self):
        """By its tag."""
        self.launcher("push", self.archive, "--image", f"{self.registry}/ray-cpu:1")
        return f"{self.registry}/ray-cpu:1"

    @cached_property
    def stub_image(self):
        """An image whose Ray is the stub, so that its pods start in a second or two."""
        archive = self.home / "stub.tar"
        write_stub_image(archive)
        self.launcher("push", archive, "--image", f"{self.registry}/stub:1")
        return f"{self.registry}/stub:1"

    def up_words(self, name, *words, **options):
        image = self.stub_image if self.uses_stub_image else self.image
        return super().up_words(name, "--image", image, *words, **options)

    @contextmanager
    def as_editor(self, set_up=True):
        self.bed.give_role("edit")
        try:
            if set_up:
                self.set_up_for_editors()
            yield
        finally:
            self.stop_everything()
            self.bed.kubectl("delete", "sa,role,rolebinding", "launcher-head", "--ignore-not-found")
            self.bed.give_role("admin")

    def set_up_for_editors(self):
        objects = self.launcher("setup", "--site", "openshift").stdout
        self.bed.kubectl("apply", "--filename=-", stdin=objects)

    def objects(self):
        return set(self.bed.kubectl("get", KINDS, "--output=name").stdout.split())

    def note_objects(self):
        """What the namespace has now is no leftover."""
        self._at_first = self.objects()

    def leftovers(self):
        return self.objects() - self._at_first

    def assert_clean(self):
        assert self.leftovers() == set()
        assert self.claims() == []
        assert self.bed.pod_processes() == []

    def await_no_pods(self):
        eventually(lambda: all(name.startswith("configmap/") for name in self.leftovers()))

    def claims(self):
        """The names of the PVCs that launcher has made."""
        found = self.bed.items("persistentvolumeclaims", "launcher/id")
        return [claim["metadata"]["name"] for claim in found]

    def pods(self, name, role):
        return self.bed.items("pods", f"ray.io/cluster={name},ray.io/node-type={role}")

    def record(self, name):
        """What the cluster's ConfigMap holds, such as the key `attempts.1.outcome`."""
        found = self.bed.items("configmaps", f"launcher/cluster={name},launcher/part=record")
        return found[0]["data"] if found else {}

    def nodes_held(self, name):
        return len(self.pods(name, "head") + self.pods(name, "worker"))

    def start_proxy(self, name):
        needs("nginx")
        head = self.pods(name, "head")[0]["status"]["podIP"]
        text = PROXY.replace("TOKEN", self.bed.tokens["alice"]).replace("HEAD", head)
        (self.bed.state / "nginx.conf").write_text(text.replace("NAME", name))
        nginx = shutil.which("nginx", path=SYSTEM_PATH)
        self.bed.start_server(
            "nginx", nginx, "-p", self.bed.state, "-c", "nginx.conf", "-e", "stderr"
        )
        eventually(lambda: "start worker process " in self.bed.log("nginx"))
        return f"https://{ROUTER_HOST}"

    def break_proxys_connections(self):
        worker = self.bed.log("nginx").rpartition("start worker process ")[2].split()[0]
        self.bed.on_servers("bash", "-c", f"kill -KILL {int(worker)}")

    def stop_everything(self):
        for record in self.bed.get("configmaps", "-llauncher/part=record")["items"]:
            name = json.loads(record["data"]["plan.json"])["name"]
            self.launcher("down", name, "--force", code=None)  # it says so if results were lost
        if self.claims():
            self.bed.kubectl("delete", "pvc,configmaps", "-llauncher/id")
