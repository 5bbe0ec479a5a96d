import json
import re
import shutil
from pathlib import Path

import pytest

from jaxinfer.cli import main
from jaxinfer.planner import budget
from jaxinfer.planner.budget import GIB
from tests.drafts.pairs import NANBEIGE_DSPARK, five_layers


@pytest.fixture
def plan(tmp_path, capsys):
    """Runs the command on a folder that holds nothing but a config.json."""
    shutil.copy(Path(__file__).parents[1] / "data/nanbeige/config.json", tmp_path)

    def run(flags):
        return main(["plan", str(tmp_path), *flags.split()]), *capsys.readouterr()

    return run


def test_json_for_a_card_that_is_not_here(plan):
    status, out, _ = plan("--memory 8GiB --host-memory 16GiB --quantize q4_k_m --json")
    report = json.loads(out)
    assert (status, report["kv_cache"], report["kv_bytes_per_token"]) == (0, "q4", 49_280)
    assert report["device_bytes"] == sum(report["device"].values()) <= 8 * GIB
    assert 0 < report["host_bytes"] <= 16 * GIB
    assert [row["kv_cache"] for row in report["settings"]] == ["f16", "q8", "q4", "q3"]
    assert report["settings"][2]["max_context"] == 262_144
    # Both passes read the layers, so a step reads 4.15 GB of a 2.57 GB file.
    assert report["settings"][0]["estimated_decode_empty"] == pytest.approx(448 / 4.15, rel=0.02)


def test_the_longest_context_in_the_table_is_the_longest_that_fits(plan):
    flags = "--memory 8GiB --quantize q4_k_m --kv-cache q4 --kv-placement device"
    longest = json.loads(plan(f"{flags} --json")[1])["settings"][2]["longest_device_context"]
    assert plan(f"{flags} --context {longest}")[0] == 0
    status, out, err = plan(f"{flags} --context {longest + 1}")
    assert (status, out) == (1, "")
    assert f"context={longest}" in err


@pytest.mark.parametrize(
    "flags", ["8GiB", "8GiB --context 200000", "8GiB --kv-placement device", "8GiB --kv-cache q3", "26900MiB"]
)
def test_the_headline_and_the_table_agree(plan, flags):
    report = json.loads(plan(f"--host-memory 16GiB --quantize q4_k_m --json --memory {flags}")[1])
    (row,) = (row for row in report["settings"] if row["kv_cache"] == report["kv_cache"])
    assert (row["device_context"], row["max_context"]) == (report["device_context"], report["max_context"])


def test_the_speed_is_given_at_the_context_that_was_asked_for(plan):
    flags = "--memory 8GiB --quantize q4_k_m --kv-cache q4 --context 50000"
    speed = json.loads(plan(f"{flags} --json")[1])["estimated_decode"]
    assert speed == pytest.approx(448e9 / (4.15e9 + 50_000 * 49_280), rel=0.02)
    assert f"{speed} at 50,000 tokens" in plan(flags)[1]


def test_quantize_is_suggested_where_float_weights_crowd_out_the_cache(plan):
    flags = "--memory 10GiB --host-memory 16GiB --context 100000"
    assert "quantize='q8_0'" in plan(flags)[1]
    assert json.loads(plan(f"{flags} --quantize q8_0 --json")[1])["device_context"] == 100_000
    assert "quantize='q4_k_m'" in plan("--memory 10GiB")[1]
    for roomy in ("--memory 10GiB --context 4096", "--memory 80GiB", "--memory 8GiB --quantize q8_0"):
        assert json.loads(plan(f"{roomy} --json")[1])["advice"] is None


def test_the_table_names_every_account_and_calls_speeds_estimates(plan):
    out = plan("--memory 8GiB --quantize q4_k_m")[1]
    assert all(word in out for word in ("weights", "scratch", "logits", "reserve", "180,224", "estimate"))


def test_this_machines_ram_does_not_veto_a_plan_for_another(plan, monkeypatch):
    monkeypatch.setattr(budget, "free_host_bytes", lambda: 3 * GIB)
    flags = "--memory 3GiB --quantize q4_k_m --context 262144 --json"
    status, out, err = plan(flags)
    assert (status, json.loads(out)["max_context"]) == (0, 262_144)
    assert "more host memory than the 3.0 GiB" in err
    assert plan(f"{flags} --host-memory 3GiB")[0] == 1


def test_a_trained_draft_is_counted_with_the_context_that_it_costs(plan, tmp_path):
    draft = five_layers(tmp_path / "draft", **NANBEIGE_DSPARK)
    flags = "--memory 8GiB --host-memory 16GiB --quantize q4_0"
    alone, report = (json.loads(plan(f"{flags} --json {more}")[1]) for more in ("", f"--speculate {draft}"))
    assert alone["draft"] is None and report["kv_cache"] == alone["kv_cache"]
    assert report["draft"]["weights"] == pytest.approx(455 * 2**20, rel=0.002)  # as published for 4.5 bits
    assert report["device"]["weights"] == alone["device"]["weights"] + report["draft"]["weights"]
    assert report["kv_bytes_per_token"] * 44 == alone["kv_bytes_per_token"] * 49
    assert report["device_bytes"] <= 8 * GIB and not report["host_bytes"]
    lost = alone["max_context"] - report["max_context"], alone["device_context"] - report["device_context"]
    assert (report["draft"]["context_cost"], report["draft"]["device_context_cost"]) == lost and lost[1] > 15_000
    assert (
        "cost {:,} tokens of context ({:,} tokens on the device)".format(*lost)
        in plan(f"{flags} --speculate {draft}")[1]
    )

    status, _, err = plan(f"{flags} --speculate {draft} --context 200000")
    (fitting,) = re.findall(r"context=(\d+)", err)
    assert status == 1 and "DSpark draft" in err and plan(f"{flags} --speculate {draft} --context {fitting}")[0] == 0


def test_a_small_model_is_counted_too(plan, tmp_path):
    flags, small = "--memory 8GiB --host-memory 16GiB --quantize q4_0 --json", five_layers(tmp_path / "small")
    alone, report = (json.loads(plan(f"{flags} {more}")[1]) for more in ("", f"--speculate {small}"))
    assert report["draft"]["cache"] == 2 * 8192 * 20 * 1024  # two sequences in f16
    assert report["device"]["weights"] == alone["device"]["weights"] + report["draft"]["weights"]
    assert report["device_bytes"] <= report["memory"] == 8 * GIB
    assert report["draft"]["device_context_cost"] == alone["device_context"] - report["device_context"] > 0


@pytest.mark.parametrize("flags", ["--memory much", "--bandwidth 0", "--host-memory 0", "--backend abacus"])
def test_a_bad_flag_gets_one_line(plan, flags):
    status, _, err = plan(f"--memory 8GiB {flags}")
    assert status == 1
    assert err.count("\n") == 1


def test_a_split_model_is_planned_per_device(plan):
    flags = "--memory 8GiB --quantize q4_k_m --kv-cache q4 --host-memory 16GiB --json"
    one, two, four = (json.loads(plan(f"{flags} --devices {count}")[1]) for count in (1, 2, 4))
    for split in (two, four):
        count = split["devices"]
        assert 1 <= count * split["device"]["weights"] / one["device"]["weights"] < 1.05
        assert count * split["kv_bytes_per_token"] == one["kv_bytes_per_token"]
        assert split["device_bytes"] <= 8 * GIB and split["host_bytes"] == 0
    assert one["device_context"] < two["device_context"] <= four["device_context"] == 262_144
    copies = json.loads(plan(f"{flags} --replicas 4")[1])
    assert copies["replicas"] == 4 and 0 < copies["host_bytes"] <= 4 * GIB


def test_a_split_that_does_not_work_is_refused_with_one_that_does(plan):
    assert "1, 2, 4, 8" in plan("--memory 8GiB --devices 3")[2]
    assert "\n  devices=4\n" in plan("--memory 4GiB --devices 2")[2]
