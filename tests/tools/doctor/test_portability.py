"""`--save` and `--compare`, and the file between them."""

import json
import struct
import zlib
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.cli import main
from jaxinfer.errors import InputError
from jaxinfer.sources.resolve import resolve
from jaxinfer.tools.doctor.portability import read_recording, whole_hash, write_recording
from tests.ops.backends import needs_kernels
from tests.tiny_models import GOLDEN, read_raw_gguf, write_raw_gguf

MODEL = GOLDEN / "nanbeige-q4_k_m.gguf"  # three layers, run twice
# The first 16 tokens of `--model nanbeige-q4_k_m.gguf --backend xla --save`.
FIXTURE = Path(__file__).parents[2] / "data" / "recording" / "version-1.logits"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("recording") / "saved.logits"
    assert main(["doctor", "--model", str(MODEL), "--save", str(path)]) == 0
    return path


def test_a_machine_agrees_with_itself_bit_for_bit(saved, doctor):
    status, report, _ = doctor("--compare", saved, "--json")  # the file names the model
    assert (status, report["same_model"], report["same_bits"], report["tokens"]) == (0, True, True, 80)
    assert (report["mean_kl"], report["top_token_agreement"], report["worst_stage"]["error"]) == (0, 1, 0)
    assert len(report["stages"]) == 1 + 2 * (3 + 1) + 1


@needs_kernels
def test_version_1_still_reads_and_another_back_end_agrees_with_it(doctor):
    status, report, _ = doctor("--compare", FIXTURE, "--model", MODEL, "--backend", "cpu", "--json")
    assert (status, report["saved"]["backend"], report["same_model"], report["same_bits"]) == (0, "xla", True, False)
    assert 0 < report["mean_kl"] < 0.005 and 0.005 < report["worst_stage"]["error"] < 0.04


def test_version_1_is_what_is_written(tmp_path):
    write_recording(tmp_path / "again", *read_recording(FIXTURE))
    assert (tmp_path / "again").read_bytes() == FIXTURE.read_bytes()


def halve_attention_in_slot_5(op, q, new, pool, batch, slot, *rest):
    out, *others = op(q, new, pool, batch, slot, *rest)
    return jnp.where(sum(slot) == 5, 0.5 * out, out), *others


@needs_kernels
@pytest.mark.parametrize(
    ("fault", "place"),
    [
        ({"attention": halve_attention_in_slot_5}, ("layer", 1, 2)),
        ({"rms_norm": lambda op, *args: op(*args).at[0, 0].set(jnp.nan)}, ("norm", 0, None)),
    ],
)
def test_a_planted_fault_is_placed(doctor, plant, fault, place):
    status, report, _ = doctor("--compare", FIXTURE, "--model", MODEL, "--json", *plant(**fault))
    first = report["first_divergence"]
    assert (status, report["same_model"], (first["stage"], first["pass"], first["layer"])) == (1, True, place)


def test_changed_weights_fail_by_hash_and_in_their_layer_alone(saved, doctor, tmp_path):
    keys, tensors = read_raw_gguf(MODEL)
    kind, rows = tensors["blk.1.ffn_down.weight"]
    tensors["blk.1.ffn_down.weight"] = kind, np.concatenate([rows[15::-1], rows[16:]])
    other = write_raw_gguf(tmp_path / "other.gguf", keys, tensors)
    status, out, _ = doctor("--compare", saved, "--model", other)
    assert status == 1 and "Model hash: DIFFERENT" in out and "First divergence: layer 1 of pass 0," in out
    stages = doctor("--compare", saved, "--model", other, "--json")[1]["stages"]
    assert [(stage["pass"], stage["layer"]) for stage in stages if stage["error"]] == [(0, 1), (1, 1)]


def test_another_hash_fails_even_if_the_logits_agree(saved, doctor, tmp_path):
    keys, tensors = read_raw_gguf(MODEL)
    other = write_raw_gguf(tmp_path / "other.gguf", keys | {"general.name": "renamed"}, tensors)
    status, report, _ = doctor("--compare", saved, "--model", other, "--json")
    assert (status, report["same_model"], report["same_bits"]) == (1, False, True)


def test_the_hash_covers_every_byte(tmp_path):
    data, hashes = bytearray(MODEL.read_bytes()), set()
    for at in range(len(data) // 2, len(data), len(data) // 40):
        data[at] ^= 1
        (tmp_path / "copy.gguf").write_bytes(data)
        found = whole_hash(resolve(tmp_path / "copy.gguf"))
        assert found not in hashes
        hashes.add(found)


def test_the_comparison_follows_the_recorded_quantization(doctor, tiny_folder, tmp_path):
    assert doctor("--model", tiny_folder, "--quantize", "Q8_0", "--save", tmp_path / "q8")[0] == 0
    status, out, _ = doctor("--compare", tmp_path / "q8")
    assert status == 0 and "bit for bit" in out


def test_mistakes_get_one_line_and_harm_no_file(doctor, tmp_path, tiny_folder):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    for flags, message in [
        (["--model", MODEL, "--save", notes], "exists and is not a recording"),
        (["--model", MODEL, "--save", tmp_path / "absent" / "file"], "folder that exists"),
        (["--compare", tmp_path / "absent"], "is missing"),
        (["--compare", tmp_path], "not a file"),
        (["--compare", MODEL], "is not a recording"),
        (["--compare", FIXTURE], "name the model with --model"),
        (["--compare", FIXTURE, "--model", tiny_folder], "records another model"),
        (["--compare", FIXTURE, "--model", MODEL, "--quantize", "q4_0"], "recorded with --quantize none"),
    ]:
        status, out, err = doctor(*flags)
        assert (status, out, len(err.splitlines())) == (1, "", 1) and message in err
    assert notes.read_text() == "mine"


def with_header(data, **changes):
    """The file with other fields, and a checksum to match."""
    (length,) = struct.unpack_from("<I", data, 20)
    header = json.dumps(json.loads(data[24 : 24 + length]) | changes).encode()
    body = data[:20] + struct.pack("<I", len(header)) + header + data[24 + length : -4]
    return body + struct.pack("<I", zlib.crc32(body))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a recording"),
        (lambda data: data[:100], "header cannot be read"),
        (lambda data: data[:-9], "bytes instead of"),
        (lambda data: data + b"\n", "bytes instead of"),
        (lambda data: data[:9000] + bytes([data[9000] ^ 1]) + data[9001:], "checksum"),
        (lambda data: data.replace(b"\n", b"\r\n"), "copied as text"),
        (lambda data: data[:16] + struct.pack("<I", 2) + data[20:], "format version 2"),
        (lambda data: data[:20] + b"\xff" * 4 + data[24:], "header cannot be read"),
        (lambda data: data[:20] + struct.pack("<I", 9000) + b"[" * 9000, "header cannot be read"),
        (lambda data: with_header(data, width=2**40), "more than the limit"),
        (lambda data: with_header(data, layers=-1), "positive whole numbers"),
        (lambda data: with_header(data, tokens=[1, 320]), "tokens of its vocabulary"),
        (lambda data: with_header(data, tokens=7), "tokens of its vocabulary"),
        (lambda data: with_header(data, device="\x1b[2J"), "not plain text"),
    ],
)
def test_a_damaged_file_is_refused_with_its_fault(tmp_path, damage, message):
    (tmp_path / "file").write_bytes(damage(FIXTURE.read_bytes()))
    with pytest.raises(InputError, match=message):
        read_recording(tmp_path / "file")
