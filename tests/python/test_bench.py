import json

from tiny import run_cli

SMALL = ("--miniature", "--device", "cpu", "--threads", 1)


def test_json_has_a_line_for_each_token_count():
    result = run_cli("bench", "experts", "--tokens", "1,16", "--json", *SMALL)
    assert result.returncode == 0, result.stderr
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [line["tokens"] for line in lines] == [1, 16]
    assert lines[0]["active_experts"] == 8
    for line in lines:
        assert line["correct"] is True
        assert min(line["forward_us"], line["backward_us"], line["floor_us"]) > 0
        assert min(line["read_gb_per_s"], line["bf16_tflops"]) > 0


def test_people_get_a_table_for_each_part():
    result = run_cli("bench", "decode", "train", "--tokens", 5, "--precision", "f32", *SMALL)
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    for part in ("decode", "train"):
        assert "step_ms" in lines[lines.index(part) + 1]


def test_bad_input_is_named():
    result = run_cli("bench", "expert", *SMALL)
    assert (result.returncode, "unknown benchmark 'expert'" in result.stderr) == (1, True)
    result = run_cli("bench", "--tokens", "1;2", *SMALL)
    assert (result.returncode, "--tokens" in result.stderr) == (2, True)
