import ray


@ray.remote(runtime_env={"env_vars": {"RAY_DEBUG": "legacy"}})
def double(number):
    breakpoint()
    return 2 * number


ray.init()
print("doubled to", ray.get(double.remote(21)))
