"""Which entry points are run for their variables, under the strictest of shells."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.errors import ConfigError
from launcher.oci.activation import activation
from launcher.oci.image import RunSettings
from launcher.oci.reference import Reference


def seen(entrypoint, variable="A"):
    script = activation(RunSettings(entrypoint=tuple(entrypoint))) + f'printf %s "${variable}"'
    return subprocess.run(["sh", "-c", script], capture_output=True, check=True).stdout.decode()


@pytest.mark.parametrize(
    ("last_line", "expected"),
    [
        ('exec "$@"', "set"),
        ('exec "${@:-bash}"', "set"),
        ('"$@"', "set"),
        ('if [ $# = 0 ]; then exec bash; else exec "$@"; fi', "set"),
        ('eval "$@"', "set"),
        ('exec env "$@"', "set"),
        ('exec /usr/bin/env B=1 "$@"', "set"),
        ('exec "$@" 2>&1', "set"),
        ('cmd=("$@")\nexec "${cmd[@]}"', "set"),
        ("exec $*", "set"),
        ('cmd=(touch "$0.served" "$@")\nexec "${cmd[@]}"', ""),
        ('echo "$@"; touch "$0.served"', ""),
        ('exec touch "$0.served" "$@"', ""),
        ('touch "$0.served"', ""),
    ],
)
def test_a_wrapper_is_run_and_a_server_is_not(tmp_path, last_line, expected):
    script = tmp_path / "entry point"
    script.write_text(f"#!/bin/bash\necho a banner\nexport A=set\n{last_line}\n")
    script.chmod(0o755)
    assert seen([str(script)]) == seen(["env", "--", str(script)]) == expected
    assert list(tmp_path.iterdir()) == [script]
    assert ("is not run" in seen([str(script)], "LAUNCHER_IMAGE_NOTICE")) == (not expected)


@pytest.mark.parametrize("words", [["/bin/bash"], ["/usr/bin/tini", "-g", "--"], ["sh", "-c"]])
def test_an_init_or_a_bare_shell_needs_no_notice(words):
    assert seen(words, "LAUNCHER_IMAGE_NOTICE") == ""


def test_one_that_fails_is_reported():
    said = seen(["sh", "-c", 'false && exec "$@"', "-"], "LAUNCHER_IMAGE_NOTICE")
    assert said.startswith("the image's entry point failed")


@given(st.text("a '\"$`\\\n(;*é", max_size=8))
def test_its_words_stay_text(text):
    assert seen(["sh", "-c", 'export A="$0"; exec "$@"', text]) == text


@pytest.mark.parametrize(
    ("text", "whole"),
    [
        ("python:3.12", "docker.io/library/python:3.12"),
        ("index.docker.io/python", "docker.io/library/python:latest"),
        (" docker://rayproject/ray\r", "docker.io/rayproject/ray:latest"),
        (f"a.test:5000/b:c@sha256:{'1' * 64}", f"a.test:5000/b@sha256:{'1' * 64}"),
    ],
)
def test_names_are_completed_as_docker_does(text, whole):
    assert str(Reference.parse_source(text)) == whole


@pytest.mark.parametrize("text", ["ray.sif", "images/ray.sif", "../ray", "~/ray", "ray.oci.tar"])
def test_a_file_is_not_looked_for_in_a_registry(text):
    with pytest.raises(ConfigError) as refusal:
        Reference.parse_source(text)
    assert "--artifact" in refusal.value.hint
