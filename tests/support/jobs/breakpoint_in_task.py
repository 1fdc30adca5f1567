import ray


@ray.remote(label_selector={"launcher/group": "workers"})
def double(number):
    breakpoint()
    return 2 * number


ray.init()
print("doubled to", ray.get(double.remote(21)))
