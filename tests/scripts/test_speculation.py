import json
import sys

from tests.ops.backends import slow


@slow
def test_every_timed_round_verifies_a_whole_block(script, tmp_path, monkeypatch, capsys):
    builder, bench, drafts = script("build_random_model"), script("speculation"), []
    shape = builder.Shape("Tiny", "nanbeige", 5, 256, 512, 2, 4000, 512, 1e4, kv_heads=1, num_loops=2)
    builder.build(shape, tmp_path / "tiny.gguf")
    monkeypatch.setattr(bench.WholeBlocks, "timed", lambda self, rows, drafted, seconds: drafts.append(drafted))
    flags = ["--rounds", "1", "--step-rounds", "1", "--tokens", "32"]
    monkeypatch.setattr(sys, "argv", ["speculation.py", "trained", str(tmp_path / "tiny.gguf"), *flags])
    bench.main()
    assert drafts == [7] * (2 * bench.TIMED_STEPS + 1)  # once the prompt is cached, its last token is a round too
    assert json.loads(capsys.readouterr().out)["nothing accepted"]["tokens per step"] == "1 (1 to 1)"
