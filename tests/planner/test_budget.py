import math
import mmap
import os
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from jaxinfer.errors import InputError, JaxinferWarning
from jaxinfer.planner import budget
from jaxinfer.planner import options as planner_options
from jaxinfer.planner.budget import DRIVER_RESERVE, GIB, MIB


@pytest.mark.parametrize(
    ("size", "count"),
    [
        ("8GiB", 8 * GIB),
        (" 8 gib\r\n", 8 * GIB),
        ("8G", 8 * GIB),
        ("8GB", 8 * 10**9),
        ("5330MiB", 5330 * MIB),
        ("1.5GiB", 1536 * MIB),
        (".5 KiB", 512),
        ("4096", 4096),
        (6e9, 6 * 10**9),
        (np.int64(7), 7),
    ],
)
def test_sizes_as_people_write_them(size, count):
    assert budget.parse_bytes(size) == count


@pytest.mark.parametrize("size", ["", "GiB", "-1GiB", "8 bananas", "1,5GiB", "9" * 400, 0, -1, True, math.nan, [8]])
def test_what_is_no_size_is_refused(size):
    with pytest.raises(InputError, match="8GiB"):
        budget.parse_bytes(size)


def test_free_memory_moves_in_coarse_steps():
    assert {budget.round_down(14 * GIB + extra * MIB, 8) for extra in range(0, 1024, 7)} == {14 * GIB}
    assert budget.round_down(0, 8) == 0


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_the_tightest_cgroup_v2_limit_counts_and_file_cache_is_free(tmp_path):
    write_files(tmp_path, {"proc/self/cgroup": "0::/jobs/mine\n"})
    for group, limit in (("", "9000"), ("jobs", "1000"), ("jobs/mine", "max")):
        files = {"memory.max": limit, "memory.current": "700", "memory.stat": "anon 1\ninactive_file 50\n"}
        write_files(tmp_path / "sys/fs/cgroup" / group, files)
    assert budget.container_room(tmp_path) == 350


def test_a_cgroup_v1_limit_counts(tmp_path):
    assert budget.container_room(tmp_path) == math.inf
    files = {"memory.limit_in_bytes": "900", "memory.usage_in_bytes": "500", "memory.stat": "total_active_file 20\n"}
    write_files(tmp_path / "sys/fs/cgroup/memory", files)
    write_files(tmp_path, {"proc/self/cgroup": "4:memory:/docker/not-mounted\n"})
    assert budget.container_room(tmp_path) == 420


def test_a_container_limit_bounds_free_ram(monkeypatch):
    monkeypatch.setattr(budget, "container_room", lambda: 100 * MIB)
    assert 80 * MIB <= budget.free_host_bytes() <= 90 * MIB


IDLE, BUSY = "GPU-11111111-1111-1111-1111-111111111111", "GPU-abababab-abab-abab-abab-abababababab"


class Driver:
    """libcuda, whose cards have UUIDs of one repeated byte."""

    def __init__(self, *fillers):
        self.fillers = fillers

    def cuInit(self, flags):
        return 0 if self.fillers else 100  # CUDA_ERROR_NO_DEVICE

    def cuDeviceGetCount(self, count):
        count._obj.value = len(self.fillers)

    def cuDeviceGet(self, device, number):
        device._obj.value = number

    def cuDeviceGetUuid_v2(self, name, device):
        name.raw = bytes([self.fillers[device.value]] * 16)


def use_driver(monkeypatch, *fillers):
    monkeypatch.setattr(budget, "_load_driver", lambda: Driver(*fillers))


@pytest.fixture
def card(monkeypatch, tmp_path):
    """A 6 GB card with 5,330 MiB free, which CUDA lists before a busy one and nvidia-smi after it.

    Gives the memory fraction that JAX saw each time it was started.
    """
    use_driver(monkeypatch, 0x11, 0xAB)
    write_files(
        tmp_path, {"nvidia-smi": f"#!/bin/sh\necho '{BUSY}, 1500, 24576, [N/A]'\necho '{IDLE}, 5330, 6400, 256'\n"}
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in budget.JAX_MEMORY_SETTINGS:
        monkeypatch.delenv(name, raising=False)
    seen = []
    start = lambda: seen.append(float(os.environ["XLA_CLIENT_MEM_FRACTION"]))  # noqa: E731
    config = SimpleNamespace(jax_platforms=None, values={"jax_cuda_visible_devices": "all"})
    monkeypatch.setattr(budget, "jax", SimpleNamespace(config=config, devices=start))
    return seen


@pytest.mark.parametrize(("memory", "mib"), [(None, 5330 - 512), ("4GiB", 4096 - 512), ("64GiB", 5330 - 512)])
def test_jax_is_started_with_the_free_memory_less_the_reserve(card, memory, mib):
    budget.claim_device_memory(memory)
    assert card == [pytest.approx(mib / 6144, abs=1e-6)]
    assert "XLA_CLIENT_MEM_FRACTION" not in os.environ


@pytest.mark.parametrize("setting", budget.JAX_MEMORY_SETTINGS)
def test_a_users_jax_setting_wins(card, monkeypatch, setting):
    monkeypatch.setenv(setting, "0.5")
    budget.claim_device_memory()
    assert not card
    assert os.environ[setting] == "0.5"


def test_the_second_card_counts_only_where_it_is_used(card):
    budget.claim_device_memory(replicas=2)
    budget.claim_device_memory(devices=2)
    budget.jax.config.values["jax_cuda_visible_devices"] = "1"
    budget.claim_device_memory()
    assert card == pytest.approx([(1500 - mib) / 24576 for mib in (512, 1024, 512)], abs=1e-6)
    free = [budget.free_device_bytes(gpu(number, bytes_limit=6144, pool_bytes=0)) for number in (0, 1)]
    assert free == [(5330 - 256) * MIB, (1500 - 256) * MIB]


def test_a_card_that_nvidia_smi_does_not_list_keeps_jaxs_default(card, monkeypatch):
    use_driver(monkeypatch, 0x77, 0x11)  # a MIG instance comes first
    budget.claim_device_memory()
    assert not card


@pytest.mark.parametrize(
    ("visible", "mib"), [("GPU-1111", [5330]), ("1, 0", [5330, 1500]), ("", []), ("0,-1,1", [1500])]
)
def test_without_the_drivers_order_the_visible_cards_count(card, monkeypatch, visible, mib):
    use_driver(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [memory.free // MIB for memory in budget.query_cards().values()] == mib


def gpu(number=0, **mib):
    stats = {name: size * MIB for name, size in mib.items()}
    return SimpleNamespace(platform="gpu", local_hardware_id=number, memory_stats=lambda: stats)


def test_the_budget_is_what_jax_can_still_allocate(card):
    backend = SimpleNamespace(platform="gpu")
    fixed = gpu(bytes_limit=4608, pool_bytes=4608, bytes_in_use=1024)
    assert planner_options.probe(backend, None, fixed).device_bytes == 3584 * MIB + DRIVER_RESERVE
    assert planner_options.probe(backend, "3GiB", fixed).device_bytes == 3 * GIB
    with pytest.warns(JaxinferWarning, match="more than is free"):
        assert planner_options.probe(backend, "6001MiB", fixed).device_bytes == 4 * GIB
    assert budget.free_device_bytes(gpu(bytes_limit=6144, pool_bytes=0)) < 5330 * MIB
    with pytest.raises(InputError, match="memory='8GiB'"):
        planner_options.probe(backend, None, gpu())


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces these limits")
@pytest.mark.parametrize(("flag", "kind", "field"), [("-v", "RLIMIT_AS", "vms"), ("-d", "RLIMIT_DATA", "data")])
def test_what_is_planned_under_a_ulimit_can_be_mapped(monkeypatch, flag, kind, field):
    monkeypatch.setattr("jaxinfer.errors._warned", set())
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000 * GIB))
    monkeypatch.setattr(budget, "container_room", lambda: math.inf)
    monkeypatch.setattr(budget, "CORE_RESERVE", 0)
    process, kind = psutil.Process(), getattr(psutil, kind)
    before = process.rlimit(kind)
    process.rlimit(kind, (getattr(process.memory_info(), field) + 2 * GIB, before[1]))
    try:
        with pytest.warns(JaxinferWarning, match=f"ulimit {flag}"):
            free = budget.free_host_bytes()
        mmap.mmap(-1, free + 512 * MIB, flags=mmap.MAP_PRIVATE).close()
    finally:
        process.rlimit(kind, before)
    assert free > GIB
