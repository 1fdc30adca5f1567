import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher import ConfigError
from launcher.backends.registry import load_site
from launcher.util.units import parse_size, parse_time, show_time


@pytest.mark.parametrize("text", ["1536M", "1.5G", "1.5gb", "1.5 GiB", "1.5Gi", " 1572864kb "])
def test_sizes(text):
    assert parse_size(text) == 1536 << 20


@pytest.mark.parametrize(
    "text", ["90m", "1h30m", "1.5h", "1 hour 30 mins", "01:30:00", "0-1:30:00"]
)
def test_times(text):
    assert parse_time(text) == 5400


@pytest.mark.parametrize(
    ("parse", "text", "amount"),
    [
        (parse_size, "4000MB", 4000 << 20),
        (parse_size, "1024mw", 8 << 30),
        (parse_size, "8589934592b", 8 << 30),
        (parse_size, "128w", 1024),
        (parse_size, ".5T", 512 << 30),
        (parse_size, "1pb", 1 << 50),
        (parse_time, "2-12", 60 * 3600),
        (parse_time, "2-12:30", 60 * 3600 + 1800),
        (parse_time, "2:12:30:00", 60 * 3600 + 1800),
        (parse_time, "00:90:00", 5400),
        (parse_time, "120:00:00.5", 120 * 3600),
    ],
)
def test_amounts_as_slurm_and_pbs_take_them(parse, text, amount):
    assert parse(text) == amount


@given(st.integers(0, 99), st.integers(1, 23), st.integers(0, 59))
def test_slurms_and_pbss_clocks_agree(days, hours, minutes):
    texts = [f"{days}-{hours}:{minutes}", f"{days * 24 + hours}:{minutes:02}:00"]
    assert {parse_time(text) for text in texts} == {parse_time(f"{days}d{hours}h{minutes}m")}


def test_toml_takes_a_time_without_quotes_and_names_the_line_of_a_bad_one(tmp_path):
    path = tmp_path / "site.toml"
    path.write_text('\ufeffversion = "1"\r\nextends = "pbs"\r\n[defaults]\r\ntime = 01:30:00\r\n')
    assert parse_time(load_site(path).defaults.time) == 5400
    path.write_text('extends = "pbs"\n[defaults]\ntime = 90\nmemory_per_cpu = "1G"')
    with pytest.raises(ConfigError, match=r"site.toml:3: the time 90 has no unit"):
        load_site(path)


@pytest.mark.parametrize(
    ("parse", "text", "readings"),
    [
        (parse_time, "90", "90m or 90s"),
        (parse_time, "10:00", "10h00m or 10m00s"),
        (parse_size, "8", "8M or 8G"),
        (parse_time, "1:5", "1h5m or 1m5s"),
        (parse_size, "1,024M", "1.024M or 1024M"),
        (parse_time, "1,5h", "1.5h or 15h"),
    ],
)
def test_an_ambiguous_amount_is_refused_with_both_readings(parse, text, readings):
    with pytest.raises(ConfigError, match=readings):
        parse(text)


@given(st.integers(1, 10**8))
def test_a_shown_time_reads_back(seconds):
    assert parse_time(show_time(seconds)) == seconds


@given(st.sampled_from([parse_size, parse_time]), st.text("0123456789.:- dhmsgGbiw,²", max_size=12))
def test_any_text_is_a_positive_amount_or_a_clear_error(parse, text):
    try:
        assert parse(text) > 0
    except ConfigError as error:
        assert error.hint
