import json

import pytest

from nybble import Error
from nybble.data.calibration import CalibrationOptions, load_calibration


@pytest.fixture
def folder(tmp_path):
    config = {"vocab_size": 5000, "max_position_embeddings": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def rows(first, count, length=3):
    return [{"input_ids": [first + row] * length} for row in range(count)]


def draw(folder, sources, held_out=0, **options):
    result = load_calibration(folder, sources, CalibrationOptions(**options), held_out)
    for source in result.sources:
        assert source.rows == source.used + source.held_out + source.skipped + source.unused
        assert source.unused >= 0
    assert sum(source.tokens for source in result.sources) == sum(map(len, result.sequences))
    return result


def test_sources_get_equal_shares_and_a_short_one_leaves_room(folder):
    result = draw(folder, [rows(0, 100), rows(1000, 100), rows(2000, 2)], samples=22)
    assert [source.sequences for source in result.sources] == [10, 10, 2]
    assert [source.unused for source in result.sources] == [90, 90, 0]
    assert sorted(tokens[0] // 1000 for tokens in result.sequences) == [0] * 10 + [1] * 10 + [2] * 2


def test_the_seed_decides_and_holding_out_changes_nothing(folder):
    first = draw(folder, rows(0, 200), samples=20)
    more = draw(folder, rows(0, 200), held_out=5, samples=20)
    assert more.sequences == first.sequences
    assert len(more.held_out) == more.sources[0].held_out == 5
    assert not any(tokens in more.sequences for tokens in more.held_out)
    assert max(tokens[0] for tokens in first.sequences) > 100
    assert draw(folder, rows(0, 200), samples=20).digest == first.digest
    assert draw(folder, rows(0, 200), samples=20, seed=1).digest != first.digest


def test_a_long_row_is_cut_into_windows_within_the_models_context(folder, caplog):
    result = draw(folder, [{"input_ids": list(range(1000))}], samples=20, max_length=100)
    assert sorted(token for tokens in result.sequences for token in tokens) == list(range(1000))
    assert max(map(len, result.sequences)) == 64
    assert "16 of the 20" in caplog.text


def test_a_long_row_does_not_crowd_out_others(folder):
    data = [{"input_ids": list(range(100, 1000))}, *rows(0, 9)]
    assert draw(folder, data, samples=10, max_length=10).sources[0].used == 10


def test_short_data_is_still_held_out_in_part(folder):
    result = draw(folder, rows(0, 10), held_out=20, samples=80)
    assert (len(result.sequences), len(result.held_out)) == (8, 2)


def test_blank_rows_repeats_and_single_tokens_are_counted(folder):
    data = [*rows(0, 3), *rows(0, 2), {"text": " \n"}, {"input_ids": [7]}]
    [source] = draw(folder, data, samples=10).sources
    assert (source.used, source.skipped) == (3, 4)


def test_errors_name_their_cause(folder):
    file = folder / "rows.jsonl"
    file.write_text('{"input_ids": [1, 2]}\n{"input_ids": [1, 5000]}\n')
    with pytest.raises(Error, match=r'rows.jsonl:2: "input_ids" holds 5000'):
        draw(folder, file)
    with pytest.raises(Error, match="no such file"):
        draw(folder, [folder / "absent.jsonl"])
    with pytest.raises(Error, match="no row has two tokens"):
        draw(folder, rows(0, 3, length=1))
    with pytest.raises(Error, match="no calibration data"):
        draw(folder, [])
    with pytest.raises(Error, match="--samples must be at least 1"):
        draw(folder, file, samples=0)
