"""Embeds the files in `texts` with Ray Data and the ONNX copy of all-MiniLM-L6-v2.

It needs ray[default,data], onnxruntime and tokenizers>=1. docs/data.md says how to run it.
"""

import os
from pathlib import Path

import numpy as np
import ray
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"


class Embedder:
    def __init__(self):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # which would write to your home, and call out
        import onnxruntime

        self.tokenizer = Tokenizer.from_pretrained(MODEL).compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # Ray gives each actor one CPU
        weights = hf_hub_download(MODEL, "onnx/model_quantized.onnx")
        self.session = onnxruntime.InferenceSession(weights, options)

    def __call__(self, batch):
        paths = [Path(path) for path in batch["item"]]
        encoded = self.tokenizer.encode_batch([path.read_text() for path in paths])
        mask = np.array([each.attention_mask for each in encoded])
        longest = mask.sum(axis=1).max()
        mask = mask[:, :longest].astype(np.int64)
        feed = {
            "input_ids": np.array([each.ids[:longest] for each in encoded], np.int64),
            "token_type_ids": np.zeros_like(mask),
            "attention_mask": mask,
        }
        vectors = (self.session.run(None, feed)[0] * mask[:, :, None]).sum(axis=1)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return {
            "file": [path.name for path in paths],
            "node": [os.environ["LAUNCHER_NODE_NAME"]] * len(paths),
            "embedding": vectors.tolist(),
        }


def main():
    ray.init()
    ray.data.DataContext.get_current().wait_for_min_actors_s = 300  # so that every node has work
    texts = ray.data.from_items(sorted(map(str, Path("texts").iterdir())), override_num_blocks=30)
    actors = ray.data.ActorPoolStrategy(size=len(ray.nodes()))
    embedded = texts.map_batches(
        Embedder, batch_size=100, compute=actors, num_cpus=1, scheduling_strategy="SPREAD"
    ).materialize()
    embedded.write_json(os.path.join(os.environ["LAUNCHER_OUTPUT_DIR"], "embeddings"))
    print(f"embedded {embedded.count()} texts on {', '.join(sorted(embedded.unique('node')))}")


if __name__ == "__main__":
    main()
