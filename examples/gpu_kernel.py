"""Runs a CUDA kernel on each GPU of a cluster.

    launcher up --site delftblue --gpus 2 -- python examples/gpu_kernel.py

With `--env ray-cuda` and no GPU, it loads the libraries and compiles the kernel, but cannot run it.
"""

import os

import ray

SIZE = 1 << 20
KERNEL = r"""
extern "C" __global__ void square(const float* x, float* y, int size) {
    int i = blockDim.x * blockIdx.x + threadIdx.x;
    if (i < size) y[i] = x[i] * x[i];
}
"""


@ray.remote(num_cpus=0, num_gpus=1)
class OnGpu:
    """An actor keeps its GPU, so no two of them get the same one."""

    def square(self):
        import cupy

        x = cupy.linspace(0, 1, SIZE, dtype=cupy.float32)
        y = cupy.empty_like(x)
        cupy.RawKernel(KERNEL, "square")((SIZE // 256,), (256,), (x, y, cupy.int32(SIZE)))
        cupy.testing.assert_allclose(y, x * x, rtol=1e-6)
        model = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
        place = f"{os.environ['LAUNCHER_NODE_NAME']} GPU {ray.get_gpu_ids()[0]}"
        return f"{place} ({model}) squared {SIZE} numbers"


@ray.remote
def compile_only():
    """Loads the CUDA libraries and compiles the kernel, neither of which needs a GPU."""
    import ctypes

    from cupy.cuda import nvrtc

    libraries = ["libcudart.so.12", "libnvrtc.so.12", "libcublas.so.12", "libnccl.so.2"]
    for library in libraries:
        ctypes.CDLL(library)
    lines = [f"loaded {', '.join(libraries)}"]
    for model, architecture in (("V100", "sm_70"), ("A100", "sm_80")):
        program = nvrtc.createProgram(KERNEL, "square.cu", [], [])
        nvrtc.compileProgram(program, [f"--gpu-architecture={architecture}"])
        lines.append(
            f"NVRTC compiled the kernel for the {model}: {len(nvrtc.getCUBIN(program))} bytes"
        )
    return "\n".join(lines)


def main():
    ray.init()
    gpus = int(ray.cluster_resources().get("GPU", 0))
    actors = [OnGpu.remote() for _ in range(gpus)]
    if actors:
        print("\n".join(sorted(ray.get([actor.square.remote() for actor in actors]))))
    else:
        print(ray.get(compile_only.remote()))
        print("This cluster has no GPU, so the kernel was not run.")


if __name__ == "__main__":
    main()
