from types import SimpleNamespace

autoscaler_pb2, gcs_pb2 = SimpleNamespace(DRAIN_NODE_REASON_PREEMPTION=2), SimpleNamespace()
