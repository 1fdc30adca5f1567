"""Reading environment files."""

import resource

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher import ConfigError
from launcher.build.lock.locking import checked_lock
from launcher.build.spec.finding import Search
from launcher.build.spec.reading import read_spec
from launcher.build.spec.requirements import PipSection
from launcher.util import paths

COMMIT = "49ffd89f683f54c311867d602c55443fb11bf2a5"
CLEAN = """\
name: mine
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip:
      - ray[default]>=2.52
      - tqdm
"""


def spec_of(folder, text, encoding="utf-8"):
    (folder / "environment.yaml").write_bytes(text.encode(encoding))
    return read_spec(folder / "environment.yaml")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN, "utf-16"),
        (CLEAN + "      - --require-hashes\n---\n", "utf-8"),
        ("---\n# é\n" + CLEAN.replace("\n", " \t\n") + "prefix: /home/me/envs/mine", "utf-8"),
        ("dependencies: [{pip: [tqdm, 'ray[default] >= 2.52']}, python=3.12]", "utf-8"),
        (CLEAN.replace("forge\n", "forge\n  - nodefaults\n  -\n"), "utf-8"),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(tmp_path, text, encoding):
    assert spec_of(tmp_path, text, encoding).fingerprint == spec_of(tmp_path, CLEAN).fingerprint


def test_requirements_files_are_part_of_the_spec(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/a.txt").write_text("tqdm \\\r\n  --hash=sha256:00  # why\r\n-r b.txt")
    (tmp_path / "more/b.txt").write_text("-r a.txt\n")
    including = CLEAN.replace("tqdm", "-r more/a.txt")
    assert spec_of(tmp_path, including).fingerprint == spec_of(tmp_path, CLEAN).fingerprint
    (tmp_path / "more/b.txt").write_text("rich")
    assert spec_of(tmp_path, including).fingerprint != spec_of(tmp_path, CLEAN).fingerprint


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("dependencies", "dependancies", ":4: unknown key 'dependancies'\n  try: dependencies"),
        ("  - python", "\t- python", ":5: not valid YAML"),
        ("tqdm", "tqdm=4", ":8: not a pip requirement"),
        ("tqdm", "git+https://a.invalid/x@--upload-pack=x", ":8: '--upload-pack=x' cannot name"),
        ("tqdm", "a" * 30_000, ":8: over the limit of 20,000 characters"),
        ("python=3.12", "__glibc>=3", ":5: '3' is not a version of glibc"),
        ("python=3.12", "__glibc>=2.41", ":5: the newest glibc that an image can have is 2.39"),
        ("tqdm", "git+git@a.invalid:x.git", ":8: not a git URL"),
        ("tqdm", "hg+https://a.invalid/x", ":8: 'hg+https://a.invalid/x' is not a wheel"),
        ("tqdm", "-r https://a.invalid/r.txt", ":8: a requirements file at a URL"),
        ("tqdm", "torch --index-url https://a.invalid", ":8: not a pip requirement"),
        ("channels", "---\nchannels", ":3: a second YAML document"),
        ("tqdm", "-r gone.txt", ":8: there is no file"),
        ("tqdm", "--no-clean", ":8: the pip option"),
        ("name: mine", "channels: []", ":2: 'channels' is given twice"),
        ("name: mine", "variables: {a b: 1}", ":1: 'a b' cannot name a variable"),
        (CLEAN, "", " lists no dependencies"),
        (CLEAN, "[" * 100_000, ": not valid YAML"),
    ],
    ids=lambda value: value[:16],
)
def test_a_mistake_is_named_with_its_line(tmp_path, old, new, complaint):
    with pytest.raises(ConfigError) as error:
        spec_of(tmp_path, CLEAN.replace(old, new))
    assert str(error.value).startswith(f"{tmp_path}/environment.yaml{complaint}")


@given(st.integers(0, len(CLEAN)), st.text(":-[]{}&*!#'\"\n\t\0 a=/", max_size=4))
def test_any_edit_gives_a_spec_or_a_clear_error(tmp_path_factory, position, text):
    folder = tmp_path_factory.getbasetemp()
    try:
        assert "/" not in spec_of(folder, CLEAN[:position] + text + CLEAN[position:]).name
    except ConfigError as error:
        assert error.message.startswith(str(folder))


@pytest.mark.parametrize(
    "spellings",
    [
        [".", "-e .", "--editable=./", "file:.", "mine @ file:.", "-e '.'  # mine"],
        ["./pkg[a,b]", "-e pkg[b, a]", "pkg/[a,b]", "mine[b] @ ./pkg[a]", "file:pkg#egg=mine[a,b]"],
        [
            f"git+https://example.invalid/x.git@{COMMIT}",
            f"x @ git+https://me:pw@example.invalid/x.git@{COMMIT.upper()}",
            f"x@git+https://${{TOKEN}}@example.invalid/x.git@{COMMIT}",
            f"-e git+https://example.invalid/x.git@{COMMIT}#egg=x",
        ],
    ],
    ids=["here", "extras", "git"],
)
def test_each_spelling_of_a_project_reads_the_same(tmp_path, spellings):
    found = {spec_of(tmp_path, CLEAN.replace("tqdm", each)).fingerprint for each in spellings}
    others = {spec_of(tmp_path, CLEAN.replace("tqdm", each)).fingerprint for each in ("", "./x")}
    assert len(found) == 1
    assert not found & others


PIECES = [
    "-e ",
    "-r ",
    "-f ",
    "x",
    " @ ",
    "git+",
    "https://",
    "file:",
    "me:hunter2@",
    "[",
    "]",
    ";",
]
PIECES += [".", "/", "@", COMMIT, "#subdirectory=", "..", "${A}", ".whl", " ", "\0", "os_name=='a'"]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=7).map("".join))
def test_any_pip_line_is_read_or_named(tmp_path_factory, text):
    section = PipSection(folder := tmp_path_factory.getbasetemp())
    try:
        section.add(text, "here:1", folder)
    except ConfigError as error:
        assert error.message.startswith("here:1: ")
        assert "://me:hunter2" not in str(error)
    for direct in section.direct:
        assert bool(direct.revision) == (direct.kind == "git")
        assert not direct.subdirectory.startswith(("..", "/"))


def test_the_file_in_the_current_folder_comes_before_the_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Search().find(None, "ray-cpu").spec.name == "ray-cpu"
    (tmp_path / "environment.yml").write_text(CLEAN)
    assert Search().find(None, "ray-cpu").spec.path == tmp_path / "environment.yml"


@pytest.mark.parametrize("name", paths.shipped_names())
def test_shipped_locks_are_fresh_and_name_no_host(name):
    spec = Search().find(name).spec
    assert checked_lock(spec).ray
    assert "://" not in spec.lock_path.read_text()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("- tqdm", "- tqdm  #" + " " * 900_000 + "why"),
        CLEAN.replace("pip:", "pip: &all") + "      - tqdm\n" * 5000 + "  - pip: *all\n" * 5000,
        CLEAN.replace("tqdm", "&one tqdm #" + "x" * 200_000) + "      - *one\n" * 50_000,
        CLEAN.replace("tqdm", "&one 'tqdm" + " " * 200_000 + "'") + "      - *one\n" * 50_000,
        CLEAN.replace("tqdm", "&one tqdm" + ">=1," * 4000 + "<9") + "  - pip: [*one]\n" * 5000,
    ],
    ids=["spaces", "aliases of a list", "after a comment", "of a scalar", "in many lists"],
)
def test_a_file_that_multiplies_is_read_within_a_small_process(cli, tmp_path, text):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    (tmp_path / "environment.yaml").write_text(text)
    assert "Using environment.yaml" in cli("up", "--dry-run", preexec_fn=limit).stderr


def test_an_alias_counts_in_each_kind_of_list(tmp_path):
    (path := tmp_path / "environment.yaml").write_text("dependencies: [&a six, pip: [*a]]")
    spec = read_spec(path)
    assert [line.text for line in spec.conda] == spec.pip.requirements == ["six"]


def test_aliases_cannot_make_the_variables_larger_than_a_file(tmp_path):
    lines = ["variables:", f"  A: &a {'x' * 200_000}", *(f"  V{n}: *a" for n in range(9))]
    (path := tmp_path / "environment.yaml").write_text(CLEAN + "\n".join(lines))
    with pytest.raises(ConfigError, match=":10: the variables are over the limit of 1 MiB"):
        read_spec(path)
