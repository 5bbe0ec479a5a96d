import json
import shutil

import pytest

from jaxinfer.errors import InputError, JaxinferWarning, ModelError, UnsupportedError
from jaxinfer.sources import fingerprint as fingerprint_module
from jaxinfer.sources.files import read_json
from jaxinfer.sources.fingerprint import fingerprint
from jaxinfer.sources.layout import choose_gguf, quantization_label
from jaxinfer.sources.resolve import resolve
from jaxinfer.sources.sampling_defaults import sampling_defaults
from tests.tiny_models import GOLDEN, read_raw_gguf, write_folder, write_raw_gguf

SAMPLE = GOLDEN / "qwen2-q4_0.gguf"


@pytest.fixture
def parts(tmp_path):
    write_raw_gguf(tmp_path / "m.gguf", *read_raw_gguf(SAMPLE), split_max_tensors=14, small_first_shard=True)
    return sorted(tmp_path.iterdir())


def test_any_part_or_the_folder_opens_a_split_gguf(parts):
    assert len(parts) == 3
    for name in (*parts, parts[0].parent):
        assert resolve(name).files == tuple(parts)


def test_missing_swapped_and_renamed_parts(parts):
    shutil.copy(parts[1], parts[2])
    with pytest.raises(ModelError, match="found as part 3 of 3"):
        resolve(parts[0])
    parts[2].unlink()
    with pytest.raises(ModelError, match=r"shard is missing .* m-00003-of-00003\.gguf"):
        resolve(parts[0])
    with pytest.raises(ModelError, match="original names"):
        resolve(parts[0].rename(parts[0].with_name("renamed.gguf")))


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("Qwen3-0.6B-Q4_K_M.gguf", "Q4_K_M"),
        ("llama-2-7b.q8_0.gguf", "Q8_0"),
        ("Model_IQ4_XS.GGUF", "IQ4_XS"),
        ("m.i1-Q6_K.gguf", "Q6_K"),
        ("m-UD-Q4_K_XL.gguf", "UD-Q4_K_XL"),
        ("BF16/m-00001-of-00002.gguf", "BF16"),
        ("m-fp16-q4_0_4_8.gguf", "Q4_0_4_8"),
        ("plain.gguf", "plain.gguf"),
    ],
)
def test_quantization_labels(name, label):
    assert quantization_label(name) == label


def test_two_files_with_one_label_are_told_apart_by_name():
    files = ["a-Q4_K_M.gguf", "b-Q4_K_M.gguf", "b-Q8_0.gguf"]
    with pytest.raises(ModelError, match=r"several files for Q4_K_M.* a-Q4_K_M\.gguf, b-Q4_K_M\.gguf$"):
        choose_gguf(files, None, "there")
    assert choose_gguf(files, "B-q4_k_m.gguf", "there") == "b-Q4_K_M.gguf"


def test_a_folder_takes_a_quantization_too(tmp_path):
    for name in ("m-Q4_K_M.gguf", "m-Q8_0.gguf"):
        shutil.copy(SAMPLE, tmp_path / name)
    assert resolve(tmp_path).files[0].name == "m-Q4_K_M.gguf"
    assert resolve(f"{tmp_path}:q8_0").files[0].name == "m-Q8_0.gguf"


def test_a_folders_subfolders_come_second(tmp_path):
    for name in ("Q8_0/m-Q8_0.gguf", "old/m-Q4_K_M.gguf", "m-Q4_K_M.gguf"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(SAMPLE, tmp_path / name)
    assert resolve(tmp_path).files == (tmp_path / "m-Q4_K_M.gguf",)
    assert resolve(f"{tmp_path}:q8_0").files == (tmp_path / "Q8_0/m-Q8_0.gguf",)


def test_a_whole_file_stands_in_for_its_incomplete_parts():
    assert choose_gguf(["m-Q8_0-00001-of-00002.gguf", "m-Q8_0.gguf"], "Q8_0", "there") == "m-Q8_0.gguf"


@pytest.mark.parametrize("name", ["model.gguf", "models/typo.gguf", "./a/b", "/no/such", "a/b/c", ":Q4", "a\0b"])
def test_a_missing_path_is_not_sought_on_the_hub(hub, name):
    with pytest.raises(ModelError, match="does not exist"):
        resolve(name)
    assert hub.requests == []


def test_bad_arguments():
    for model in (None, "", 3):
        with pytest.raises(InputError, match="must be a path or a hub id"):
            resolve(model)
    with pytest.raises(InputError, match="applies to hub models"):
        resolve(SAMPLE, revision="main")


def test_incomplete_folders(tmp_path):
    folder = write_folder(tmp_path, shards=2)
    index = folder / "model.safetensors.index.json"
    assert resolve(folder / "config.json").files == resolve(folder).files
    index.write_text(json.dumps({"weight_map": {"t": "../other.safetensors"}}))
    with pytest.raises(ModelError, match="not a safetensors file in its folder"):
        resolve(folder)
    index.unlink()
    first, second = resolve(folder).files
    second.unlink()
    with pytest.raises(ModelError, match=r"shard is missing .* model-00002-of-00002"):
        resolve(folder)
    first.rename(folder / "pytorch_model.bin")
    with pytest.raises(UnsupportedError, match="PyTorch weights only"):
        resolve(folder)
    assert resolve(folder, weights=False).folder == folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "f").write_bytes(('\r\n{\r\n"é": "\\"' + "[" * 99 + '"}\r\n\r\n').encode(encoding))
    assert read_json(tmp_path / "f") == {"é": '"' + "[" * 99}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"[1]", "JSON object"),
        (b'{"a": 1,}', "not valid JSON.*line 1"),
        (b'{"a": "\xff"}', "not UTF-8"),
        (b'{"a":' * 65, "nests deeper than 64"),
        (b"{}" + b" " * 999, "the limit for such a file is 1,000"),
    ],
    ids=range(5),
)
def test_bad_json(tmp_path, data, message):
    (tmp_path / "f").write_bytes(data)
    with pytest.raises(ModelError, match=message):
        read_json(tmp_path / "f", limit=1000)


def test_sampling_defaults(tmp_path):
    def defaults(**settings):
        (tmp_path / "generation_config.json").write_text(json.dumps(settings))
        return sampling_defaults(resolve(tmp_path, weights=False))

    assert defaults(temperature=0.6, top_k=-1, top_p=None, eos_token_id=2) == {"temperature": 0.6, "top_k": 0}
    assert defaults(do_sample=False, temperature=0.6) == {"temperature": 0.0}
    with pytest.warns(JaxinferWarning, match="top_p=7"):
        assert defaults(top_p=7, min_p=0.1) == {"min_p": 0.1}
    assert sampling_defaults(resolve(SAMPLE)) == {}


def test_a_fingerprint_follows_contents_and_not_the_place(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint_module, "WHOLE_TENSOR_BYTES", 8192)
    first, moved = write_folder(tmp_path / "a"), write_folder(tmp_path / "b")
    (moved / "config.json").write_text(json.dumps(read_json(moved / "config.json"), indent=4), encoding="utf-8-sig")
    assert fingerprint(first) == fingerprint(moved)
    (moved / "chat_template.jinja").write_text("{{ messages }}")
    others = [moved, write_folder(tmp_path / "c", seed=1), write_folder(tmp_path / "d", rope_theta=5e5)]
    assert len({fingerprint(model) for model in (first, *others)}) == 4


def test_fingerprints_never_change():
    assert fingerprint(SAMPLE) == "b519483ad32e8ccb359a7bf03ac0f1be"
