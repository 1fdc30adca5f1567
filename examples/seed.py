"""One run of an experiment, which saves its result. docs/seeds.md submits twenty of them."""

import json
import os
import random
import sys
from pathlib import Path


def estimate_pi(seed: int, throws: int = 200_000) -> float:
    generator = random.Random(seed)
    hits = sum(generator.random() ** 2 + generator.random() ** 2 < 1 for _ in range(throws))
    return 4 * hits / throws


def main() -> None:
    seed = int(sys.argv[1])
    result = {"seed": seed, "pi": estimate_pi(seed), "node": os.environ["LAUNCHER_NODE_NAME"]}
    Path(os.environ["LAUNCHER_OUTPUT_DIR"], "result.json").write_text(json.dumps(result))
    print(result)


if __name__ == "__main__":
    main()
