import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import launcher
from launcher.config.env_files import merged_variables
from launcher.lifecycle.request import resolve_request
from launcher.lifecycle.submit import plan_cluster


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_later_files_and_setenv_override_and_a_bare_name_is_the_shells(
    folder, monkeypatch, encoding
):
    monkeypatch.setenv("SHELLS", "own")
    text = '# note\r\nexport A = "é #1\r\n2"\r\nB=$x # why\r\nC=1\r\nSHELLS'
    (folder / "first").write_bytes(text.encode(encoding))
    (folder / "second").write_text("B=${B}/${SHELLS}/${UNSET:-default}\nEMPTY=")
    assert merged_variables(["first", "second"], {"C": "2"}) == {
        "A": "é #1\n2",
        "B": "$x/own/default",
        "C": "2",
        "SHELLS": "own",
        "EMPTY": "",
    }


@pytest.mark.parametrize(
    "line", ["KEY='hunter2", "KEY: hunter2", "hunter2", "hunter2/x=", "KEY='a${hunter2}'"]
)
def test_a_line_that_would_be_skipped_or_emptied_is_refused_and_not_shown(folder, line):
    (folder / ".env").write_text(f"A=1\n\n\n{line}\n")
    with pytest.raises(launcher.ConfigError, match=r"^\.env:4: ") as raised:
        launcher.dry_run(env_files=Path(".env"))
    assert "hunter2" not in str(raised.value)


@given(st.text("a=#'\"\\${}: \né", max_size=12))
def test_any_text_gives_variables_or_a_clear_error(text):
    with tempfile.NamedTemporaryFile("w") as file:
        print(text, file=file, flush=True)
        try:
            assert all(set(name) == {"a"} for name in merged_variables([file.name], {}))
        except launcher.ConfigError as error:
            assert error.message.startswith(f"{file.name}:")


def test_neither_a_given_file_nor_one_that_a_setting_names_is_sent(folder):
    for name in (".env", "other site", "real", "code.py"):
        (folder / name).write_text(f"FROM='{name}'")
    (folder / "link").symlink_to("real")
    settings = 'env_files = ".env"\n[sites.pbs]\nenv_files = ["other site"]'
    (folder / "launcher.toml").write_text(settings)
    assert plan_cluster(resolve_request("local")).variables == {"FROM": ".env"}

    request = resolve_request("local", snapshot=True, env_files=["link"])
    draft = plan_cluster(request)
    assert draft.new_secrets().environment == {"FROM": "real"}
    assert sorted(draft.workdir.snapshot.facts()) == ["code.py", "launcher.toml"]
    with pytest.raises(launcher.ConfigError, match="try: leave it out of the command"):
        plan_cluster(request, command=["python", "code.py", "--config=.env"])
