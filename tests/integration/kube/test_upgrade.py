"""A cluster that the last release started, in the hands of this code."""

import json

import pytest


@pytest.mark.extended
def test_it_is_listed_followed_scaled_and_stopped(openshift, released, name):
    command = ["sh", "-c", "echo first; exec sleep 600"]
    openshift.run(released, *openshift.up_words(name, "--detach", "--", *command))
    openshift.await_output(name, "first")
    listed = json.loads(openshift.launcher("ls", "--json").stdout)
    assert name in [status["name"] for status in listed]

    follower = openshift.start("logs", name, "--follow")
    assert follower.process.stdout.readline() == "first\n"
    for nodes in (2, 1):
        openshift.launcher("scale", name, "--nodes", nodes)
        assert len(openshift.status(name)["nodes"]) == nodes

    openshift.launcher("down", name, "--force")
    follower.finish()
    openshift.assert_clean()
