"""Extra and private pip indexes, and pip's own settings."""

import pytest

from launcher import BuildError, ConfigError
from launcher.build.mirrors import pip_settings


@pytest.fixture(autouse=True)
def packages(wheel):
    wheel("common", "1.0", {"common.py": "public"}, folder="www/public/common")
    wheel("inner", "1.0", {"inner.py": "private"}, ["common"], folder="www/private/inner")


@pytest.mark.parametrize("way", ["url", "variable", "netrc", "pip.conf"])
def test_a_private_package_is_bound_to_its_index_and_no_password_is_kept(
    pip_only, server, wheel, tmp_path, monkeypatch, way
):
    login = {"variable": "me:${SECRET}@", "netrc": ""}.get(way, "me:hunter2@")
    url = f"http://{login}{server.address}/private"
    monkeypatch.setenv("SECRET", "hunter2")
    if way == "netrc":
        (tmp_path / "home/.netrc").write_text("machine 127.0.0.1 login me password hunter2\n")
    if way == "pip.conf":
        with (tmp_path / "pip.conf").open("a") as file:
            file.write(f"[install]\nextra-index-url =\n  file:///only/here\n  {url}\n")
    spec, locked = pip_only.lock("inner", "" if way == "pip.conf" else f"--extra-index-url {url}")
    alias = "settings" if way == "pip.conf" else "index-1"
    assert [(p.name, p.index) for p in locked] == [("common", ""), ("inner", alias)]

    wheel("inner", "1.0", {"inner.py": "a namesake"}, folder="www/public/inner")
    wheel("common", "1.0", {"common.py": "a namesake"}, folder="www/private/common")
    server.asked.clear()
    files = pip_only.install(spec, locked)
    assert (files["inner.py"], files["common.py"]) == ("private", "public")
    assert not [path for path in server.asked if path.startswith(("/public/i", "/private/c"))]
    for secret in ("hunter2", server.address):
        assert secret not in f"{locked} {files}"


def test_the_files_index_wins_over_a_mirror_and_find_links_may_be_a_page(
    pip_only, server, wheel, monkeypatch
):
    wheel("common", "0.5", {"common.py": "own"}, folder="www/own/common")
    wheel("loose", "1.0", {"loose.py": "linked"}, folder="www/page")
    monkeypatch.setenv("PIP_INDEX_URL", f"{server.url}/public")
    lines = [f"-i {server.url}/own/ --trusted-host 127.0.0.1", f"-f {server.url}/page/"]
    spec, locked = pip_only.lock("common", "loose", *lines)
    assert [p.index for p in locked] == ["index-1", "index-2"]
    files = pip_only.install(spec, locked)
    assert (files["common.py"], files["loose.py"]) == ("own", "linked")


def test_a_missing_or_wrong_password_names_the_line(pip_only, server, wheel, monkeypatch, caplog):
    with pytest.raises(BuildError, match=":5: inner"):
        pip_only.lock("inner", f"--extra-index-url {server.url}/private")
    assert ":6: the index wants a password" in caplog.text

    wheel("inner", "1.0", {"inner.py": "a namesake"}, folder="www/public/inner")
    lines = ["inner", f"--extra-index-url http://me:${{SECRET}}@{server.address}/private"]
    with pytest.raises(ConfigError, match=":6: the variable SECRET is not set"):
        pip_only.lock(*lines)
    monkeypatch.setenv("SECRET", "mistyped")
    with pytest.raises(BuildError, match=":6: the index refuses your password"):
        pip_only.lock(*lines)


def test_a_token_in_a_path_is_not_shown(pip_only, server, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    with pytest.raises(BuildError, match=r"/\$\{SECRET\}/") as error:
        pip_only.lock("inner", f"--find-links {server.url}/${{SECRET}}/")
    assert "hunter2" not in str(error.value)


def test_pips_variables_win_over_its_file_and_a_bad_line_is_named(server, tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text("\ufeff[global]\r\nindex_url = a%20\r\ncert: b\r\n")
    assert pip_settings()["index-url"] == "a%20"
    monkeypatch.setenv("PIP_INDEX_URL", "c")
    assert (pip_settings()["index-url"], pip_settings()["cert"]) == ("c", "b")
    (tmp_path / "pip.conf").write_text("[global]\nhunter2\n")
    with pytest.raises(ConfigError, match=r"pip.conf:2: ") as error:
        pip_settings()
    assert "hunter2" not in str(error.value)
