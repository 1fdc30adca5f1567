import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher import ConfigError
from launcher.units import parse_size, parse_time, show_time


@pytest.mark.parametrize("text", ["1536M", "1.5G", "1.5gb", "1.5 GiB", "1.5Gi", " 1572864kb "])
def test_sizes(text):
    assert parse_size(text) == 1536 << 20


@pytest.mark.parametrize(
    "text", ["90m", "1h30m", "1.5h", "1 hour 30 mins", "01:30:00", "0-1:30:00"]
)
def test_times(text):
    assert parse_time(text) == 5400


@pytest.mark.parametrize(
    ("parse", "text", "readings"),
    [
        (parse_time, "90", "90m or 90s"),
        (parse_time, "10:00", "10h00m or 10m00s"),
        (parse_size, "8", "8M or 8G"),
    ],
)
def test_an_ambiguous_amount_is_refused_with_both_readings(parse, text, readings):
    with pytest.raises(ConfigError, match=readings):
        parse(text)


@given(st.integers(1, 10**8))
def test_a_shown_time_reads_back(seconds):
    assert parse_time(show_time(seconds)) == seconds


@given(st.sampled_from([parse_size, parse_time]), st.text("0123456789.:- dhmsgGbi²", max_size=12))
def test_any_text_is_a_positive_amount_or_a_clear_error(parse, text):
    try:
        assert parse(text) > 0
    except ConfigError as error:
        assert error.hint
