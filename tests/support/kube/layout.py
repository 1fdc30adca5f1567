"""The addresses and numbers that the bed's parts agree on."""

SERVERS, CLIENT = "10.89.0.1", "10.89.0.2"
POD_NETWORK = "10.88"
GATEWAY = f"{POD_NETWORK}.0.1"
API_HOST, REGISTRY_HOST, MINIO_HOST = "api.bed.test", "registry.bed.test", "minio.bed.test"
ROUTER_HOST = "apps.bed.test"
API_SERVICE = "10.90.0.1"  # the address of the Service `kubernetes`
API_PORT, NODE_PORT = 6443, 10250
SLOW_API_PORT = 6444
REGISTRY = f"{REGISTRY_HOST}:5000"
SERVER_NAMES = [API_HOST, REGISTRY_HOST, MINIO_HOST, ROUTER_HOST, "kubernetes.default.svc"]
HOSTS = f"127.0.0.1 localhost\n{SERVERS} {' '.join(SERVER_NAMES)}\n"
NAMESPACE, NODE = "team", "stand-in"
POD_USER_ID = 1000690000
NODE_IS_DEAD = "bed.test/node-is-dead"  # an annotation, after which a pod is never heard of again
