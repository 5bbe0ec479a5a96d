"""The nominal figures of some NVIDIA cards."""

from dataclasses import dataclass

from jaxinfer.errors import InputError
from jaxinfer.planner.budget import DRIVER_RESERVE, GIB

_SHARED_KIB = {75: 64, 80: 164, 90: 228}  # per core; 100 on the others
_THREADS = {75: 1024, 80: 2048, 90: 2048}  # per core; 1536 on the others


@dataclass(frozen=True)
class Card:
    name: str
    sm: int  # compute capability, times ten
    cores: int  # streaming multiprocessors
    clock_ghz: float  # boost
    bandwidth: float  # bytes a second
    memory_gib: int
    l2_mib: float

    @property
    def architecture(self) -> str:
        """As `ptxas` names it."""
        return f"sm_{self.sm}{'a' * (self.sm >= 90)}"

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one program can have."""
        return (_SHARED_KIB.get(self.sm, 100) - (self.sm >= 80)) * 1024

    def target_config(self) -> str:
        """XLA's `GpuTargetConfigProto`, as text."""
        features = "feature_extension: ACCELERATED_FEATURES" if self.sm >= 90 else ""
        # XLA holds a program to the allocator's limit, and without a device takes 80% of the memory for that.
        memory = (self.memory_gib * GIB - DRIVER_RESERVE) * 100 // 80
        return f"""
        gpu_device_info {{
          threads_per_block_limit: 1024  threads_per_warp: 32
          threads_per_core_limit: {_THREADS.get(self.sm, 1536)}
          shared_memory_per_block: 49152  shared_memory_per_block_optin: {self.shared_bytes}
          shared_memory_per_core: {_SHARED_KIB.get(self.sm, 100) * 1024}
          registers_per_core_limit: 65536  registers_per_block_limit: 65536
          core_count: {self.cores}  fpus_per_core: {64 if self.sm <= 80 else 128}  clock_rate_ghz: {self.clock_ghz}
          block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
          memory_bandwidth: {int(self.bandwidth)}  l2_cache_size: {int(self.l2_mib * 2**20)}
          device_memory_size: {memory}  driver_version: "13.0.0"  runtime_version: "13.0.0"
          cuda_compute_capability {{ major: {self.sm // 10} minor: {self.sm % 10} {features} }}
        }}
        platform_name: "CUDA"  dnn_version_info {{ major: 9 minor: 8 }}  runtime_version {{ major: 13 }}
        device_description_str: "NVIDIA {self.name}"
        """


CARDS = {
    "rtx2070": Card("GeForce RTX 2070", 75, 36, 1.62, 448e9, 8, 4),
    "t4": Card("Tesla T4", 75, 40, 1.59, 320e9, 16, 4),
    "a100": Card("A100", 80, 108, 1.41, 1555e9, 40, 40),
    "a2000": Card("RTX A2000", 86, 26, 1.2, 288e9, 6, 3),
    "rtx3060": Card("GeForce RTX 3060", 86, 28, 1.78, 360e9, 12, 3),
    "rtx4060": Card("GeForce RTX 4060", 89, 24, 2.46, 272e9, 8, 24),
    "h100": Card("H100", 90, 132, 1.98, 3350e9, 80, 50),
    "rtx5060": Card("GeForce RTX 5060", 120, 30, 2.5, 448e9, 8, 32),
}


def find_card(name: str) -> Card:
    """Takes "rtx5060", "RTX 5060" and the like."""
    key = (
        "".join(filter(str.isalnum, name.lower())).removeprefix("nvidia").removeprefix("geforce").removeprefix("tesla")
    )
    card = CARDS.get(key) or CARDS.get(f"rtx{key}") or CARDS.get(key.removeprefix("rtx"))
    if card is None:
        raise InputError(f"there is no description of the card {name!r}; choose one of {', '.join(CARDS)}")
    return card
